"""RMSNorm and LayerNorm, keeping only the normalised input, in the narrow type."""

from typing import Any

import torch
from torch import Tensor, nn

from inkgpt.modeling.kernels.cpu.elementwise_fusion import fusable
from inkgpt.modeling.kernels.fused.saved_tensors import Tape


class Norm:
    def __init__(self, module: Any, dtype: torch.dtype) -> None:
        self.module, self.dtype = module, dtype
        self.centres = isinstance(module, nn.LayerNorm)

    def weights(self) -> tuple[Tensor, Tensor | None]:
        return self.module.weight.to(self.dtype), self.module.bias.to(self.dtype) if self.centres else None

    def forward(self, x: Tensor, tape: Tape) -> Tensor:
        y, unit, scale = normalise(x, *self.weights(), self.module.eps)
        tape.kept += unit, scale
        return y

    def backward(self, grad: Tensor, tape: Tape, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The output again, and the input's gradient added to `residual`."""
        scale, unit = tape.kept.pop(), tape.kept.pop()
        trains = self.module.weight.requires_grad
        y, grad_x, *sums = normalise_backward(grad, unit, scale, *self.weights(), residual, trains)
        tape.gradients |= {getattr(self.module, name): x for name, x in zip(("weight", "bias"), sums, strict=False)}
        return y, grad_x


def affine(unit: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return unit * weight if bias is None else torch.addcmul(bias, unit, weight)


@fusable
def normalise(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """With a bias it is LayerNorm."""
    if bias is not None:
        x = x - x.mean(-1, keepdim=True, dtype=torch.float32)
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    scale = length.square().div_(x.shape[-1]).add_(eps).rsqrt_()
    unit = (x * scale).to(weight.dtype)
    return affine(unit, weight, bias), unit, scale


@fusable
def normalise_backward(
    grad: Tensor,
    unit: Tensor,
    scale: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    trains: bool,
) -> tuple[Tensor, ...]:
    """The output, the input's gradient, and if it `trains`, those of the weight and of any bias."""
    grad_unit = grad * weight
    along = (grad_unit * unit).sum(-1, keepdim=True) / -len(weight)  # this part would only change the length
    if bias is not None:
        grad_unit -= grad_unit.sum(-1, keepdim=True) / len(weight)
    across = grad_unit.addcmul_(unit, along)
    grad_x = (across * scale).to(grad.dtype) if residual is None else torch.addcmul(residual, across, scale)
    terms = [] if not trains else [grad * unit] if bias is None else [grad * unit, grad]
    return affine(unit, weight, bias), grad_x, *(term.flatten(0, -2).sum(0) for term in terms)
