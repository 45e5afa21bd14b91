"""AdamW in one pass over memory: it clips the gradients, updates the float32 weights and writes their 16-bit copies."""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from inkgpt.modeling.kernels.hardware import copy_to_device

BLOCK_SIZE = 2048
TRITON_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, None: None}


@triton.jit
def load_pointer(address, DTYPE: tl.constexpr, ALIGNMENT: tl.constexpr):
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(DTYPE)), ALIGNMENT)


@triton.jit
def adamw_kernel(
    table, blocks, grad_scale, decay, step_size, beta1, beta2, one_minus_beta1, one_minus_beta2, correction2, eps,
    GRAD_DTYPE: tl.constexpr, COPY_DTYPE: tl.constexpr, ALIGNMENT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A row of `table` is a weight's size and five addresses. A row of `blocks` is a weight and a block of it."""
    row = table + 6 * tl.load(blocks + 2 * tl.program_id(0))
    offsets = tl.load(blocks + 2 * tl.program_id(0) + 1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    is_valid = offsets < tl.multiple_of(tl.load(row), ALIGNMENT)
    weights = load_pointer(row + 1, tl.float32, ALIGNMENT) + offsets
    first_moments = load_pointer(row + 2, tl.float32, ALIGNMENT) + offsets
    second_moments = load_pointer(row + 3, tl.float32, ALIGNMENT) + offsets
    gradient = tl.load(load_pointer(row + 4, GRAD_DTYPE, ALIGNMENT) + offsets, is_valid).to(tl.float32)
    if grad_scale is not None:
        gradient /= tl.load(grad_scale)
    first = beta1 * tl.load(first_moments, is_valid) + one_minus_beta1 * gradient
    second = beta2 * tl.load(second_moments, is_valid) + one_minus_beta2 * gradient * gradient
    weight = tl.load(weights, is_valid) * decay - step_size * first / (tl.sqrt(second) / correction2 + eps)
    tl.store(first_moments, first, is_valid)
    tl.store(second_moments, second, is_valid)
    tl.store(weights, weight, is_valid)
    if COPY_DTYPE is not None:
        tl.store(load_pointer(row + 5, COPY_DTYPE, ALIGNMENT) + offsets, weight.to(COPY_DTYPE), is_valid)


@functools.lru_cache(maxsize=16)
def list_blocks(sizes: tuple[int, ...], device: torch.device) -> Tensor:
    counts = -(-np.array(sizes) // BLOCK_SIZE)
    rows = np.repeat(np.arange(len(sizes)), counts)
    blocks = np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
    return copy_to_device(np.stack((rows, blocks), axis=1).astype(np.int32), device)


class TritonAdamW(torch.optim.AdamW):
    """torch's state and arithmetic, for contiguous float32 weights whose gradients may have 16 bits."""

    grad_scale: Tensor | None = None  # the gradients are divided by it, as in torch's fused AdamW

    def __init__(self, groups: list[dict[str, Any]], copies: Mapping[Any, Tensor]) -> None:
        super().__init__([group | {"fused": None} for group in groups])  # unfused, the step counts stay on the host
        self.copies = copies

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            launches = defaultdict(list)
            for weight in weights:
                state, copy = self.state[weight], self.copies.get(weight)
                if not state:
                    state.update(
                        step=torch.zeros(()), exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight)
                    )
                tensors = (weight, state["exp_avg"], state["exp_avg_sq"], weight.grad, weight if copy is None else copy)
                row = [weight.numel(), *map(Tensor.data_ptr, tensors)]
                alignment = 16 if math.gcd(16, *row) == 16 else 1
                dtypes = weight.grad.dtype, None if copy is None else copy.dtype
                launches[int(state["step"]) + 1, alignment, *dtypes].append(row)
            for (step, alignment, grad_dtype, copy_dtype), rows in launches.items():
                (beta1, beta2), rate, device = group["betas"], group["lr"], weights[0].device
                blocks = list_blocks(tuple(row[0] for row in rows), device)
                adamw_kernel[(len(blocks),)](
                    *(copy_to_device(np.array(rows), device), blocks, self.grad_scale),
                    *(1.0 - rate * group["weight_decay"], rate / (1 - beta1**step), beta1, beta2, 1 - beta1, 1 - beta2),
                    *(math.sqrt(1 - beta2**step), group["eps"]),
                    *(TRITON_DTYPES[grad_dtype], TRITON_DTYPES[copy_dtype], alignment, BLOCK_SIZE),
                    num_warps=8,
                )
            if weights:
                torch._foreach_add_([self.state[weight]["step"] for weight in weights], 1)
