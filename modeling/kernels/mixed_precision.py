"""Float32 master weights with bfloat16 copies to compute with (Micikevicius et al., 2018, arXiv:1710.03740).

The model holds the copies only during forward and backward passes. At all other times it is an ordinary float32
model, so any optimizer, callback and checkpoint sees the master weights.
"""

import functools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


class ParameterSwap:
    """Replaces parameters wherever `model` holds them, tied ones included."""

    def __init__(self, model: nn.Module, replacements: Mapping[Any, nn.Parameter]) -> None:
        self.slots = [
            (module._parameters, name, parameter, replacements[parameter])
            for module in model.modules()
            for name, parameter in module._parameters.items()
            if parameter in replacements
        ]

    @contextmanager
    def apply(self) -> Iterator[None]:
        for parameters, name, _, replacement in self.slots:
            parameters[name] = replacement
        try:
            yield
        finally:
            for parameters, name, original, _ in self.slots:
                parameters[name] = original


class ComputeWeights:
    def __init__(self, model: nn.Module, masters: Iterable[nn.Parameter], dtype: torch.dtype) -> None:
        self.copies = {master: nn.Parameter(master.detach().to(dtype)) for master in masters}
        self.swap = ParameterSwap(model, self.copies)
        self.version: int | None = self.get_version()
        self.keeps_gradient_dtype = False  # for a step of one micro-batch, if the optimizer reads 16-bit gradients
        for master, copy in self.copies.items():
            master.grad_dtype = None
            copy.register_post_accumulate_grad_hook(functools.partial(self.move_gradient, master))

    def get_version(self) -> int:
        return sum(master._version for master in self.copies)

    def mark_stale(self, *_: Any) -> None:
        """A fused optimizer changes the weights without changing their versions."""
        self.version = None

    def move_gradient(self, master: Tensor, copy: Any) -> None:
        """As soon as it is computed, so that it is never held twice. Micro-batches are summed in float32."""
        gradient, copy.grad = copy.grad, None
        if gradient is None:
            return
        if master.grad is None:
            master.grad = gradient if self.keeps_gradient_dtype else gradient.float()
        else:
            master.grad.add_(gradient)

    @contextmanager
    def use_copies(self) -> Iterator[None]:
        if self.version != self.get_version():
            with torch.no_grad():
                torch._foreach_copy_([*self.copies.values()], [*self.copies])
            self.version = self.get_version()
        with self.swap.apply():
            yield
