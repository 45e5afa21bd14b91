"""Attention over a packed row without Triton: the row is cut into spans that do not attend to each other."""

import functools
import math
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from inkgpt.modeling.kernels.cpu import blockwise_attention
from inkgpt.modeling.kernels.packing import Packing

# Adjacent sequences share one masked call up to this many tokens: below it, a call costs more than its arithmetic.
MERGED_SPAN_TOKENS = {"cpu": 160}
MERGED_SPAN_TOKENS_ON_ACCELERATORS = 1024
# A longer span that needs a dense mask or dense scores is cut into chunks of this many queries, and both are
# recomputed in the backward pass, so that memory stays linear in the length.
CHUNK_TOKENS = 1024


def get_merged_span_tokens(device: torch.device) -> int:
    return MERGED_SPAN_TOKENS.get(device.type, MERGED_SPAN_TOKENS_ON_ACCELERATORS)


class SpanMask:
    """The first span is a prefix that all the others attend to. It may be empty."""

    def __init__(self, packing: Packing, window: int | None) -> None:
        self.packing, self.visible_until = packing, packing.visible_until.cpu()
        self.window = window if window is not None and packing.positions.max() >= window else None
        token_count, device = len(self.visible_until), packing.positions.device
        self.prefix_length = prefix = int((self.visible_until == token_count).cumprod(0).sum())
        next_indices = torch.arange(prefix + 1, token_count + 1)
        ends = next_indices[self.visible_until[prefix:].cummax(0).values == next_indices].tolist()
        limit, cuts = get_merged_span_tokens(device), [0, prefix]
        for end, next_end in pairwise(ends):
            if next_end - cuts[-1] > limit:
                cuts.append(end)
        self.spans = [slice(start, end) for start, end in pairwise([*cuts, token_count]) if end > start]
        self.masks: dict[int, Tensor] = {}  # by a span's start; all layers share them
        self.block_layouts: dict[tuple[int, torch.dtype], list[blockwise_attention.Span]] = {}

    def get_prefix_length(self, span: slice) -> int:
        return min(self.prefix_length, span.start)

    def is_causal(self, span: slice) -> bool:
        """Whether each query sees the whole prefix and all earlier tokens of `span`."""
        return self.window is None and bool((self.visible_until[span] >= span.stop).all())

    def build_mask(self, span: slice, queries: slice) -> Tensor:
        """[queries, keys], where the keys are the prefix and then `span` up to the last query."""
        arange = functools.partial(torch.arange, device=self.packing.positions.device)
        rows = arange(queries.start, queries.stop)[:, None]
        keys = torch.cat((arange(self.get_prefix_length(span)), arange(span.start, queries.stop)))
        mask = (keys <= rows) & (rows < self.packing.visible_until[keys])
        if self.window is not None:
            mask &= self.packing.positions[rows] - self.window < self.packing.positions[keys]
        return mask

    def get_block_layout(self, group_size: int, dtype: torch.dtype) -> list[blockwise_attention.Span]:
        if (group_size, dtype) not in self.block_layouts:
            self.block_layouts[group_size, dtype] = [
                blockwise_attention.split_span(
                    span, self.get_prefix_length(span), self.is_causal(span), self.build_mask, group_size, dtype
                )
                for span in self.spans
            ]
        return self.block_layouts[group_size, dtype]

    @torch.compiler.disable  # the spans differ in every batch, and tracing them would recompile each time
    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        dropout: float = 0.0,
    ) -> Tensor:
        """[tokens, heads, head_dim] in and out."""
        needs_scores = bool(softcap) or sinks is not None
        is_plain = not (needs_scores or dropout) and value.shape == key.shape
        if is_plain and query.is_cpu and query.dtype == torch.bfloat16:
            layout = self.get_block_layout(query.shape[1] // key.shape[1], query.dtype)
            return blockwise_attention.BlockwiseAttention.apply(query, key, value, layout, scale)

        function: Callable[..., Tensor] = functools.partial(compute_sdpa, scale=scale, dropout=dropout)
        if needs_scores:
            function = functools.partial(compute_eager, scale=scale, dropout=dropout, softcap=softcap, sinks=sinks)
        # Elsewhere, SDPA falls back to a kernel that keeps all scores.
        is_fused = not needs_scores and (query.is_cuda or (query.is_cpu and is_plain))

        def attend_chunk(span: slice, queries: slice, *states: Tensor) -> Tensor:
            return function(*states, self.build_mask(span, queries))

        sizes, outputs = [span.stop - span.start for span in self.spans], []
        queries, keys, values = (states.split(sizes) for states in (query, key, value))
        for span, query, key, value in zip(self.spans, queries, keys, values, strict=True):
            if prefix_length := self.get_prefix_length(span):
                key, value = torch.cat((keys[0], key)), torch.cat((values[0], value))
            if is_fused and not prefix_length and self.is_causal(span):
                outputs.append(function(query, key, value, None))
            elif len(key) <= CHUNK_TOKENS:
                if span.start not in self.masks:
                    self.masks[span.start] = self.build_mask(span, span)
                outputs.append(function(query, key, value, self.masks[span.start]))
            else:
                for index, chunk in enumerate(query.split(CHUNK_TOKENS)):
                    start = span.start + index * CHUNK_TOKENS
                    rows = slice(start, start + len(chunk))
                    key_count = prefix_length + rows.stop - span.start
                    states = (chunk, key[:key_count], value[:key_count])
                    outputs.append(checkpoint(attend_chunk, span, rows, *states, use_reentrant=False))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def compute_sdpa(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None = None, dropout: float = 0.0
) -> Tensor:
    """[tokens, heads, head_dim] in and out; causal if `mask` is None."""
    if not query.is_cpu:  # with `enable_gqa`, float32 or a mask selects the math kernel, whose memory is quadratic
        key, value = (repeat_heads(states, query.shape[1]) for states in (key, value))
    query, key, value = (states.transpose(0, 1)[None] for states in (query, key, value))
    output = F.scaled_dot_product_attention(
        query, key, value, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=query.is_cpu
    )
    return output[0].transpose(0, 1)


def compute_eager(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scale: float,
    dropout: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    key, value = (repeat_heads(states, query.shape[1]).transpose(0, 1) for states in (key, value))
    scores = (query.transpose(0, 1) @ key.mT).float() * scale  # [heads, queries, keys]
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    scores = scores.masked_fill(~mask, -math.inf)
    if sinks is not None:
        scores = torch.cat((scores, sinks.float()[:, None, None].expand(-1, len(query), 1)), dim=-1)
    probs = F.dropout(scores.softmax(-1)[..., : key.shape[1]].to(value.dtype), dropout)
    return (probs @ value).transpose(0, 1)


def repeat_heads(states: Tensor, head_count: int) -> Tensor:
    """[tokens, kv_heads, head_dim] → [tokens, head_count, head_dim]"""
    return states[:, :, None].expand(-1, -1, head_count // states.shape[1], -1).flatten(1, 2)
