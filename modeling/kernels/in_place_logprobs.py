"""The head over the whole vocabulary at once: each row of logits is overwritten by its gradient.

TRL's head computes the logits again in the backward pass, which is a fourth matmul beside these three.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

MAX_TRANSIENT_LOGITS = 2**26  # elements; logits that the backward pass does not need are made this many at a time
MIN_CHUNK_ROWS = 512  # with fewer, the matmul is bound by reading the weight

# From (logits, targets, writes_gradient) to log-probabilities. It overwrites the logits with the gradient of -log p.
RowKernel = Callable[[Tensor, Tensor, bool], Tensor]


def apply_softmax(logits: Tensor, targets: Tensor, writes_gradient: bool) -> Tensor:
    """A `RowKernel` in plain torch. Its results are rounded to the dtype of `logits`, so it is for training only."""
    probs, rows = torch.softmax(logits, -1, out=logits), torch.arange(len(targets), device=targets.device)
    target_probs = probs[rows, targets]
    probs[rows, targets] = target_probs - 1  # `scatter_` would copy the whole tensor to float32 and back
    return target_probs.float().clamp(min=torch.finfo(torch.float32).tiny).log()


def get_chunk_rows(vocab_size: int) -> int:
    return max(MIN_CHUNK_ROWS, MAX_TRANSIENT_LOGITS // vocab_size)


class InPlaceLogProbs(torch.autograd.Function):
    """`override_logits` [tokens, ids] replace the columns `override_ids`. `shift` [tokens, 1] is added to all."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, override_logits: Tensor | None,
        override_ids: Tensor | None, shift: Tensor | None, targets: Tensor,
        kernel: RowKernel, needs_gradient: bool,
    ) -> Tensor:  # fmt: skip
        (row_count, _), vocab_size = hidden.shape, len(weight)
        keeps_logits = needs_gradient and any(ctx.needs_input_grad[1:3])
        chunk_rows = row_count if keeps_logits else get_chunk_rows(vocab_size)
        buffer = hidden.new_empty(min(chunk_rows, row_count), vocab_size + -vocab_size % 16)[:, :vocab_size]
        log_probs = hidden.new_empty(row_count, dtype=torch.float32)
        # Gradients of each row's own -log p. The backward pass only scales them.
        grad_hidden = torch.empty_like(hidden) if needs_gradient else None
        grad_override = None if override_logits is None or not needs_gradient else torch.empty_like(override_logits)
        for start in range(0, row_count, chunk_rows):
            rows = slice(start, start + chunk_rows)
            logits = buffer[: len(hidden[rows])]
            if shift is None:
                torch.mm(hidden[rows], weight.T, out=logits)
            else:
                torch.addmm(shift[rows], hidden[rows], weight.T, out=logits)
            if bias is not None:
                logits += bias
            if override_logits is not None and override_ids is not None:
                logits.index_copy_(1, override_ids, override_logits[rows].to(logits.dtype))
            log_probs[rows] = kernel(logits, targets[rows], needs_gradient)
            if grad_override is not None and override_ids is not None:
                grad_override[rows] = logits.index_select(1, override_ids)
                logits.index_fill_(1, override_ids, 0)
            if grad_hidden is not None:
                torch.mm(logits, weight, out=grad_hidden[rows])
        ctx.save_for_backward(grad_hidden, grad_override, *((hidden, buffer) if keeps_logits else (None, None)))
        return log_probs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_override, hidden, grad_logits = ctx.saved_tensors
        scale, (_, trains_weight, trains_bias, *_) = -grad[:, None], ctx.needs_input_grad
        return (
            grad_hidden * scale,
            grad_logits.T @ (hidden * scale).to(hidden.dtype) if trains_weight else None,
            grad_logits.T @ scale[:, 0].to(hidden.dtype) if trains_bias else None,
            None if grad_override is None else grad_override * scale,
            *[None] * 5,
        )
