"""Log-probabilities, rewards and values of token sequences, for trainers and evaluation.

The sequences become one packed row where the model allows, and the vocabulary is projected only at labelled tokens.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from inkgpt.modeling.kernels.fast_path import get_fast_path, get_transformers_model
from inkgpt.modeling.kernels.hardware import copy_to_device
from inkgpt.modeling.kernels.heads import apply_small_head
from inkgpt.modeling.kernels.linear_logprobs import compute_target_log_probs
from inkgpt.modeling.kernels.packing import pack_sequences
from inkgpt.tokenizer import IGNORE_INDEX

Ids = Sequence[int]

MIN_SHARED_FRACTION = 1 / 16  # of the tokens saved by a shared prefix; below it, the copies of its keys cost as much


def get_common_prefix_length(sequences: Sequence[Sequence[Any]]) -> int:
    return sum(1 for _ in takewhile(lambda tokens: len(set(tokens)) == 1, zip(*sequences, strict=False)))


def get_packed_length(prefix_group: Sequence[Ids]) -> int:
    return sum(map(len, prefix_group)) - (len(prefix_group) - 1) * get_common_prefix_length(prefix_group)


def get_shared_prefix_length(prefix_groups: Sequence[Sequence[Ids]]) -> int:
    """How many tokens all the groups begin with, such as a system prompt, if they are worth computing only once."""
    sequences = [ids for group in prefix_groups for ids in group]
    length = min(get_common_prefix_length(sequences), min(map(len, sequences)) - 1) if len(prefix_groups) > 1 else 0
    saved = length * (len(prefix_groups) - 1)
    return length if saved >= MIN_SHARED_FRACTION * sum(len(group[0]) for group in prefix_groups) else 0


def count_labels(labels: Ids) -> int:
    """Nothing predicts the first token."""
    predicted = labels[1:]
    return len(predicted) - predicted.count(IGNORE_INDEX)


def get_config(model: nn.Module) -> Any:
    return get_transformers_model(model).config


@dataclass
class Batch:
    """Sequences laid out for a model."""

    inputs: dict[str, Any]
    token_indices: list[np.ndarray]  # for each sequence, its tokens' indices in the flattened input

    @property
    def device(self) -> torch.device:
        return self.inputs["input_ids"].device

    def locate_labels(self, labels: Sequence[Ids]) -> tuple[Tensor, Tensor]:
        """The flat indices from which the labelled tokens are predicted, and those tokens."""
        targets = np.concatenate([np.asarray(row[1:], dtype=np.int64) for row in labels])
        indices = np.concatenate([own[: len(row) - 1] for own, row in zip(self.token_indices, labels, strict=True)])
        on_device = copy_to_device(np.stack((indices, targets))[:, targets != IGNORE_INDEX].copy(), self.device)
        return on_device[0], on_device[1]

    def run(self, model: nn.Module, indices: Tensor, read_out: Callable[[Any, Tensor], Tensor]) -> Tensor:
        """`read_out(head, hidden)` of the final hidden states at the flat `indices`."""
        packing = self.inputs.get("packing")
        inputs = self.inputs | ({"packing": replace(packing, output_indices=indices)} if packing else {})
        # Indices repeat where tokens are shared. On a CPU, plain indexing would sum their gradients in a random order.
        select: Any = Tensor.index_select if indices.is_cpu else lambda rows, _, indices: rows[indices]
        return model(**inputs, read_out=lambda head, x: read_out(head, select(x.flatten(0, 1), 0, indices))).logits


def build_batch(prefix_groups: Sequence[Sequence[Ids]], model: nn.Module, device: torch.device | None = None) -> Batch:
    """A prefix group is one sequence, or several whose common prefix need be computed only once."""
    sequences, device = [ids for group in prefix_groups for ids in group], device or get_input_device(model)
    if not get_fast_path(model).packs:
        return build_padded_batch(sequences, device)
    shared, prefix_lengths = get_shared_prefix_length(prefix_groups), []
    for group in prefix_groups:
        prefix_lengths += [shared, *[get_common_prefix_length(group) if len(group) > 1 else 0] * (len(group) - 1)]
    return build_packed_batch(sequences, [0, *prefix_lengths[1:]], device)


def build_packed_batch(sequences: Sequence[Ids], prefix_lengths: Sequence[int], device: torch.device) -> Batch:
    input_ids, packing, token_indices = pack_sequences(sequences, prefix_lengths, device)
    return Batch({"input_ids": input_ids, "packing": packing}, token_indices)


def build_padded_batch(sequences: Sequence[Ids], device: torch.device) -> Batch:
    width = max(map(len, sequences))
    layout = np.zeros((2, len(sequences), width), dtype=np.int64)
    for row, ids in enumerate(sequences):
        layout[0, row, : len(ids)], layout[1, row, : len(ids)] = ids, 1
    input_ids, mask = copy_to_device(layout, device)
    token_indices = [np.arange(len(ids)) + row * width for row, ids in enumerate(sequences)]
    return Batch({"input_ids": input_ids, "attention_mask": mask}, token_indices)


def build_prediction_batch(sequences: Sequence[Ids], model: nn.Module) -> Batch:
    """Without each sequence's last token, which is only ever a target."""
    return build_batch([[ids[:-1] or ids] for ids in sequences], model)


def get_input_device(model: nn.Module) -> torch.device:
    """A trainer sets `input_device`, since FSDP2 can offload the parameters to another one."""
    return getattr(get_transformers_model(model), "input_device", None) or next(model.parameters()).device


def compute_log_probs(
    model: nn.Module, sequences: Sequence[Ids], labels: Sequence[Ids], temperature: float = 1.0
) -> Tensor:
    """Float32 log-probabilities of the labelled tokens of all the sequences, end to end. Labels align with ids."""
    batch = build_prediction_batch(sequences, model)
    return compute_log_probs_at(model, batch, *batch.locate_labels(labels), temperature)


def compute_log_probs_at(
    model: nn.Module, batch: Batch, indices: Tensor, targets: Tensor, temperature: float = 1.0, is_exact: bool = True
) -> Tensor:
    """Of each target following the token at its flat index."""
    if (transform := get_fast_path(model).transform) is not None:
        return batch.run(
            model,
            indices,
            partial(
                compute_target_log_probs,
                targets=targets,
                transform=transform,
                temperature=temperature,
                is_exact=is_exact,
            ),
        )
    logits = model(**batch.inputs, use_cache=False).logits.flatten(0, 1)[indices]
    return -nn.functional.cross_entropy(logits.float() / temperature, targets, reduction="none")


def compute_values(model: nn.Module, sequences: Sequence[Ids], labels: Sequence[Ids]) -> Tensor:
    """A critic's value of the state just before each labelled token, aligned with `compute_log_probs`."""
    batch = build_prediction_batch(sequences, model)
    indices, _ = batch.locate_labels(labels)
    if (transform := get_fast_path(model).transform) is not None:
        return batch.run(model, indices, partial(apply_small_head, transform=transform))[:, 0]
    return model(**batch.inputs, use_cache=False).logits.flatten().index_select(0, indices).float()


def compute_rewards(model: nn.Module, prefix_groups: Sequence[Sequence[Ids]]) -> Tensor:
    """A reward model's centred score for each sequence of each group, end to end."""
    return compute_class_logits(model, prefix_groups)[:, 0]


def compute_class_logits(model: nn.Module, prefix_groups: Sequence[Sequence[Ids]]) -> Tensor:
    """A classifier's float32 logits: [sequences, classes]."""
    batch, config = build_batch(prefix_groups, model), get_config(model)
    offset = getattr(config, "score_offset", 0.0)
    if (transform := get_fast_path(model).transform) is not None:
        last_indices = copy_to_device(np.array([indices[-1] for indices in batch.token_indices]), batch.device)
        return batch.run(model, last_indices, partial(apply_small_head, transform=transform)) - offset
    # Stock heads find the last token by the pad id, and so skip an end of turn that doubles as padding.
    # For this call the pad id is one that no sequence ends with.
    ids, last_ids = batch.inputs["input_ids"], [sequence[-1] for group in prefix_groups for sequence in group]
    if getattr(config, "type_vocab_size", 0) > 1:  # BERT's second text follows the separator that also ends it
        separators = ids == ids.new_tensor(last_ids)[:, None]
        batch.inputs["token_type_ids"] = (separators.cumsum(1) > separators.long()).long()
    own_pad, pad = config.pad_token_id, min(set(range(len(last_ids) + 1)) - set(last_ids))
    ids.masked_fill_(batch.inputs["attention_mask"] == 0, pad)
    config.pad_token_id = pad
    try:
        logits = model(**batch.inputs).logits.float()
        return logits + getattr(get_transformers_model(model), "score_offset", 0.0) - offset
    finally:
        config.pad_token_id = own_pad
