"""Chains of elementwise operations that become one compiled loop each, while a long run on a CPU asks for that.

Torch's own `compile` would spend longer on its checks, in every call, than many of these loops take.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from inkgpt.modeling.kernels.cpu.aot_cache import Kernel, kernel_path, obtain_kernel

Chain = TypeVar("Chain", bound=Callable[..., Any])
TYPICAL_TOKENS = 1009  # from which the compiler decides which loops to share among threads


class Compiler:
    """A kernel for each chain, layout of its tensors and value of its other arguments, for any number of tokens."""

    def __init__(self) -> None:
        self.kernels: dict[tuple[Any, ...], Kernel | None] = {}
        self.works = True

    def __call__(self, chain: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        key = (chain, *map(layout, arguments))
        if key not in self.kernels and self.works:
            path = kernel_path(chain.__name__, key[1:], sources_of(chain))
            self.kernels[key] = obtain_kernel(path, functools.partial(export, chain, arguments))
            self.works = self.kernels[key] is not None
        if kernel := self.kernels.get(key):
            outputs = kernel([item for item in arguments if isinstance(item, Tensor)])
            return outputs if len(outputs) > 1 else outputs[0]
        return chain(*arguments)


active: ContextVar[Compiler | None] = ContextVar("compiler", default=None)


@contextmanager
def compiled_by(compiler: Compiler | None) -> Iterator[None]:
    token = active.set(compiler)
    try:
        yield
    finally:
        active.reset(token)


def fusable(chain: Chain) -> Chain:
    """For a function that needs no autograd, leaves its arguments as they are, and returns a tensor or several.

    Its tensors with two or more dimensions have the tokens first.
    """

    @functools.wraps(chain)
    def call(*arguments: Any) -> Any:
        compiler = active.get()
        return compiler(chain, arguments) if compiler and arguments[0].shape[0] > 1 else chain(*arguments)

    return cast(Chain, call)


def sources_of(chain: Callable[..., Any]) -> list[bytes]:
    """This file, the chain's, and those of the functions that it calls."""
    called: list[Any] = [*filter(inspect.isfunction, inspect.getclosurevars(chain).globals.values())]
    return [Path(inspect.getfile(function)).read_bytes() for function in [sources_of, chain, *called]]


def layout(item: Any) -> Any:
    if not isinstance(item, Tensor):
        return item
    return item.dtype, item.shape[item.ndim > 1 :], item.stride()


def export(chain: Callable[..., Any], arguments: Sequence[Any]) -> torch.export.ExportedProgram:
    class Program(nn.Module):
        def forward(self, tensors: list[Tensor]) -> Any:
            given = iter(tensors)
            return chain(*(next(given) if isinstance(item, Tensor) else item for item in arguments))

    tensors = [item for item in arguments if isinstance(item, Tensor)]
    sizes = [(TYPICAL_TOKENS, *x.shape[1:]) if x.ndim > 1 else x.shape for x in tensors]
    samples = [x.new_empty_strided(size, x.stride()) for x, size in zip(tensors, sizes, strict=True)]
    shapes = [{0: torch.export.Dim.DYNAMIC} if x.ndim > 1 else {} for x in tensors]
    return torch.export.export(Program(), (samples,), dynamic_shapes=(shapes,))
