"""Variable-length FlashAttention (Dao, 2023, arXiv:2307.08691) over a packed row, in Triton.

torch's `varlen_attn` has no shared prefixes, soft cap, attention sinks or dropout, its backward pass is not
deterministic, and its launch depends on the number and lengths of the sequences, which a CUDA graph cannot follow.
Here all shapes depend on the number of tokens alone.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from inkgpt.modeling.kernels.packing import Packing

BLOCK_SIZE = 64  # tokens on each side of a block of the attention matrix, which is computed or skipped as a whole
NO_WINDOW = 2**30
LOG2_E = tl.constexpr(math.log2(math.e))  # scores are kept in base 2, since exp2 is one instruction


class BlockSparseMask(NamedTuple):
    visible_until: Tensor  # [tokens], int32
    positions: Tensor  # [tokens], int32
    # [2, blocks, 1 + blocks], flattened. Each row is a count and then that many block indices: first the key blocks
    # of each query block, then the query blocks of each key block.
    block_table: Tensor
    window: int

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
        value_dim = value.shape[-1]
        if value_dim < key.shape[-1]:  # multi-head latent attention
            value = F.pad(value, (0, key.shape[-1] - value_dim))
        seed = torch.randint(2**30, (1,), dtype=torch.int32, device=query.device) if dropout else None
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        output, _ = compute_attention(query, key, value, sinks, seed, *self, scale, softcap or 0.0, dropout)
        return output[..., :value_dim]


def create_block_sparse_mask(packing: Packing, window: int | None) -> BlockSparseMask:
    visible_until, positions = packing.visible_until.int(), packing.positions.int()

    def split_blocks(values: Tensor, fill_value: int) -> Tensor:
        return F.pad(values, (0, -len(values) % BLOCK_SIZE), value=fill_value).view(-1, BLOCK_SIZE)

    starts = torch.arange(0, len(positions), BLOCK_SIZE, device=positions.device)
    is_needed = (starts[:, None] < split_blocks(visible_until, 0).amax(1)).tril()  # [query blocks, key blocks]
    if window is not None:
        is_needed &= split_blocks(positions, NO_WINDOW).amin(1)[:, None] - split_blocks(positions, 0).amax(1) < window
    both = torch.stack((is_needed, is_needed.T)).int()
    table = torch.cat((both.sum(-1, keepdim=True), both.argsort(dim=-1, descending=True, stable=True)), dim=-1)
    return BlockSparseMask(visible_until, positions, table.int().flatten(), window or NO_WINDOW)


@triton.jit
def get_offsets(tokens, head, token_count, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr):
    """Element offsets of a tile [tokens, PADDED_DIM] in a tensor [token_count, HEADS, HEAD_DIM], and their validity."""
    channels = tl.arange(0, PADDED_DIM)
    offsets = (tokens[:, None] * HEADS + head) * HEAD_DIM + channels[None, :]
    return offsets, (tokens[:, None] < token_count) & (channels[None, :] < HEAD_DIM)


@triton.jit
def compute_scores(
    products, queries, keys, visible_until, positions, token_count, window, scale, softcap, FLAGS: tl.constexpr
):
    """Masked base-2 scores, and the derivative of the soft cap. `queries` and `keys` are indices that broadcast."""
    is_visible = (keys <= queries) & (queries < tl.load(visible_until + keys, keys < token_count, 0))
    if HAS_WINDOW & FLAGS:
        query_positions = tl.load(positions + queries, queries < token_count, 0)
        is_visible &= query_positions - tl.load(positions + keys, keys < token_count, 0) < window
    if HAS_SOFTCAP & FLAGS:
        tanh = 2 * tl.sigmoid(products * (2 * scale / softcap)) - 1
        scores, derivative = tanh * (softcap * LOG2_E), 1 - tanh * tanh
    else:
        scores, derivative = products * (scale * LOG2_E), 1.0
    return tl.where(is_visible, scores, -float("inf")), derivative


@triton.jit
def apply_dropout(values, queries, keys, head, seed, token_count, dropout, FLAGS: tl.constexpr):
    if HAS_DROPOUT & FLAGS:
        is_kept = tl.rand(tl.load(seed) + head, queries * token_count + keys) >= dropout
        values = tl.where(is_kept, values / (1 - dropout), 0.0)
    return values


HAS_WINDOW, HAS_SOFTCAP, HAS_DROPOUT, HAS_SINKS = (tl.constexpr(1 << bit) for bit in range(4))


@triton.jit(do_not_specialize=["token_count"])
def forward_kernel(
    query, key, value, output, logsumexp, sinks,
    seed, visible_until, positions, block_table, token_count, window, scale, softcap, dropout,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
    FLAGS: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """One program for each query block and head, with an online softmax over its key blocks."""
    block, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    queries = block * BLOCK + tl.arange(0, BLOCK)
    offsets, is_valid = get_offsets(queries, head, token_count, HEADS, HEAD_DIM, PADDED_DIM)
    q = tl.load(query + offsets, is_valid, 0.0)
    maximum, total = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
    if HAS_SINKS & FLAGS:  # one more score in each row, whose value vector is 0
        maximum, total = total + tl.load(sinks + head).to(tl.float32) * LOG2_E, total + 1
    accumulator = tl.zeros([BLOCK, PADDED_DIM], tl.float32)
    row = block_table + block * (tl.cdiv(token_count, BLOCK) + 1)
    for step in range(0, tl.load(row) * BLOCK, STEP):
        keys = tl.load(row + 1 + step // BLOCK) * BLOCK + step % BLOCK + tl.arange(0, STEP)
        kv_offsets, is_key = get_offsets(keys, head // (HEADS // KV_HEADS), token_count, KV_HEADS, HEAD_DIM, PADDED_DIM)
        k, v = tl.load(key + kv_offsets, is_key, 0.0), tl.load(value + kv_offsets, is_key, 0.0)
        scores, _ = compute_scores(
            tl.dot(q, tl.trans(k)), queries[:, None], keys[None, :],
            visible_until, positions, token_count, window, scale, softcap, FLAGS,
        )  # fmt: skip
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        rescale, probs = tl.exp2(maximum - new_maximum), tl.exp2(scores - new_maximum[:, None])
        maximum, total = new_maximum, total * rescale + tl.sum(probs, 1)
        probs = apply_dropout(probs, queries[:, None], keys[None, :], head, seed, token_count, dropout, FLAGS)
        accumulator = tl.dot(probs.to(v.dtype), v, accumulator * rescale[:, None])
    total = tl.maximum(total, 1e-30)  # rows past token_count see no key
    tl.store(output + offsets, (accumulator * (1 / total)[:, None]).to(q.dtype), is_valid)
    tl.store(logsumexp + head * token_count + queries, maximum + tl.log2(total), queries < token_count)


@triton.jit(do_not_specialize=["token_count"])
def grad_query_kernel(
    query, key, value, output, logsumexp, grad_output, delta, grad_query,
    seed, visible_until, positions, block_table, token_count, window, scale, softcap, dropout,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
    FLAGS: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """One program for each query block and head. It also writes delta = sum(output * grad_output)."""
    block, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    queries = block * BLOCK + tl.arange(0, BLOCK)
    offsets, is_valid = get_offsets(queries, head, token_count, HEADS, HEAD_DIM, PADDED_DIM)
    q, do = tl.load(query + offsets, is_valid, 0.0), tl.load(grad_output + offsets, is_valid, 0.0)
    row_delta = tl.sum(tl.load(output + offsets, is_valid, 0.0).to(tl.float32) * do.to(tl.float32), 1)
    tl.store(delta + head * token_count + queries, row_delta, queries < token_count)
    row_logsumexp = tl.load(logsumexp + head * token_count + queries, queries < token_count, 0.0)
    dq = tl.zeros([BLOCK, PADDED_DIM], tl.float32)
    row = block_table + block * (tl.cdiv(token_count, BLOCK) + 1)
    for step in range(0, tl.load(row) * BLOCK, STEP):
        keys = tl.load(row + 1 + step // BLOCK) * BLOCK + step % BLOCK + tl.arange(0, STEP)
        kv_offsets, is_key = get_offsets(keys, head // (HEADS // KV_HEADS), token_count, KV_HEADS, HEAD_DIM, PADDED_DIM)
        k, v = tl.load(key + kv_offsets, is_key, 0.0), tl.load(value + kv_offsets, is_key, 0.0)
        scores, derivative = compute_scores(
            tl.dot(q, tl.trans(k)), queries[:, None], keys[None, :],
            visible_until, positions, token_count, window, scale, softcap, FLAGS,
        )  # fmt: skip
        dp = tl.dot(do, tl.trans(v))
        dp = apply_dropout(dp, queries[:, None], keys[None, :], head, seed, token_count, dropout, FLAGS)
        ds = tl.exp2(scores - row_logsumexp[:, None]) * (dp - row_delta[:, None]) * derivative
        dq = tl.dot(ds.to(k.dtype), k, dq)
    tl.store(grad_query + offsets, (dq * scale).to(q.dtype), is_valid)


@triton.jit(do_not_specialize=["token_count"])
def grad_key_value_kernel(
    query, key, value, logsumexp, grad_output, delta, grad_key, grad_value,
    seed, visible_until, positions, block_table, token_count, window, scale, softcap, dropout,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
    FLAGS: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """One program for each key block and key head. Its tiles are transposed: [keys, queries]."""
    block, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    GROUP: tl.constexpr = HEADS // KV_HEADS
    keys = block * BLOCK + tl.arange(0, BLOCK)
    kv_offsets, is_key = get_offsets(keys, kv_head, token_count, KV_HEADS, HEAD_DIM, PADDED_DIM)
    k, v = tl.load(key + kv_offsets, is_key, 0.0), tl.load(value + kv_offsets, is_key, 0.0)
    dk, dv = tl.zeros([BLOCK, PADDED_DIM], tl.float32), tl.zeros([BLOCK, PADDED_DIM], tl.float32)
    block_count = tl.cdiv(token_count, BLOCK)
    row = block_table + (block_count + block) * (block_count + 1)
    for iteration in range(tl.load(row) * (BLOCK // STEP) * GROUP):
        step, head = iteration // GROUP * STEP, kv_head * GROUP + iteration % GROUP
        queries = tl.load(row + 1 + step // BLOCK) * BLOCK + step % BLOCK + tl.arange(0, STEP)
        offsets, is_valid = get_offsets(queries, head, token_count, HEADS, HEAD_DIM, PADDED_DIM)
        q, do = tl.load(query + offsets, is_valid, 0.0), tl.load(grad_output + offsets, is_valid, 0.0)
        row_logsumexp = tl.load(logsumexp + head * token_count + queries, queries < token_count, 0.0)
        row_delta = tl.load(delta + head * token_count + queries, queries < token_count, 0.0)
        scores, derivative = compute_scores(
            tl.dot(k, tl.trans(q)), queries[None, :], keys[:, None],
            visible_until, positions, token_count, window, scale, softcap, FLAGS,
        )  # fmt: skip
        probs = tl.exp2(scores - row_logsumexp[None, :])
        kept_probs = apply_dropout(probs, queries[None, :], keys[:, None], head, seed, token_count, dropout, FLAGS)
        dv = tl.dot(kept_probs.to(q.dtype), do, dv)
        ds = (kept_probs * tl.dot(v, tl.trans(do)) - probs * row_delta[None, :]) * derivative
        dk = tl.dot(ds.to(q.dtype), q, dk)
    tl.store(grad_key + kv_offsets, (dk * scale).to(k.dtype), is_key)
    tl.store(grad_value + kv_offsets, dv.to(k.dtype), is_key)


def get_launch_options(kernel: Any, padded_dim: int) -> dict[str, int]:
    """At most 99 KB of shared memory, which every GPU since Ampere has, and few or no spilled registers."""
    if padded_dim > 128:
        return {"STEP": 16, "num_warps": 8, "num_stages": 1}
    if padded_dim == 128 and kernel is not forward_kernel:
        return {"STEP": 32, "num_warps": 4, "num_stages": 2}
    return {"STEP": 64, "num_warps": 4, "num_stages": 2}


def launch_kernel(kernel: Any, tensors: list[Any], settings: list[Any], has_sinks: bool = False) -> None:
    """`tensors` begin with the query and the key. `settings` are `compute_attention`'s arguments from `seed` on."""
    (token_count, heads, head_dim), kv_heads = tensors[0].shape, tensors[1].shape[1]
    if tensors[0].numel() >= 2**31:
        raise torch.OutOfMemoryError(f"out of memory: {token_count} packed tokens overflow attention's int32 offsets")
    *mask_tensors, window, scale, softcap, dropout = settings
    flags = sum(bool(is_on) << bit for bit, is_on in enumerate((window != NO_WINDOW, softcap, dropout, has_sinks)))
    padded_dim = max(16, triton.next_power_of_2(head_dim))
    grid = (triton.cdiv(token_count, BLOCK_SIZE) * (kv_heads if kernel is grad_key_value_kernel else heads),)
    with torch.cuda.device_of(tensors[0]):
        kernel[grid](
            *(*tensors, *mask_tensors, token_count, window, scale, softcap, dropout),
            *(heads, kv_heads, head_dim, padded_dim, flags, BLOCK_SIZE),
            **get_launch_options(kernel, padded_dim),
        )


@torch.library.custom_op("inkgpt::attention", mutates_args=())
def compute_attention(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None,
    seed: Tensor | None, visible_until: Tensor, positions: Tensor, block_table: Tensor,
    window: int, scale: float, softcap: float, dropout: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output, and the base-2 logsumexp of the scores [heads, tokens]."""
    output, logsumexp = allocate_outputs(query)
    settings = [seed, visible_until, positions, block_table, window, scale, softcap, dropout]
    launch_kernel(forward_kernel, [query, key, value, output, logsumexp, sinks], settings, sinks is not None)
    return output, logsumexp


@torch.library.custom_op("inkgpt::attention_backward", mutates_args=())
def compute_attention_gradients(
    query: Tensor, key: Tensor, value: Tensor, output: Tensor, logsumexp: Tensor, grad_output: Tensor,
    seed: Tensor | None, visible_until: Tensor, positions: Tensor, block_table: Tensor,
    window: int, scale: float, softcap: float, dropout: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    grad_query, grad_key, grad_value, delta = allocate_gradients(query, key, value, output, logsumexp)
    settings = [seed, visible_until, positions, block_table, window, scale, softcap, dropout]
    launch_kernel(grad_query_kernel, [query, key, value, output, logsumexp, grad_output, delta, grad_query], settings)
    tensors = [query, key, value, logsumexp, grad_output, delta, grad_key, grad_value]
    launch_kernel(grad_key_value_kernel, tensors, settings)
    return grad_query, grad_key, grad_value, delta


def allocate_outputs(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)


def allocate_gradients(
    query: Tensor, key: Tensor, value: Tensor, output: Tensor, logsumexp: Tensor, *_: Any
) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in (query, key, value, logsumexp))


def save_inputs(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:8])
    ctx.scalars = inputs[8:]
    ctx.set_materialize_grads(False)


def run_backward(ctx: Any, grad_output: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    output, logsumexp, query, key, value, sinks, *mask_tensors = ctx.saved_tensors
    *gradients, delta = compute_attention_gradients(
        query, key, value, output, logsumexp, grad_output.contiguous(), *mask_tensors, *ctx.scalars
    )
    grad_sinks = None
    if sinks is not None:
        grad_sinks = -((sinks.float()[:, None] - logsumexp * math.log(2)).exp() * delta).sum(1).to(sinks.dtype)
    return *gradients, grad_sinks, *[None] * 8


compute_attention.register_fake(allocate_outputs)
compute_attention.register_autograd(run_backward, setup_context=save_inputs)
compute_attention_gradients.register_fake(allocate_gradients)
