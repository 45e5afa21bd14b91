"""Many sequences through the engine's fused blocks as one flat row, with a shared beginning computed once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from inkgpt.modeling.inference.decoder import Decoder
from inkgpt.modeling.kernels.attention import get_mask_factory
from inkgpt.modeling.kernels.cpu import onednn
from inkgpt.modeling.layers_inkgpt import InkGPTTanhGELU
from inkgpt.modeling.scoring import Batch, get_common_prefix_length


@dataclass
class Row:
    """The inputs of one batch, as a prefix tree laid out depth first. They must be added in sorted order."""

    sequences: list[Sequence[int]] = field(default_factory=list)
    prefix_lengths: list[int] = field(default_factory=list)  # shared with the sequence before
    token_count: int = 0

    def get_prefix_length(self, ids: Sequence[int]) -> int:
        count = get_common_prefix_length([self.sequences[-1], ids]) if self.sequences else 0
        return count if 4 * count >= len(ids) else 0  # sharing less saves less than its attention mask costs

    def add(self, ids: Sequence[int], prefix_length: int) -> None:
        self.sequences.append(ids)
        self.prefix_lengths.append(prefix_length)
        self.token_count += len(ids) - prefix_length


def compute_hidden_states(decoder: Decoder, batch: Batch, indices: Tensor) -> Tensor:
    """The final states at `indices`, [indices, width]. The last block computes no others, since nothing reads them."""
    decoder.pack(True)  # generation may have left the weights in its own layout
    packing, config = batch.inputs["packing"], decoder.config
    get_mask = cache(get_mask_factory(config, packing, decoder.precision.dtype))
    hidden, rotation = decoder.embed(batch.inputs["input_ids"][0], packing.positions)
    block: Any
    for index, block in enumerate(decoder.blocks):
        kept = indices if block is decoder.blocks[-1] else slice(None)
        attend_at = partial(attend, get_mask(config.get_sliding_window(index)))
        if not block.norm_first:
            hidden = block(hidden, rotation=rotation, attend=partial(attend_at, slice(None)))[kept]
            continue
        hidden = hidden[kept] + block.self_attn(block.input_layernorm(hidden), rotation, partial(attend_at, kept))[0]
        hidden += feed_forward(block.mlp, block.post_attention_layernorm(hidden))
    return hidden if decoder.norm is None else decoder.norm(hidden)


def feed_forward(mlp: Any, hidden: Tensor) -> Tensor:
    up = mlp.up_proj
    if isinstance(mlp.act_fn, InkGPTTanhGELU) and not mlp.gated and up.can_pack and up.dtype == torch.bfloat16:
        return mlp.down_proj(onednn.linear_gelu(hidden.to(up.dtype), up.weight, up.bias))
    return mlp(hidden)


def attend(mask: Any, kept: Tensor | slice, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """[tokens, heads, head_dim] in and out."""
    return mask.attend(query.to(value.dtype), key.to(value.dtype), value, query.shape[-1] ** -0.5)[kept]
