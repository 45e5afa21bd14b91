"""What all of InkGPT's trainers share: exact gradients from micro-batches, evaluation and resuming."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from datasets import Dataset
from peft import PeftModel, TrainableTokensConfig
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm.auto import tqdm
from transformers import IntervalStrategy, PreTrainedTokenizerBase

from inkgpt.modeling.kernels.hardware import HostCopy, seed_generators, synchronize
from inkgpt.recipes.data import Splits
from inkgpt.recipes.training import checkpoint
from inkgpt.recipes.training.batches import Batches, Example
from inkgpt.recipes.training.interruptions import Interruptions
from inkgpt.recipes.training.micro_batch_trainer import MicroBatchTrainer
from inkgpt.recipes.training.trainer_internals import TrainerHooks

SOFT_PROMPT_LEARNING_RATE = 1e-2
EVALUATION_BATCH = 64  # only the progress bar's grain: micro-batches bound the memory


def disable_dropout(model: nn.Module) -> None:
    """All but LoRA's, which has its own flag. Stock attention keeps its rate as a number, not a module."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout) and "lora_dropout" not in name:
            module.p = 0.0
        for attribute, value in vars(module).items():
            if "dropout" in attribute and isinstance(value, float):
                setattr(module, attribute, 0.0)


@contextmanager
def blaming(flags: str) -> Iterator[None]:
    """transformers meets a missing package or a wrong keyword only when it builds what `flags` name."""
    try:
        yield
    except (ImportError, TypeError) as error:
        raise ValueError(f"{flags} cannot be used as given: {error}") from error


class FastTrainer(MicroBatchTrainer):
    """Listed before a TRL trainer, this replaces its padded batches.

    A subclass gives `objective` and `weight`.
    """

    def __init__(
        self, model: nn.Module, args: Any, splits: Splits, tokenizer: PreTrainedTokenizerBase, **options: Any
    ) -> None:
        if splits.eval is None:
            args.eval_strategy, args.do_eval, args.eval_on_start = IntervalStrategy.NO, False, False
        datasets = {"train_dataset": splits.train, "eval_dataset": splits.eval}
        super().__init__(model=model, args=args, processing_class=tokenizer, **datasets, **options)
        if args.learning_rate is None:
            adapters = [part.active_peft_config for part in model.modules() if isinstance(part, PeftModel)]
            is_soft_prompt = any(isinstance(config, TrainableTokensConfig) for config in adapters)
            args.learning_rate = SOFT_PROMPT_LEARNING_RATE if is_soft_prompt else args.learning_rates[bool(adapters)]
        if args.disable_dropout:
            disable_dropout(self.model)
        for weight in self.model.parameters():
            if weight.requires_grad:  # TRL casts a quantized model's adapter to bfloat16
                weight.data = weight.data.float()
        self.carried: dict[str, Any] = {}  # what else a checkpoint must hold, as JSON
        self.unlogged: list[dict[str, Any]] = []  # each step's metrics, some of them still on the device
        self.unchecked: deque[tuple[str, HostCopy, int]] = deque()
        self.step_started: float | None = None
        self.interruptions = Interruptions(self.accelerator)
        self.add_callback(self.interruptions)

    def objective(self, model: nn.Module, examples: list[Example]) -> dict[str, Tensor]:
        """Sums over `examples`: the loss, and other figures to report. Each is divided by the batch's weight."""
        raise NotImplementedError

    def weight(self, example: Example) -> int:
        """How many terms the example adds to the loss."""
        raise NotImplementedError

    def saved_parts(self) -> dict[str, tuple[str, nn.Module]]:
        """For each subfolder of a checkpoint: the prefix of its weights' names, and the model saved there."""
        return {"": ("", self.model)}

    def train(self, resume_from_checkpoint: str | Path | None = None, **kwargs: Any) -> Any:
        if resume_from_checkpoint:
            checkpoint.restore_weights(self, Path(resume_from_checkpoint))
            self.args.eval_on_start = False
        self.apply_plan()
        with self.interruptions.catching_signals():
            return super().train(resume_from_checkpoint and str(resume_from_checkpoint), **kwargs)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        if self.optimizer is None:
            with blaming("--optim"):
                self.optimizer = self.runtime.wrap_optimizer(super().create_optimizer(*args, **kwargs))
        return self.optimizer

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        with blaming("--lr_scheduler_type or --lr_scheduler_kwargs"):
            return super().create_scheduler(*args, **kwargs)

    def get_train_dataloader(self) -> Batches:
        args = self.args
        seed = args.seed if args.data_seed is None else args.data_seed
        shuffle = args.train_sampling_strategy != "sequential"
        return Batches(self.train_dataset, args.batch_size, seed if shuffle else None, args.dataloader_drop_last)

    def get_resumed_dataloader(self, dataloader: Batches, num_batches: int) -> Batches:
        return replace(dataloader, skip=num_batches)

    def step_seed(self, *stream: int) -> int:
        """Randomness follows from the step, so a resumed run draws what an unbroken one would."""
        return int(np.random.SeedSequence([self.args.seed, self.state.global_step, *stream]).generate_state(1)[0])

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        self.step_started = time.perf_counter()
        seed_generators(self.args.device, self.step_seed(self.args.process_index))
        if not model.training or not self.unlogged:  # it visits every module, which is much of a small step
            model.train()
        metrics = self.learn(model, inputs["examples"])
        loss = metrics.pop("loss")
        self.unlogged.append(dict(metrics))
        return torch.as_tensor(loss, device=self.args.device)

    def end_step(self, waits: bool) -> None:
        if waits:
            synchronize(self.args.device)
        self.run_finite_checks()
        if self.step_started is not None:
            self.unlogged[-1].setdefault("step_seconds", time.perf_counter() - self.step_started)
            self.step_started = None

    def check_finite_later(self, what: str, value: Tensor | float) -> None:
        """Once the device has computed `value`, and before any log or checkpoint. Until then the host runs ahead."""
        self.unchecked.append((what, HostCopy(torch.as_tensor(value)), self.state.global_step + 1))
        self.run_finite_checks()

    def run_finite_checks(self) -> None:
        while self.unchecked and self.unchecked[0][1].is_ready:
            what, value, step = self.unchecked.popleft()
            self.require_finite(what, value.read(), step)

    def learn(self, model: nn.Module, examples: list[Example]) -> dict[str, Any]:
        """Accumulate the gradient of the batch's mean loss, and return the means of the objective's metrics."""
        while True:
            metrics = self.retry_if_out_of_memory(lambda: self.accumulate_gradients(model, examples))
            self.check_finite_later("loss", metrics["loss"])
            if not self.lower_loss_scale(metrics["loss"]):
                return metrics
            model.zero_grad()

    def lower_loss_scale(self, loss: Tensor) -> bool:
        """If a float16 gradient overflowed. The step is then repeated: skipping it would lose its examples."""
        scaler = self.accelerator.scaler
        if scaler is None or not scaler.is_enabled() or not loss.isfinite():
            return False
        gradients = [weight.grad for weight in self.model.parameters() if weight.grad is not None]
        local = [x.to_local() if hasattr(x, "to_local") else x for x in gradients]
        norm = self.accelerator.reduce(nn.utils.get_total_norm(local).to(self.args.device), "sum")
        if norm.isfinite():
            return False
        if scaler.get_scale() <= 1:
            TrainerHooks.require_finite(self, "gradient", norm.item())
        scaler.update(scaler.get_scale() / 2)
        return True

    def prepare_examples(self, examples: list[Example], micro_batch_count: int) -> None:
        """A subclass's chance to compute what needs the whole batch."""

    def accumulate_gradients(self, model: nn.Module, examples: list[Example]) -> dict[str, Tensor]:
        self.prepare_examples(examples, self.args.world_size * len(self.own_groups(examples)))
        total_weight, groups = sum(map(self.weight, examples)), self.own_groups(examples)
        sums: list[Tensor] = []
        with self.runtime.activate(len(groups), is_compiled=True):
            for number, (group, real) in enumerate(groups, start=1):
                self.accelerator.sync_gradients = last = number == len(groups)
                with model.no_sync() if isinstance(model, DistributedDataParallel) and not last else nullcontext():
                    with self.runtime.autocast():
                        metrics = self.objective(model, [examples[index] for index in group])
                    # DDP averages gradients; multiply by world_size to sum them.
                    self.accelerator.backward(metrics["loss"] * (real * self.args.world_size / total_weight))
                sums.append(torch.stack([value.detach().float() for value in metrics.values()]) * real)
        means = self.accelerator.reduce(torch.stack(sums).sum(0), "sum") / total_weight
        return dict(zip(metrics, means, strict=True))

    @torch.no_grad()
    def over_micro_batches(
        self, function: Callable[[list[Example]], Any], examples: Sequence[Example]
    ) -> list[tuple[list[int], Any]]:
        """Each micro-batch's indices and result, from all processes and on all of them."""

        def run_all() -> list[tuple[list[int], Any]]:
            with self.runtime.activate(is_compiled=self.model.training), self.runtime.autocast():
                groups = self.own_groups(examples)
                results = [function([examples[index] for index in group]) for group, _ in groups]
            return [(group, result) for (group, real), result in zip(groups, results, strict=True) if real]

        return gather_object(self.retry_if_out_of_memory(run_all))

    def evaluate(
        self, eval_dataset: Dataset | None = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        self.model_wrapped.eval()
        figures = self.measure(self.eval_dataset if eval_dataset is None else eval_dataset)
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in figures.items()}
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def measure(self, dataset: Dataset) -> dict[str, float]:
        def sums_of(examples: list[Example]) -> dict[str, float]:
            return {name: value.item() for name, value in self.objective(self.model_wrapped, examples).items()}

        totals: Counter[str] = Counter()
        weight = 0
        for examples in self.evaluation_batches(dataset):
            weight += sum(map(self.weight, examples))
            for _, sums in self.over_micro_batches(sums_of, examples):
                totals.update(sums)
        return {name: total / weight for name, total in totals.items()} | {"examples": len(dataset)}

    def row_by_row(self, function: Callable[[list[Example]], Tensor], dataset: Dataset) -> Tensor:
        """`function` gives a row for each example. Returns all the dataset's rows, in its order, on every process."""
        rows: list[Tensor] = []
        for examples in self.evaluation_batches(dataset):
            results = self.over_micro_batches(lambda group: function(group).cpu(), examples)
            placed = {index: row for group, result in results for index, row in zip(group, result, strict=True)}
            rows += [placed[index] for index in range(len(examples))]
        return torch.stack(rows)

    def evaluation_batches(self, dataset: Dataset) -> Iterator[list[Example]]:
        quiet = self.args.disable_tqdm or not self.is_world_process_zero()
        for batch in tqdm(Batches(dataset, EVALUATION_BATCH), "Evaluating", leave=False, disable=quiet or None):
            yield batch["examples"]

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and self.unlogged:
            logs |= {name: float(np.mean([float(step[name]) for step in self.unlogged])) for name in self.unlogged[0]}
            self.unlogged.clear()
        super().log(logs, start_time)

    def release_weights(self) -> None:
        """The trainer is unusable afterwards. Reference cycles would keep its tensors alive."""
        for model in (self.model, *self.get_frozen_models()):
            for weight in model.parameters():
                if not hasattr(weight, "to_local"):
                    weight.data = weight.data.new_empty(0)
        if self.optimizer is not None:
            self.optimizer.state.clear()

    def init_hf_repo(self, token: str | None = None) -> None:
        """Nothing goes to the Hub until the run is finished, and then only an allow-list of files."""
