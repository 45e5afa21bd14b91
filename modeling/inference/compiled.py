"""Compile one block's decode step for the CPU, keep it on disk, and decide when that is worth the wait.

The weights are inputs of the compiled code, so it serves every layer, every refresh and every model of that shape.
"""

import inspect
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from inkgpt.modeling.inference.block import FusedAttention
from inkgpt.modeling.inference.cache import KVCache, attend_step
from inkgpt.modeling.inference.decoder import Decoder, weights_of
from inkgpt.modeling.inference.pages import PAGE_TOKENS, Pages, attend_pages
from inkgpt.modeling.inference.projection import Projection
from inkgpt.modeling.kernels.cpu import onednn
from inkgpt.modeling.kernels.cpu.aot_cache import Kernel, kernel_path, obtain_kernel
from inkgpt.modeling.layers_inkgpt import InkGPTDecoderLayer

# Compiling takes 10 to 20 s and saves a third to a half of each step, so it pays from about this much eager work.
WORTH_COMPILING_SECONDS = 30.0
STEPS_BEFORE_FORECAST = 32


class CompiledSteps:
    """Runs a decoder's steps. `compile` is True (at once), False (never) or None (if on disk, or once it pays)."""

    def __init__(self, compile: bool | None) -> None:
        self.compile = compile
        self.kernels: dict[bool, Kernel | None] = {}  # for batches (True) and for single replies (False)
        self.eager_seconds, self.eager_steps = 0.0, 0

    def prepare(self, decoder: Decoder, slots: int) -> torch.dtype:
        """Find the kernel for a job and lay the weights out for it. Returns the best type for the job's cache."""
        batched = slots > 1
        is_wanted = self.compile is not False and batched not in self.kernels and can_compile(decoder, batched)
        if is_wanted and (self.compile or step_path(decoder, batched).exists()):
            self.kernels[batched] = obtain_step(decoder, batched)
        eager = self.kernels.get(batched) is None
        decoder.pack(batched or eager)
        return decoder.precision.attention_dtype if eager else decoder.precision.dtype

    def __call__(
        self, decoder: Decoder, tokens: Tensor, positions: Tensor, span: int, cache: KVCache, steps_left: int
    ) -> Tensor:
        batched = cache.slots > 1
        kernel = self.kernels.get(batched) if batched == decoder.packed else None  # another job may have repacked
        if kernel:
            cache.cast(decoder.precision.dtype)  # compiled code checks nothing, and the job may have begun without it
        started = time.perf_counter()
        logits = decoder.step(tokens, positions, span, cache, kernel)
        if self.compile is None and batched not in self.kernels and can_compile(decoder, batched):
            self.eager_seconds += time.perf_counter() - started
            self.eager_steps += 1
            if self.compiling_pays(steps_left):
                self.kernels[batched] = obtain_step(decoder, batched)
                self.eager_seconds, self.eager_steps = 0.0, 0
                self.prepare(decoder, cache.slots)
        return logits

    def compiling_pays(self, steps_left: int) -> bool:
        """Expect as much work again as has been done, or what the job has left."""
        if self.eager_steps < STEPS_BEFORE_FORECAST:
            return False
        return self.eager_seconds * max(1, steps_left / self.eager_steps) > WORTH_COMPILING_SECONDS


def can_compile(decoder: Decoder, batched: bool) -> bool:
    return decoder.precision.device.type == "cpu" and (decoder.projections[0].can_pack or not batched)


def step_path(decoder: Decoder, batched: bool) -> Path:
    """Named after everything that the compiled code depends on."""
    block, config = decoder.blocks[0], decoder.config
    traced = (InkGPTDecoderLayer, FusedAttention, Projection, KVCache, Pages, Decoder, BlockStep, onednn)
    facts = (
        [Path(inspect.getfile(part)).read_bytes() for part in traced],
        [(name, weight.shape, weight.dtype) for name, weight in weights_of(block).items()],
        (config.head_dim, config.num_key_value_heads, config.hidden_act, decoder.rotary is None),
        (config.norm_type, config.norm_position, config.norm_eps, decoder.precision, batched),
    )
    return kernel_path("decode", *facts)


def obtain_step(decoder: Decoder, batched: bool) -> Kernel | None:
    return obtain_kernel(step_path(decoder, batched), lambda: export_step(decoder, batched))


class BlockStep(nn.Module):
    """One block's step as a function of its weights. The inputs come in the order that `Decoder.step` gives them."""

    def __init__(self, block: nn.Module, paged: bool) -> None:
        super().__init__()
        self.paged = paged
        self.run = partial(torch.func.functional_call, block)  # not a submodule, whose weights would be baked in

    def forward(self, hidden: Tensor, rotation: Any, places: Any, states: Any, weights: dict[str, Tensor]) -> Tensor:
        at_places = partial(attend_pages, Pages(*places)) if self.paged else partial(attend_step, *places)
        attend = partial(at_places, *states)
        return self.run(weights, (hidden,), {"rotation": rotation or None, "attend": attend})


def export_step(decoder: Decoder, batched: bool) -> torch.export.ExportedProgram:
    decoder.pack(batched)  # the layout decides which product is traced
    block = decoder.blocks[0]
    # Typical sizes, from which the compiler decides which loops to share among threads.
    rows, span, capacity = 17 if batched else 1, 211, 307
    positions = torch.full((rows,), span - 1)
    hidden, rotation = decoder.embed(torch.zeros_like(positions), positions)
    places = decoder.places(positions, span, paged=batched)
    length = (capacity // PAGE_TOKENS, PAGE_TOKENS) if batched else (capacity,)
    shape = (rows, decoder.config.num_key_value_heads, *length, decoder.config.head_dim)
    states = tuple(torch.empty(shape, dtype=decoder.precision.dtype) for _ in range(2))
    # Packed tensors cannot be traced. Plain ones stand in; the compiled code hands the real ones to oneDNN unread.
    weights = {name: torch.empty(weight.shape, dtype=weight.dtype) for name, weight in weights_of(block).items()}

    free = torch.export.Dim.DYNAMIC
    by_row = {0: free} if batched else {}
    shapes = (
        by_row,
        (by_row, by_row) if rotation else (),
        (*[{0: free}] * 6, *[{0: free, 1: free}] * 2) if batched else ({}, {}, {3: free}),
        (by_row | {2: free},) * 2,
        dict.fromkeys(weights),
    )
    inputs = (hidden, rotation or (), places, states, weights)
    return torch.export.export(BlockStep(block, batched), inputs, dynamic_shapes=shapes)
