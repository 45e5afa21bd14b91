"""Matrix products by oneDNN, which torch reaches only by private names. Tests pin them."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

ROWS_THAT_REPAY_PACKING = 512
MIN_LINEAR_SIZE = 128  # for a smaller weight, building a kernel for each new shape costs more than it saves


def supports(weight: Tensor) -> bool:
    return weight.is_cpu and has_kernels(weight.dtype)


@cache
def has_kernels(dtype: torch.dtype) -> bool:
    if not (torch.backends.cpu.get_cpu_capability().startswith("AVX") and torch.backends.mkldnn.is_available()):
        return False
    return torch.ops.mkldnn._is_mkldnn_bf16_supported() if dtype == torch.bfloat16 else dtype == torch.float32


def pack(weight: Tensor) -> Tensor:
    """The layout that oneDNN would otherwise rebuild in every call. `to_dense` undoes it."""
    return torch.ops.mkldnn._reorder_linear_weight.default(weight, 16)  # 16: a typical number of rows


def for_one_product(weight: Tensor, rows: int) -> Tensor:
    """With many rows, packing first is faster even for a weight that is used once."""
    return pack(weight) if rows >= ROWS_THAT_REPAY_PACKING and weight.dtype == torch.bfloat16 else weight


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def linear_plus(x: Tensor, weight: Tensor, term: Tensor) -> Tensor:
    """`term` has the output's shape, and is added before the output is rounded."""
    return torch.ops.mkldnn._linear_pointwise.binary(x, term, weight, None, "add")


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """GPT-2's activation inside the product, where it costs a quarter of what it does afterwards."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "gelu", [], "tanh")


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, without autograd. Torch gives float32 to MKL, which is half as fast on AMD's processors."""
    if left.dtype == torch.float32 and supports(left) and left.numel():
        return linear(left, right.T)
    return torch.mm(left, right)


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (needs_input, needs_weight, needs_bias) = ctx.saved_tensors, ctx.needs_input_grad
        rows = grad.flatten(0, -2)
        return (
            product(rows, weight).unflatten(0, grad.shape[:-1]) if needs_input else None,
            product(rows.T, x.flatten(0, -2)) if needs_weight else None,
            rows.sum(0) if needs_bias else None,
        )


class Float32Linears(TorchFunctionMode):
    """Inside this mode, large float32 linear layers use oneDNN in both directions, as in `product`."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear and not kwargs:
            x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
            is_plain = all(kind in (Tensor, nn.Parameter) for kind in types) and x.dtype == weight.dtype
            if is_plain and x.ndim > 1 and x.numel() and min(weight.shape) >= MIN_LINEAR_SIZE and supports(weight):
                return Linear.apply(x, weight, bias)
        return function(*args, **kwargs or {})
