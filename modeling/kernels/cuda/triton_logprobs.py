"""Log-probabilities of a row of logits and their gradient, in one Triton kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_SIZE = 8192


@triton.jit
def load_logits(row, columns, vocab_size, scale, softcap, inverse_temperature, HAS_SOFTCAP: tl.constexpr):
    """Final logits in float32, and their derivative with respect to the stored ones."""
    logits = tl.load(row + columns, columns < (vocab_size + 15) // 16 * 16, 0.0).to(tl.float32)
    if HAS_SOFTCAP:
        tanh = 2 * tl.sigmoid(logits * (2 * scale / softcap)) - 1
        logits, derivative = tanh * (softcap * inverse_temperature), (1 - tanh * tanh) * (scale * inverse_temperature)
    else:
        logits, derivative = logits * (scale * inverse_temperature), scale * inverse_temperature
    return tl.where(columns < vocab_size, logits, -float("inf")), derivative


@triton.jit
def log_probs_kernel(
    logits, targets, log_probs, row_stride, vocab_size, scale, softcap, inverse_temperature,
    HAS_SOFTCAP: tl.constexpr, WRITES_GRADIENT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program for each row, whose storage is padded to a multiple of 16 so that accesses are vectorized."""
    index = tl.program_id(0).to(tl.int64)
    row, target = logits + index * row_stride, tl.load(targets + index)
    target_logit, _ = load_logits(row, target, vocab_size, scale, softcap, inverse_temperature, HAS_SOFTCAP)
    maximum, total = target_logit, 0.0
    for start in range(0, vocab_size, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values, _derivative = load_logits(row, columns, vocab_size, scale, softcap, inverse_temperature, HAS_SOFTCAP)
        new_maximum = tl.maximum(maximum, tl.max(values))
        maximum, total = new_maximum, total * tl.exp(maximum - new_maximum) + tl.sum(tl.exp(values - new_maximum))
    log_total = tl.log(total)
    tl.store(log_probs + index, target_logit - maximum - log_total)
    if WRITES_GRADIENT:
        block_count = tl.cdiv(vocab_size, BLOCK)
        for block in range(block_count):  # backwards, since the end of the row is still in the L2 cache
            columns = (block_count - 1 - block) * BLOCK + tl.arange(0, BLOCK)
            values, derivative = load_logits(row, columns, vocab_size, scale, softcap, inverse_temperature, HAS_SOFTCAP)
            gradient = (tl.exp(values - maximum - log_total) - tl.where(columns == target, 1.0, 0.0)) * derivative
            tl.store(row + columns, gradient.to(logits.dtype.element_ty), columns < (vocab_size + 15) // 16 * 16)


def apply_log_softmax(
    logits: Tensor,
    targets: Tensor,
    writes_gradient: bool,
    scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
) -> Tensor:
    """A `RowKernel` for `InPlaceLogProbs`, computed in float32."""
    log_probs = logits.new_empty(len(logits), dtype=torch.float32)
    with torch.cuda.device_of(logits):
        log_probs_kernel[(len(logits),)](
            *(logits, targets.contiguous(), log_probs, logits.stride(0), logits.shape[1]),
            *(scale, softcap or 0.0, 1 / temperature, bool(softcap), writes_gradient, BLOCK_SIZE),
            num_warps=16,
        )
    return log_probs
