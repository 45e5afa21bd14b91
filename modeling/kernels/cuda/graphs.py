"""CUDA graphs: a small step is bound by launching its kernels, and a graph launches them all at once."""

import gc
import logging
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from inkgpt.modeling.kernels.attention import summarize_error
from inkgpt.modeling.kernels.mixed_precision import ParameterSwap
from inkgpt.modeling.kernels.packing import Packing

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
SIZES_PER_DOUBLING = 8  # which pads by about 4%
MIN_SIZE_STEP = 64


class GraphPool:
    """Graphs that share their memory, so replaying one may overwrite the outputs of the others."""

    def __init__(self, device: torch.device) -> None:
        # A stream of its own: destroying a graph frees the cuBLAS workspace of the stream that it was captured on.
        self.device, self.stream = device, torch.cuda.Stream(device)
        self.start_new_pool()

    def start_new_pool(self) -> None:
        """After all graphs of the old one were dropped."""
        self.handle = torch.cuda.graph_pool_handle()

    @contextmanager
    def use_stream(self) -> Iterator[None]:
        current = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(current)
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            current.wait_stream(self.stream)

    def warm_up(self, function: Callable[[], Any]) -> None:
        """Libraries initialize themselves on first use, which a capture forbids. Raises if `function` synchronizes."""
        with self.use_stream(), warnings.catch_warnings(action="ignore"):  # that the debug mode is a prototype
            function()
            previous = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("error")
            try:
                function()
            finally:
                torch.cuda.set_sync_debug_mode(previous)
        torch.cuda.empty_cache()  # nothing else would use the blocks that are cached for this stream

    def capture(self, function: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
        """Returns `replay`, and the outputs that it writes. `torch.cuda.graph` would empty the cache each time."""
        graph, collects_garbage = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # destroying an old graph would invalidate the capture
        try:
            with self.use_stream():
                graph.capture_begin(self.handle, capture_error_mode="thread_local")
                try:
                    outputs = function()
                finally:
                    self.end_capture(graph)
        finally:
            if collects_garbage:
                gc.enable()
        return graph.replay, outputs

    def end_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # torch leaves the allocator and the random generator in capture mode. A capture that succeeds ends it.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self.stream.device_index, self.handle)
            trivial = torch.cuda.CUDAGraph()
            trivial.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device=self.device)
            trivial.capture_end()
            raise


def round_up_size(size: int) -> int:
    step = max(MIN_SIZE_STEP, (1 << (size - 1).bit_length()) // (2 * SIZES_PER_DOUBLING))
    return size + -size % step


@dataclass
class BackboneGraph:
    inputs: Tensor  # [3, tokens]: input_ids, visible_until and positions
    hidden: Tensor
    replay_forward: Callable[[], None]
    replay_backward: Callable[[], None] | None = None
    is_used: tuple[bool, ...] = ()  # whether each parameter gets a gradient


class BackboneGraphs:
    """A backbone's forward and backward pass as graphs, one pair for each rounded number of tokens."""

    def __init__(self, backbone: nn.Module, max_tokens: int) -> None:
        self.backbone, self.max_tokens = backbone, max_tokens
        self.parameters = [parameter for parameter in backbone.parameters() if parameter.requires_grad]
        self.pool = GraphPool(next(backbone.parameters()).device)
        self.graphs: dict[tuple[int, bool], BackboneGraph | None] = {}  # by size and whether there is a backward pass
        self.warm_modes: set[bool] = set()
        self.gradients: list[Tensor] = []  # outside the pool, so that all graphs write to the same ones
        self.grad_hidden = torch.empty(0)
        self.get_pending: Callable[[], Any] = lambda: None  # the autograd node whose activations are in the pool

    def __call__(self, run: Callable[..., Any], input_ids: Tensor, packing: Packing) -> Tensor:
        """`run(packing, input_ids=...)` is the eager forward. Returns the final hidden states."""
        count = input_ids.shape[1]
        size, trains = round_up_size(count), torch.is_grad_enabled() and bool(self.parameters)
        if count > self.max_tokens:
            return run(packing, input_ids=input_ids)[0]

        def forward(inputs: Tensor) -> Tensor:
            return run(Packing(inputs[1], inputs[2]), input_ids=inputs[:1])[0]

        inputs = input_ids.new_zeros(3, size)
        inputs[1] = torch.arange(1, size + 1, device=inputs.device)  # each filler token is a sequence of its own
        inputs[:, :count] = torch.stack((input_ids[0], packing.visible_until, packing.positions))
        # A size that occurs once would not repay its capture. It is padded all the same, to round alike either way.
        is_new, graph = (size, trains) not in self.graphs, self.graphs.setdefault((size, trains))
        if not (graph or is_new or self.get_pending()):
            try:
                graph = self.graphs[size, trains] = self.capture(forward, inputs, trains)
            except RuntimeError as error:
                logger.info("Training goes on without CUDA graphs: %s", summarize_error(error))
                self.disable()
        if graph is None or self.get_pending():
            return forward(inputs)[:, :count]
        graph.inputs.copy_(inputs)
        if trains:
            return ReplayGraph.apply(self, graph, count, *self.parameters)
        graph.replay_forward()
        return graph.hidden[:, :count].clone()

    def disable(self) -> None:
        self.max_tokens, self.graphs, self.gradients = 0, {}, []

    def capture(self, forward: Callable[[Tensor], Tensor], inputs: Tensor, trains: bool) -> BackboneGraph:
        # Autograd ties a leaf to the stream on which it was first used, so the capture gets leaves of its own.
        aliases = {parameter: nn.Parameter(parameter.data) for parameter in self.parameters if trains}

        def backward(hidden: Tensor) -> tuple[bool, ...]:
            grad_hidden = self.grad_hidden[:, : hidden.shape[1]]
            gradients = torch.autograd.grad(hidden, [*aliases.values()], grad_hidden, allow_unused=True)
            pairs = [pair for pair in zip(self.gradients, gradients, strict=True) if pair[1] is not None]
            torch._foreach_copy_([target for target, _ in pairs], [gradient for _, gradient in pairs])
            return tuple(gradient is not None for gradient in gradients)

        def run_both_passes() -> None:
            hidden = forward(inputs)
            if trains and not self.gradients:
                self.gradients = [torch.empty_like(parameter) for parameter in self.parameters]
                self.grad_hidden = hidden.new_zeros(1, round_up_size(self.max_tokens), hidden.shape[-1])
            if trains:
                backward(hidden)

        with ParameterSwap(self.backbone, aliases).apply():
            if trains not in self.warm_modes:
                self.pool.warm_up(run_both_passes)
                self.warm_modes.add(trains)
            torch.clear_autocast_cache()  # a graph must make its own casts
            replay_forward, hidden = self.pool.capture(lambda: forward(inputs))
            graph = BackboneGraph(inputs, hidden.detach(), replay_forward)
            if trains:
                graph.replay_backward, graph.is_used = self.pool.capture(lambda: backward(hidden))
        return graph


class ReplayGraph(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphs: BackboneGraphs, graph: BackboneGraph, count: int, *parameters: Tensor) -> Tensor:
        graph.replay_forward()
        ctx.graphs, ctx.graph, graphs.get_pending = graphs, graph, weakref.ref(ctx)
        return graph.hidden[:, :count].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        graphs, graph = ctx.graphs, ctx.graph
        graphs.grad_hidden[:, : grad.shape[1]] = grad
        graphs.grad_hidden[:, grad.shape[1] : graph.hidden.shape[1]] = 0
        graph.replay_backward()
        graphs.get_pending = lambda: None
        # A 16-bit copy's gradient is consumed at once. A float32 weight keeps its own, to add the next one to.
        gradients = [x.clone() if x.dtype == torch.float32 else x.detach() for x in graphs.gradients]
        return None, None, None, *(x if is_used else None for x, is_used in zip(gradients, graph.is_used, strict=True))
