"""Replay decode steps as CUDA graphs: a small model's step is otherwise mostly the launching of its kernels."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from inkgpt.modeling.inference.cache import KVCache
from inkgpt.modeling.inference.decoder import Decoder
from inkgpt.modeling.kernels.attention import summarize_error
from inkgpt.modeling.kernels.cuda import graphs as cuda_graphs

logger = logging.getLogger(__name__)

GRAPHED_DEVICES = ("cuda",)
SPAN_STEP = 256


class GraphedSteps:
    """The graphs of one decoder and KV cache. Shapes are fixed, so rows and spans are rounded up to a few sizes."""

    def __init__(self, decoder: Decoder, cache: KVCache) -> None:
        self.decoder, self.cache, self.has_failed = decoder, cache, False
        self.pool = cuda_graphs.GraphPool(decoder.precision.device)
        self.clear_graphs()

    def clear_graphs(self) -> None:
        device, self.cache_version = self.decoder.precision.device, self.cache.version
        self.inputs = torch.zeros(2, self.cache.slots, dtype=torch.long, device=device)
        self.logits = torch.empty(self.cache.slots, self.decoder.config.vocab_size, device=device)
        self.pool.start_new_pool()
        self.graphs: dict[tuple[int, int], Callable[[], None]] = {}

    def __call__(self, tokens: Tensor, positions: Tensor, span: int) -> Tensor:
        if self.has_failed:
            return self.decoder.step(tokens, positions, span, self.cache)
        if self.cache_version != self.cache.version:  # the cache has moved, and the graphs hold its old address
            self.clear_graphs()
        rows = min(1 << (len(tokens) - 1).bit_length(), self.cache.slots)
        span = min(span + -span % SPAN_STEP, self.cache.capacity)
        self.inputs.zero_()  # the spare rows write to the first position of slots that are free
        self.inputs[:, : len(tokens)] = torch.stack((tokens, positions))
        if (rows, span) not in self.graphs:

            def run_step() -> None:  # running it twice writes the same keys to the same positions
                self.logits[:rows] = self.decoder.step(self.inputs[0, :rows], self.inputs[1, :rows], span, self.cache)

            try:
                if not self.graphs:
                    self.pool.warm_up(run_step)
                self.graphs[rows, span], _ = self.pool.capture(run_step)
            except RuntimeError as error:
                logger.info("Decoding goes on without CUDA graphs: %s", summarize_error(error))
                self.has_failed, self.graphs = True, {}
                return self(tokens, positions, span)
        self.graphs[rows, span]()
        return self.logits[: len(tokens)]
