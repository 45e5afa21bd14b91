"""The part of a trainer that fits its batches into memory: the runtime, the plan, micro-batches, and retries."""

import gc
import logging
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from accelerate.utils import gather_object
from accelerate.utils.memory import should_reduce_batch_size
from torch import nn

from inkgpt.modeling.kernels.footprint import measure_footprint
from inkgpt.modeling.kernels.runtime import TrainingRuntime
from inkgpt.recipes.training.batches import Example, micro_batches
from inkgpt.recipes.training.memory import MemoryPlan, Workload, plan_memory
from inkgpt.recipes.training.trainer_internals import TrainerHooks
from inkgpt.tokenizer import IGNORE_INDEX

logger = logging.getLogger(__name__)

MAX_TUNED_TOKENS = 8192  # a compiled layer that is tuned for this many is as fast on more
MAX_PLANNED_EXAMPLES = 2**14  # the memory plan follows the steps that hold this many
PAIR_COLUMNS = ["chosen_ids", "rejected_ids"]

Result = TypeVar("Result")


def count_chunk_labels(chunk: Any) -> np.ndarray:
    """For each row of an Arrow list array."""
    is_label = chunk.flatten().to_numpy() != IGNORE_INDEX
    return np.add.reduceat(is_label, chunk.offsets.to_numpy()[:-1] - chunk.offsets[0].as_py(), dtype=np.int64)


class MicroBatchTrainer(TrainerHooks):
    """Examples carry their size in `tokens`."""

    has_exact_logits = True  # see `compute_target_log_probs`
    largest_micro_batch = (0, 1)  # tokens and examples, among those of the last batch that could be split

    @property
    def is_sharded(self) -> bool:
        return self.is_fsdp_enabled or self.is_deepspeed_enabled

    def get_references(self) -> list[nn.Module]:
        """Models that must round as the trained one does, or their KL from it would not start at 0."""
        return []

    def get_frozen_models(self) -> list[nn.Module]:
        return self.get_references()

    @cached_property
    def runtime(self) -> TrainingRuntime:
        modes = {"is_distributed": self.args.world_size > 1, "is_sharded": self.is_sharded}
        return TrainingRuntime(self.model, self.get_references(), self.args.placement, **modes)

    @cached_property
    def pads_pairs(self) -> bool:
        """A pair is then two rows as long as its longer side, and its prompt is computed twice."""
        return self.runtime.is_padded and set(PAIR_COLUMNS) <= set(self.train_dataset.column_names)

    def get_size(self, example: Example) -> int:
        return 2 * max(len(example[name]) for name in PAIR_COLUMNS) if self.pads_pairs else example["tokens"]

    def shared_tokens(self, examples: Sequence[Example]) -> int:
        """How much of every example's size a micro-batch needs room for only once."""
        return 0

    @cached_property
    def sizes(self) -> np.ndarray:
        if self.pads_pairs:
            return np.array([*map(self.get_size, self.train_dataset.select_columns(PAIR_COLUMNS))])
        return np.asarray(self.train_dataset.with_format("numpy")["tokens"][:])

    @property
    def total_steps(self) -> int:
        by_epochs = math.ceil(self.args.num_train_epochs * len(self.get_train_dataloader()))
        return self.args.max_steps if self.args.max_steps > 0 else by_epochs

    @property
    def total_tokens(self) -> int:
        """Tokens that the whole run takes forward and backward."""
        return int(self.sizes.sum() * self.total_steps / len(self.get_train_dataloader()))

    def count_all_labels(self) -> np.ndarray:
        """For each training example, the tokens at which the vocabulary is projected."""
        table = self.train_dataset.with_format("arrow")[:]
        counts = np.zeros(len(table), dtype=np.int64)
        for name in (name for name in table.column_names if name.endswith("labels")):
            chunks = (chunk for chunk in table[name].chunks if len(chunk))
            counts += np.concatenate([*map(count_chunk_labels, chunks)])
        return counts

    @cached_property
    def workload(self) -> Workload:
        batches, label_counts = self.get_train_dataloader(), self.count_all_labels()
        step_count = min(self.total_steps, max(1, MAX_PLANNED_EXAMPLES // batches.batch_size))
        steps: list[np.ndarray] = []
        for epoch in range(math.ceil(step_count / len(batches))):
            order = batches.get_order(epoch)[: step_count * batches.batch_size]
            steps += np.split(order, range(batches.batch_size, len(order), batches.batch_size))[: len(batches)]
        del steps[step_count:]
        if step_count < self.total_steps:  # the steps that were left out may hold the longest example
            steps.append(np.append(steps[0][1:], self.sizes.argmax()))
        lengths, labels = ([values[rows] for rows in steps] for values in (self.sizes, label_counts))
        return Workload(lengths, labels, self.args.world_size, self.runtime.is_padded, 1 + self.pads_pairs)

    def plan_memory(self, recompute: bool | None) -> MemoryPlan:
        args, workload = self.args, self.workload
        shards = args.world_size if self.is_sharded else 1
        footprint = measure_footprint(
            self.runtime, self.get_frozen_models(), args.optimizer_state_bytes, shards, self.has_exact_logits
        )
        return plan_memory(footprint, workload, args.device, args.max_tokens_per_micro_batch, recompute)

    @cached_property
    def compiles(self) -> bool:
        requested = self.args.compile_blocks
        if not (self.runtime.is_worth_compiling(self.total_tokens) if requested is None else requested):
            return False
        plan = self.plan_memory(self.args.recompute_activations)
        fitting = 1 if plan.recompute_activations else plan.max_tokens
        return self.runtime.enable_compilation(min(fitting, self.workload.largest_batch, MAX_TUNED_TOKENS))

    @cached_property
    def plan(self) -> MemoryPlan:
        _ = self.compiles  # compiled layers save fewer activations
        own = self.plan_memory(self.args.recompute_activations)
        return min(gather_object([own]), key=lambda plan: (not plan.recompute_activations, plan.max_tokens))

    def apply_plan(self) -> None:
        if self.plan.recompute_activations:
            self.runtime.enable_checkpointing()
        else:
            self.runtime.trade_memory_for_speed(self.plan.spare_tokens)

    def own_groups(self, examples: Sequence[Example]) -> list[tuple[list[int], bool]]:
        """This process's micro-batches, and whether each counts.

        Sharded weights are gathered by all processes together, so one with nothing to do runs a stand-in.
        """
        shared = self.shared_tokens(examples)
        sizes = [self.get_size(example) - shared for example in examples]
        groups = micro_batches(
            sizes, max(1, self.plan.max_tokens - shared), self.args.world_size, self.runtime.is_padded
        )
        self.largest_micro_batch = max(
            ((sum(sizes[index] for index in group) + shared, len(group)) for group in groups if len(group) > 1),
            default=(0, 1),
        )
        stand_in = [sizes.index(min(sizes))]
        return [(group or stand_in, bool(group)) for group in groups[self.args.process_index :: self.args.world_size]]

    def retry_if_out_of_memory(self, function: Callable[[], Result]) -> Result:
        """With smaller micro-batches. Several processes cannot: the others are waiting in a collective."""
        while True:
            try:
                return function()
            except (RuntimeError, MemoryError) as error:
                is_out_of_memory = isinstance(error, MemoryError) or should_reduce_batch_size(error)
                if not is_out_of_memory or self.args.world_size > 1 or not self.shrink_plan():
                    raise
            self.model.zero_grad()
            gc.collect()

    def shrink_plan(self) -> bool:
        """Returns whether any way to use less memory was left."""
        plan, (tokens, example_count) = self.plan, self.largest_micro_batch
        if self.runtime.disable_graphs():
            change = "no CUDA graphs"
        elif example_count > 1:
            plan.max_tokens = max(1, min(tokens, plan.max_tokens) // 2)
            change = f"micro-batches of up to {plan.max_tokens} tokens"
        elif not plan.recompute_activations and self.args.recompute_activations is None:
            plan.recompute_activations, change = True, "activation checkpointing"
            self.runtime.enable_checkpointing()
        else:
            return False
        logger.warning("Out of memory at step %d; retrying with %s.", self.state.global_step + 1, change)
        return True
