"""How much memory training takes, and how large a micro-batch that leaves room for."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil
import torch

from inkgpt.modeling.kernels.footprint import Footprint
from inkgpt.modeling.kernels.hardware import free_memory
from inkgpt.modeling.kernels.placement import Placement, count_placed_bytes
from inkgpt.recipes.training.batches import micro_batches

# Beyond these, a larger micro-batch takes more memory and is hardly faster.
ENOUGH_BYTES_ON_CPU = 2**29
ENOUGH_TOKENS_ON_CPU = (640, 2560)
ENOUGH_TOKENS_ON_ACCELERATORS = 32_768
USABLE_FRACTION = 0.8  # of the memory that is left for activations, since it fragments
PEAK_MARGIN = 1.05
ADAPTER_ALLOWANCE = 1.06  # a rank-16 adapter with its optimizer state, relative to its base


@dataclass
class MemoryPlan:
    max_tokens: int
    recompute_activations: bool
    peak_bytes: int
    spare_tokens: int = 0  # how many more tokens' activations would fit beside the largest micro-batch's


@dataclass
class Workload:
    """The examples of a run's steps, or of a sample of them."""

    lengths: list[np.ndarray]  # for each step
    label_counts: list[np.ndarray]
    process_count: int = 1
    is_padded: bool = False
    rows_per_example: int = 1  # of equal length
    sampling_bytes: int = 0  # an RL trainer's engine

    @property
    def longest_example(self) -> int:
        return int(max(lengths.max() for lengths in self.lengths))

    @property
    def largest_batch(self) -> int:
        """Tokens in one step, on one process."""
        return max(self.longest_example, int(max(lengths.sum() for lengths in self.lengths)) // self.process_count)

    def get_peak(self, footprint: Footprint, max_tokens: int, recompute: bool) -> int:
        peak = 0
        for lengths, label_counts in zip(self.lengths, self.label_counts, strict=True):
            groups = micro_batches(lengths.tolist(), max_tokens, self.process_count, self.is_padded)
            for number, group in enumerate(groups):
                rows = [int(lengths[group].max())] * len(group) if group and self.is_padded else lengths[group].tolist()
                rows, accumulates = self.split_into_rows(rows), number >= self.process_count
                peak = max(peak, footprint.get_peak(rows, int(label_counts[group].sum()), recompute, accumulates))
        return peak + self.sampling_bytes

    def split_into_rows(self, lengths: list[int]) -> list[int]:
        return [length // self.rows_per_example for length in lengths] * self.rows_per_example


def plan_memory(
    footprint: Footprint,
    workload: Workload,
    device: torch.device,
    max_tokens: int | None = None,
    recompute: bool | None = None,
) -> MemoryPlan:
    """Fill in whichever of `max_tokens` and `recompute` the user left open."""
    longest, capacity = workload.longest_example, footprint.resident_bytes + free_memory(device)
    longest_row = longest // workload.rows_per_example
    fixed = footprint.get_peak([], 0, bool(recompute), True) + workload.sampling_bytes
    check_example_fits(footprint, workload, capacity + get_free_swap(device), recompute)

    available = int((capacity - fixed) * USABLE_FRACTION)
    if recompute is None:
        # Main memory is shared with other programs, and a 4-bit base was chosen to save it.
        limit = min(available, ENOUGH_BYTES_ON_CPU // 2) if footprint.is_4_bit and device.type == "cpu" else available
        recompute = longest * footprint.get_token_bytes(longest_row, False) > limit
    token_bytes = footprint.get_token_bytes(longest_row, recompute)
    if max_tokens is None:
        fewest, most = ENOUGH_TOKENS_ON_CPU
        # Fused blocks cast the trained weights for each micro-batch, so the more there are, the larger it should be.
        enough_bytes = ENOUGH_BYTES_ON_CPU + footprint.is_fused * 4 * footprint.trained_count
        on_cpu = min(most, max(fewest, longest, enough_bytes // token_bytes))
        enough = on_cpu if device.type == "cpu" else ENOUGH_TOKENS_ON_ACCELERATORS
        max_tokens = max(1, min(enough, available // token_bytes))
    # CUDA graphs hold their gradients twice.
    spare_tokens = (available - 4 * footprint.trained_count) // token_bytes - min(
        max(max_tokens, longest), workload.largest_batch
    )
    peak_bytes = int(PEAK_MARGIN * workload.get_peak(footprint, max_tokens, recompute))
    return MemoryPlan(max_tokens, recompute, peak_bytes, max(0, spare_tokens))


def get_free_swap(device: torch.device) -> int:
    return psutil.swap_memory().free if device.type == "cpu" else 0


def format_shortage(needed: int, capacity: int) -> str:
    return f"this run needs at least {needed / 1e9:.3g} GB of memory, and {capacity / 1e9:.3g} GB are available."


def check_example_fits(footprint: Footprint, workload: Workload, capacity: int, recompute: bool | None) -> None:
    def get_peak(length: int, label_count: int, recompute: bool = True) -> int:
        rows = [length] * workload.rows_per_example
        return footprint.get_peak(rows, label_count * len(rows), recompute, True) + workload.sampling_bytes

    longest = workload.longest_example // workload.rows_per_example
    if (needed := get_peak(longest, 0, recompute is not False)) <= capacity:
        return
    lengths = (2**power for power in range((longest - 1).bit_length() - 1, 5, -1))
    if get_peak(longest, 0) <= capacity:
        advice = "Leave out --activation_checkpointing false."
    elif length := next((x for x in lengths if PEAK_MARGIN * get_peak(x, x) <= capacity), None):
        advice = f"Its longest example has {longest} tokens; it would fit with --max_length {length}."
    elif footprint.gradient_bytes > footprint.weight_bytes / 4:
        advice = "Add --use_peft, and for still less memory --load_in_4bit."
    else:
        advice = "Add --load_in_4bit if it is not on, or choose a smaller model."
    raise ValueError(f"{format_shortage(needed, capacity)} {advice}")


def check_weights_fit(model: Any, placement: Placement, bits: int | None, use_peft: bool, state_bytes: int) -> None:
    """Before any weight is moved. `state_bytes` is the optimizer's, for each trained parameter."""
    capacity = free_memory(placement.device) + get_free_swap(placement.device)
    trained_count = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    needed = count_placed_bytes(model, placement, bits) + trained_count * (4 + state_bytes)
    if needed <= capacity:
        return
    model.requires_grad_(False)
    options = {"--load_in_4bit": 4} if use_peft else {"--use_peft": None, "--use_peft --load_in_4bit": 4}
    sizes = {flags: ADAPTER_ALLOWANCE * count_placed_bytes(model, placement, bits) for flags, bits in options.items()}
    fitting = [f"{flags} ({size / 1e9:.3g} GB of weights)" for flags, size in sizes.items() if size < capacity]
    advice = (
        f"It would fit with {' or '.join(fitting)}." if fitting else "Choose a smaller model, or shard it by FSDP2."
    )
    raise ValueError(f"{format_shortage(needed, capacity)} {advice}")
