"""Linear layers that read the same input, as one matrix product, with their LoRA adapters beside it."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from inkgpt.modeling.kernels.cpu import onednn
from inkgpt.modeling.kernels.fused.saved_tensors import Tape
from inkgpt.modeling.kernels.quantization import Int8Linear


class Adapter(NamedTuple):
    down: Tensor  # LoRA's A
    up: Tensor  # LoRA's B
    scaling: float
    outputs: slice
    ranks: slice  # among those of all the projection's adapters


def side_by_side(sizes: Sequence[int]) -> Iterator[slice]:
    return (slice(*ends) for ends in pairwise(accumulate(sizes, initial=0)))


def stacked(parts: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """Joined and cast in one pass."""
    if len(parts) == 1:
        return parts[0].detach().to(dtype)
    whole = parts[0].new_empty((sum(map(len, parts)), *parts[0].shape[1:]), dtype=dtype)
    for place, part in zip(whole.split([len(part) for part in parts]), parts, strict=True):
        place.copy_(part)
    return whole


class Projection:
    def __init__(self, layers: Sequence[Any], dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.bases: list[Any] = [getattr(layer, "base_layer", layer) for layer in layers]
        self.outputs = [*side_by_side([base.out_features for base in self.bases])]
        ranks = side_by_side([layer.r["default"] if hasattr(layer, "lora_A") else 0 for layer in layers])
        self.adapters = [
            Adapter(layer.lora_A["default"].weight, layer.lora_B["default"].weight, layer.scaling["default"], *places)
            for layer, *places in zip(layers, self.outputs, ranks, strict=True)
            if hasattr(layer, "lora_A")
        ]
        self.biases = [base.bias for base in self.bases if base.bias is not None]
        self.is_int8 = isinstance(self.bases[0], Int8Linear)
        self.is_frozen = self.is_int8 or not any(base.weight.requires_grad for base in self.bases)
        self.holds_packed = False

    @property
    def nbytes(self) -> int:
        return sum(base.in_features * base.out_features for base in self.bases) * self.dtype.itemsize

    def weight(self) -> Tensor:
        """Cast for each use. The memory of a lasting copy buys more speed when it goes to a larger micro-batch."""
        if self.is_int8:
            scales = stacked([base.scales for base in self.bases], self.dtype)
            return stacked([base.codes for base in self.bases], self.dtype).mul_(scales[:, None])
        return stacked([base.weight for base in self.bases], self.dtype)

    @cached_property
    def packed(self) -> Tensor:
        return onednn.pack(self.weight())

    @cached_property
    def packed_transpose(self) -> Tensor:
        return onednn.pack(self.weight().T)

    def forward(self, x: Tensor, tape: Tape) -> Tensor:
        """[tokens, inputs] → [tokens, the outputs of all the layers]"""
        bias = stacked(self.biases, self.dtype) if self.biases else None
        if self.holds_packed:
            y = onednn.linear(x, self.packed, bias)
        elif onednn.supports(x):
            y = onednn.linear(x, onednn.for_one_product(self.weight(), len(x)), bias)
        else:
            y = nn.functional.linear(x, self.weight(), bias)
        if self.adapters:
            down = stacked([adapter.down for adapter in self.adapters], self.dtype)
            low = torch.mm(x, down.T)
            for adapter in self.adapters:
                up = adapter.up.to(self.dtype)
                y[:, adapter.outputs].addmm_(low[:, adapter.ranks], up.T, alpha=adapter.scaling)
                tape.kept.append(up)
            tape.kept += down, low
        return y

    def backward(self, grad: Tensor, tape: Tape) -> tuple[Tensor, Callable[[Tensor], None]]:
        """The input's gradient, and a function of the input that notes the weights'. So the input need not be kept."""
        if self.holds_packed:
            grad_x = onednn.linear(grad, self.packed_transpose)
        else:
            grad_x = onednn.product(grad, self.weight())
        if self.adapters:
            low, down = tape.kept.pop(), tape.kept.pop()
            grad_low = torch.empty_like(low)
            for adapter in reversed(self.adapters):
                own = grad[:, adapter.outputs]
                grad_low[:, adapter.ranks].addmm_(own, tape.kept.pop(), beta=0, alpha=adapter.scaling)
                tape.gradients[adapter.up] = torch.mm(own.T, low[:, adapter.ranks]).float().mul_(adapter.scaling)
            grad_x.addmm_(grad_low, down)

        def note_gradients(x: Tensor) -> None:
            if self.adapters:
                of_down = torch.mm(grad_low.T, x)
                tape.gradients |= {adapter.down: of_down[adapter.ranks] for adapter in self.adapters}
            if not self.is_frozen:
                of_weights = onednn.product(grad.T, x)
                tape.gradients |= {b.weight: of_weights[at] for b, at in zip(self.bases, self.outputs, strict=True)}
            if any(bias.requires_grad for bias in self.biases):
                of_biases = grad.sum(0)
                tape.gradients |= {b.bias: of_biases[at] for b, at in zip(self.bases, self.outputs, strict=True)}

        return grad_x, note_gradients
