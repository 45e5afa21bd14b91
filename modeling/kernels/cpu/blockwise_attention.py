"""Attention as plain matmuls, a block of queries at a time, with a hand-written backward pass.

On a CPU in bfloat16 this is about three times as fast as torch's fused attention.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

QUERY_BLOCK = 192
KEY_ALIGNMENT = 32  # keys come in whole vectors, since softmax is slow on a remainder
MAX_SAVED_BYTES = 2048  # for one query; larger probabilities and biases are recomputed, so that memory stays linear


class Block(NamedTuple):
    tokens: slice  # its queries, in the packed row
    key_count: int  # of the prefix and the span, up to the block's last token, aligned
    get_bias: Callable[[], Tensor]  # [tokens * group, the last keys]; the keys before those are all visible


class Span(NamedTuple):
    tokens: slice
    prefix_length: int  # it also attends to this many tokens at the start of the row
    key_count: int  # those and its own
    blocks: list[Block]


def align_key_count(count: float) -> int:
    return math.ceil(count / KEY_ALIGNMENT) * KEY_ALIGNMENT


def split_span(
    span: slice,
    prefix_length: int,
    is_causal: bool,
    build_mask: Callable[[slice, slice], Tensor],
    group_size: int,
    dtype: torch.dtype,
) -> Span:
    def build_bias(queries: slice, padding: int) -> Tensor:
        size = queries.stop - queries.start
        mask = torch.ones(size, size, dtype=torch.bool).tril() if is_causal else build_mask(span, queries)
        visible_to_all = min(int(mask.all(0).cumprod(0).sum()), mask.shape[1] - size)
        mask = F.pad(mask[:, visible_to_all:], (0, padding))
        return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -torch.inf).repeat_interleave(group_size, dim=0)

    length, blocks = span.stop - span.start, []
    step = align_key_count(length / math.ceil(length / QUERY_BLOCK))
    for start in range(span.start, span.stop, step):
        queries = slice(start, min(span.stop, start + step))
        key_count = prefix_length + queries.stop - span.start
        get_bias: Any = functools.partial(build_bias, queries, -key_count % KEY_ALIGNMENT)
        if is_causal or key_count * dtype.itemsize <= 2 * MAX_SAVED_BYTES:
            get_bias = functools.cache(get_bias)
        blocks.append(Block(queries, align_key_count(key_count), get_bias))
    return Span(span, prefix_length, prefix_length + length, blocks)


def group_by_kv_head(states: Tensor, kv_heads: int) -> Tensor:
    """[tokens, heads, head_dim] → [kv_heads, tokens, group * head_dim], as a view where strides allow."""
    return states.reshape(len(states), kv_heads, -1).transpose(0, 1)


def flatten_groups(states: Tensor, head_dim: int) -> Tensor:
    """[kv_heads, tokens, group * head_dim] → [kv_heads, tokens * group, head_dim]. bmm needs dense batches."""
    return states.contiguous().view(states.shape[0], -1, head_dim)


def compute_probs(query: Tensor, key: Tensor, bias: Tensor) -> Tensor:
    scores = torch.bmm(query, key.mT)
    scores[..., -bias.shape[1] :].add_(bias)
    return scores.softmax(-1)


def attend(
    query: Tensor, key: Tensor, value: Tensor, spans: list[Span], scale: float, saved: list[Any] | None
) -> Tensor:
    """[tokens, heads, head_dim] in and out. What `attend_backward` needs is appended to `saved`."""
    _, kv_heads, head_dim = key.shape
    output, zeros = query.new_empty(query.shape), key.new_zeros(kv_heads, KEY_ALIGNMENT, head_dim)
    query, key, value, target = (group_by_kv_head(x, kv_heads) for x in (query, key * scale, value, output))
    for span in spans:
        padding = zeros[:, : span.blocks[-1].key_count - span.key_count]
        keys, values = (torch.cat((x[:, : span.prefix_length], x[:, span.tokens], padding), 1) for x in (key, value))
        for block in span.blocks:
            queries = flatten_groups(query[:, block.tokens], head_dim)
            probs = compute_probs(queries, keys[:, : block.key_count].contiguous(), block.get_bias())
            attended = torch.bmm(probs, values[:, : block.key_count])
            target[:, block.tokens] = attended.view(kv_heads, -1, target.shape[-1])
            if saved is not None:
                saved += queries, probs if block.key_count * probs.itemsize <= MAX_SAVED_BYTES else None
        if saved is not None:
            saved += keys, values
    return output


def attend_backward(grad: Tensor, spans: list[Span], scale: float, saved: list[Any]) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the queries, keys and values. It pops from `saved` what `attend` appended."""
    kv_heads, _, head_dim = saved[-1].shape
    grad_query, (grad_key, grad_value) = grad.new_empty(grad.shape), grad.new_empty(2, len(grad), kv_heads, head_dim)
    grad, query_target, key_target, value_target = (
        group_by_kv_head(x, kv_heads) for x in (grad.contiguous(), grad_query, grad_key, grad_value)
    )
    prefix_key, prefix_value = grad.new_zeros(2, kv_heads, spans[-1].prefix_length, head_dim, dtype=torch.float32)
    for span in reversed(spans):
        all_values, all_keys = saved.pop(), saved.pop()
        for block in reversed(span.blocks):
            probs, queries = saved.pop(), saved.pop()
            keys, values = all_keys[:, : block.key_count].contiguous(), all_values[:, : block.key_count].contiguous()
            probs = compute_probs(queries, keys, block.get_bias()) if probs is None else probs
            grad_output = flatten_groups(grad[:, block.tokens], head_dim)
            grad_probs = torch.bmm(grad_output, values.mT)
            grad_scores = torch.ops.aten._softmax_backward_data.default(grad_probs, probs, -1, probs.dtype)
            query_target[:, block.tokens] = torch.bmm(grad_scores, keys).view(kv_heads, -1, grad.shape[-1])
            # Transposed operands last: by now they are in the cache.
            key_terms, value_terms = torch.bmm(grad_scores.mT, queries), torch.bmm(probs.mT, grad_output)
            if block is span.blocks[-1]:  # it sees every key. Sums over several blocks are made in float32.
                key_sum, value_sum = (x.float() if len(span.blocks) > 1 else x for x in (key_terms, value_terms))
            else:
                key_sum[:, : block.key_count].add_(key_terms)
                value_sum[:, : block.key_count].add_(value_terms)
        if span.prefix_length:
            prefix_key += key_sum[:, : span.prefix_length]
            prefix_value += value_sum[:, : span.prefix_length]
        own = slice(span.prefix_length, span.key_count)
        key_target[:, span.tokens], value_target[:, span.tokens] = key_sum[:, own], value_sum[:, own]
    if prefix_length := spans[-1].prefix_length:
        key_target[:, :prefix_length].add_(prefix_key)
        value_target[:, :prefix_length].add_(prefix_value)
    return grad_query, grad_key.mul_(scale), grad_value


class BlockwiseAttention(torch.autograd.Function):
    """Autograd would make a full-size gradient for every block's slice."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, spans: list[Span], scale: float) -> Tensor:
        saved: list[Any] = []
        output = attend(query, key, value, spans, scale, saved if any(ctx.needs_input_grad) else None)
        ctx.save_for_backward(*saved)
        ctx.spans, ctx.scale = spans, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *attend_backward(grad, ctx.spans, ctx.scale, [*ctx.saved_tensors]), None, None
