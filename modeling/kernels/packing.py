"""Many sequences as one packed row, so that no arithmetic is spent on padding or on a repeated prefix."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from inkgpt.modeling.kernels.hardware import copy_to_device


@dataclass
class Packing:
    """Token i attends to token j if j <= i < visible_until[j].

    That describes documents laid end to end, and any prefix tree laid out depth first.
    """

    visible_until: Tensor  # [tokens]
    positions: Tensor  # [tokens]: each token's index in its own sequence
    output_indices: Tensor | None = None  # if given, the final hidden states of all other tokens are undefined


def pack_sequences(
    sequences: Sequence[Sequence[int]], prefix_lengths: Sequence[int], device: torch.device
) -> tuple[Tensor, Packing, list[np.ndarray]]:
    """Returns input_ids [1, tokens], their packing, and for each sequence the indices of its tokens in the row.

    Sequence n shares its first `prefix_lengths[n]` tokens with sequence n - 1.
    """
    layout = np.empty((3, sum(map(len, sequences)) - sum(prefix_lengths)), dtype=np.int64)
    input_ids, visible_until, positions = layout
    token_indices: list[np.ndarray] = []
    indices, end = np.arange(0), 0
    for ids, prefix_length in zip(sequences, prefix_lengths, strict=True):
        start, end = end, end + len(ids) - prefix_length
        indices = np.concatenate((indices[:prefix_length], np.arange(start, end)))
        input_ids[start:end], positions[start:end] = ids[prefix_length:], np.arange(prefix_length, len(ids))
        visible_until[indices] = end
        token_indices.append(indices)
    on_device = copy_to_device(layout, device)
    return on_device[:1], Packing(on_device[1], on_device[2]), token_indices


def pack_documents(is_start: Tensor, positions: Tensor) -> Packing:
    """`is_start` [tokens] is true at the first token of each document."""
    document_ids = is_start.cumsum(0)
    return Packing(torch.searchsorted(document_ids, document_ids, right=True), positions)
