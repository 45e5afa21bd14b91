"""The middle of the feed-forward network. Its output is computed again on the way back, in place of being kept."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from inkgpt.modeling.kernels.cpu.elementwise_fusion import fusable
from inkgpt.modeling.kernels.fused.saved_tensors import Tape

aten = torch.ops.aten

# The tanh form of GELU is x * sigmoid(LINEAR * x + CUBIC * x**3), and torch's sigmoid is thrice as fast as its tanh.
LINEAR = 2 * math.sqrt(2 / math.pi)
CUBIC = 0.044715 * LINEAR


def gelu_gate(x: Tensor, square: Tensor) -> Tensor:
    return (square * CUBIC).add_(LINEAR).mul_(x).sigmoid_()


def tanh_gelu(x: Tensor) -> Tensor:
    return gelu_gate(x, x * x).mul_(x)


def tanh_gelu_backward(x: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    square = x * x
    gate = gelu_gate(x, square)
    inner_slope = square.mul_(3 * CUBIC).add_(LINEAR).mul_(x)
    return gate * x, aten.sigmoid_backward(inner_slope, gate).add_(gate).mul_(grad)


# By `hidden_act`: the function, and one that gives its output together with its input's gradient.
FUNCTIONS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]]] = {
    "silu": (F.silu, lambda x, grad: (F.silu(x), aten.silu_backward(grad, x))),
    "relu": (F.relu, lambda x, grad: (F.relu(x), aten.threshold_backward(grad, x, 0))),
    "gelu": (F.gelu, lambda x, grad: (F.gelu(x), aten.gelu_backward(grad, x))),
    "gelu_new": (tanh_gelu, tanh_gelu_backward),
    "gelu_pytorch_tanh": (tanh_gelu, tanh_gelu_backward),
}


class Activation:
    def __init__(self, name: str, gated: bool) -> None:
        self.name, self.gated = name, gated

    def forward(self, wide: Tensor, tape: Tape) -> Tensor:
        tape.kept.append(wide)
        return activate(wide, self.name, self.gated)

    def backward(self, grad: Tensor, tape: Tape) -> tuple[Tensor, Tensor]:
        """The output again, and the input's gradient."""
        return activate_backward(grad, tape.kept.pop(), self.name, self.gated)


@fusable
def activate(wide: Tensor, name: str, gated: bool) -> Tensor:
    function, _ = FUNCTIONS[name]
    if not gated:
        return function(wide)
    gate, up = wide.chunk(2, dim=-1)
    return function(gate).mul_(up)


@fusable
def activate_backward(grad: Tensor, wide: Tensor, name: str, gated: bool) -> tuple[Tensor, Tensor]:
    _, backward = FUNCTIONS[name]
    if not gated:
        return backward(wide, grad)
    gate, up = wide.chunk(2, dim=-1)
    opened, grad_gate = backward(gate, grad * up)
    grad_wide = torch.cat((grad_gate, opened * grad), dim=-1)
    return opened.mul_(up), grad_wide
