"""The log-probability head: the projection onto the vocabulary fused with its softmax, at labelled tokens only.

Autograd would make several float32 tensors of [tokens, vocabulary] and of [vocabulary, width]. Here the logits are
kept once, in the compute dtype. Without Triton they are made a slice at a time, which stays in a CPU's cache.
"""

import functools
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from inkgpt.modeling.kernels import hardware
from inkgpt.modeling.kernels.attention import summarize_error
from inkgpt.modeling.kernels.cpu import onednn
from inkgpt.modeling.kernels.cpu.elementwise_fusion import fusable
from inkgpt.modeling.kernels.heads import LogitTransform
from inkgpt.modeling.kernels.in_place_logprobs import InPlaceLogProbs, apply_softmax
from inkgpt.modeling.kernels.peft_forward import get_token_ids

logger = logging.getLogger(__name__)

CPU_SLICE = 2048
ACCELERATOR_SLICE = 8192


def compute_target_log_probs(
    lm_head: Any,
    hidden: Tensor,
    targets: Tensor,
    transform: LogitTransform,
    temperature: float = 1.0,
    is_exact: bool = True,
) -> Tensor:
    """hidden [tokens, width] → the float32 log-probability of each of `targets` [tokens].

    Without `is_exact`, they may be rounded to bfloat16, which is faster where Triton is not used.
    """
    adapter = getattr(lm_head, "token_adapter", None)  # PEFT trains a few rows in place of the table's own
    linear = adapter.base_layer if adapter else lm_head
    if not isinstance(linear, nn.Linear) or not linear.weight.is_floating_point():  # LoRA on the head, or quantized
        return -F.cross_entropy(transform.apply(lm_head(hidden)) / temperature, targets, reduction="none")
    rows, ids = (adapter.trainable_tokens_delta["default"], adapter.token_indices["default"]) if adapter else (None, [])
    weight, bias, dtype = linear.weight, linear.bias, hardware.get_compute_dtype(hidden)

    with torch.autocast(hidden.device.type, enabled=False):
        if len(hidden) and hardware.has_triton(hidden.device) and verify_triton_head(hidden.device, dtype):
            from inkgpt.modeling.kernels.cuda.triton_logprobs import apply_log_softmax

            hidden = hidden.to(dtype)
            shift = get_logit_shift(hidden, weight) if transform.is_off_center and not transform.softcap else None
            overrides: tuple[Tensor | None, ...] = (None, None)
            if rows is not None:
                logits = F.linear(hidden.float(), rows.to(dtype).float(), None if bias is None else bias[ids].float())
                overrides = (logits if shift is None else logits + shift, get_token_ids(tuple(ids), hidden.device))
            options: Any = {"scale": transform.scale, "softcap": transform.softcap, "temperature": temperature}
            kernel = functools.partial(apply_log_softmax, **options)
            return InPlaceLogProbs.apply(
                hidden, weight.to(dtype), bias, *overrides, shift, targets, kernel, torch.is_grad_enabled()
            )

        scale = transform.scale / (transform.softcap or temperature)
        amplitude = transform.softcap and transform.softcap / temperature
        hidden, scaled_bias = (hidden * scale).to(dtype), None if bias is None else bias * scale
        # float16 would round the smallest probabilities to 0, and `softmax` cannot write into padded rows.
        is_plain = bias is None and rows is None and not amplitude and dtype != torch.float16 and len(weight) % 16 == 0
        if is_plain and not is_exact:
            centered = (weight - weight.detach()[::61].mean(0)).to(dtype)  # as `get_logit_shift` does
            return InPlaceLogProbs.apply(hidden, centered, *[None] * 4, targets, apply_softmax, torch.is_grad_enabled())
        return SlicedLogProbs.apply(hidden, weight, scaled_bias, rows, ids, targets, amplitude)


@functools.cache
def verify_triton_head(device: torch.device, dtype: torch.dtype) -> bool:
    with torch.inference_mode(False), torch.enable_grad():
        generator = torch.Generator().manual_seed(0)
        hidden, weight = (torch.randn(size, 16, generator=generator).to(device, dtype) for size in (3, 48))
        targets = torch.arange(3, device=device)
        try:
            from inkgpt.modeling.kernels.cuda.triton_logprobs import apply_log_softmax

            actual = apply_log_softmax(hidden @ weight.T, targets, True)
            expected = -F.cross_entropy((hidden @ weight.T).float(), targets, reduction="none")
            torch.testing.assert_close(actual, expected, atol=0.1, rtol=0)
        except Exception as error:  # Triton has no common base class for its errors
            logger.warning("The head runs in plain torch, since the Triton kernel failed: %s", summarize_error(error))
            return False
    return True


def get_logit_shift(hidden: Tensor, weight: Tensor) -> Tensor:
    """[tokens, 1]: about minus the mean logit. Adding it leaves the softmax as it is, and keeps rounding small.

    GPT-2's logits lie near -100, where bfloat16 steps by 0.5.
    """
    return -hidden.detach() @ weight.detach()[::61].to(hidden.dtype).mean(0, keepdim=True).T


def get_slice_size(device: torch.device) -> int:
    return CPU_SLICE if device.type == "cpu" else ACCELERATOR_SLICE


def iterate_slices(
    hidden: Tensor, weight: Tensor, rows: Any, ids: list[int]
) -> Iterator[tuple[slice, Tensor, dict[int, int]]]:
    """Each slice's ids, its weights in the dtype of `hidden`, and the index in it of each of `rows` that it holds."""
    size = get_slice_size(hidden.device)
    for start in range(0, len(weight), size):
        replaced = {row: token - start for row, token in enumerate(ids) if start <= token < start + size}
        part = weight[start : start + size].to(hidden.dtype, copy=bool(replaced))
        for row, index in replaced.items():
            part[index] = rows[row]
        yield slice(start, start + len(part)), part, replaced


def locate_targets(targets: Tensor, vocabulary: slice) -> tuple[Tensor, Tensor]:
    """A valid column of the slice for every target, and whether the target is really there. Both [tokens, 1]."""
    offsets = targets[:, None] - vocabulary.start
    columns = offsets.clamp(0, vocabulary.stop - vocabulary.start - 1)
    return columns, columns == offsets


@fusable
def compute_logsumexp(logits: Tensor) -> Tensor:
    """In float32. Uncompiled, torch's own makes a pass for each of its steps, and its log-softmax is fused."""
    if torch.compiler.is_compiling():
        return logits.float().logsumexp(-1)
    return logits[:, 0] - logits.log_softmax(-1, dtype=torch.float32)[:, 0]


@fusable
def compute_probs(logits: Tensor, logsumexp: Tensor) -> Tensor:
    return (logits - logsumexp).exp_().to(logits.dtype)


class SlicedLogProbs(torch.autograd.Function):
    """With an `amplitude`, logits = amplitude * tanh(projection)."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, rows: Any, ids: list[int], targets: Tensor, amplitude: Any
    ) -> Tensor:
        target_logits = hidden.new_zeros(len(hidden), 1)
        shift = target_logits if amplitude else get_logit_shift(hidden, weight)
        saved, logsumexps = [], []
        for vocabulary, part, _ in iterate_slices(hidden, weight, rows, ids):
            if onednn.supports(hidden) and len(hidden):
                shift = shift if shift.shape[1] == len(part) else shift[:, :1].repeat(1, len(part))
                logits = onednn.linear_plus(hidden, onednn.for_one_product(part, len(hidden)), shift)
            else:
                logits = torch.addmm(shift, hidden, part.T)
            if bias is not None:
                logits += bias[vocabulary]
            if amplitude:
                logits = logits.float().tanh_().mul_(amplitude).to(hidden.dtype)
            columns, is_inside = locate_targets(targets, vocabulary)
            target_logits = logits.gather(1, columns).where(is_inside, target_logits)
            logsumexps.append(compute_logsumexp(logits))
            if any(ctx.needs_input_grad):
                saved.append(logits)
        logsumexp = torch.stack(logsumexps, dim=1).logsumexp(-1, keepdim=True)
        ctx.save_for_backward(hidden, weight, bias, rows, targets, target_logits, logsumexp, *saved)
        ctx.ids, ctx.amplitude = ids, amplitude
        return (target_logits - logsumexp)[:, 0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, rows, targets, target_logits, logsumexp, *saved = ctx.saved_tensors
        _, trains_weight, trains_bias, trains_rows, *_ = ctx.needs_input_grad
        in_place = getattr(weight, "accumulates_in_place", False) and weight.grad is not None
        grad_weight = weight.grad if in_place else torch.zeros_like(weight) if trains_weight else None
        grad_bias = torch.zeros_like(bias) if trains_bias else None
        grad_rows = torch.zeros_like(rows) if trains_rows else None
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        scale = -grad[:, None] * (ctx.amplitude or 1.0)  # applied on the small side of each matmul
        scaled_hidden = (hidden * scale).to(hidden.dtype)
        tokens = torch.arange(len(hidden), device=hidden.device)[:, None]
        grad_targets = (target_logits - logsumexp).expm1().to(hidden.dtype)  # p - 1, before rounding makes p equal 1
        slices = iterate_slices(hidden, weight, rows, ctx.ids)
        for logits, (vocabulary, part, replaced) in zip(saved, slices, strict=True):
            columns, is_inside = locate_targets(targets, vocabulary)
            grad_logits = compute_probs(logits, logsumexp)  # of -log p: softmax minus one-hot
            grad_logits[tokens, columns] = grad_targets.where(is_inside, grad_logits[tokens, columns])
            if ctx.amplitude:
                grad_logits *= 1 - (logits.float() / ctx.amplitude).square_()
            grad_hidden += onednn.product(grad_logits, part)
            if grad_weight is not None:
                grad_weight[vocabulary] += onednn.product(grad_logits.T, scaled_hidden)
            if grad_bias is not None:
                grad_bias[vocabulary] = grad_logits.T @ scale[:, 0].to(hidden.dtype)
            if grad_rows is not None and replaced:
                grad_rows[list(replaced)] = (grad_logits[:, list(replaced.values())].T @ scaled_hidden).to(rows.dtype)
        return grad_hidden * scale, None if in_place else grad_weight, grad_bias, grad_rows, None, None, None
