"""The model's decoder block with fused, frozen projections. Its residual stream stays in float32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from inkgpt.modeling.inference.projection import Precision, Projection
from inkgpt.modeling.inference.weights import fill
from inkgpt.modeling.layers_inkgpt import InkGPTAttention, InkGPTDecoderLayer, InkGPTMLP, Rotation, rotate

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # queries, keys and values, each [tokens, heads, head_dim]


class FusedAttention(nn.Module):
    def __init__(self, blank: InkGPTAttention, source: InkGPTAttention, precision: Precision) -> None:
        super().__init__()
        config = blank.config
        self.head_dim = config.head_dim
        self.heads = (config.num_attention_heads, config.num_key_value_heads)
        self.qkv_proj = Projection.of(source.q_proj, source.k_proj, source.v_proj, precision=precision)
        self.o_proj = Projection.of(source.o_proj, precision=precision)
        self.q_norm = blank.q_norm and source.q_norm and fill(blank.q_norm, source.q_norm, precision.device)
        self.k_norm = blank.k_norm and source.k_norm and fill(blank.k_norm, source.k_norm, precision.device)

    def forward(self, hidden: Tensor, rotation: Rotation | None, attend: Attend) -> tuple[Tensor, None]:
        heads = self.qkv_proj(hidden).view(hidden.shape[0], -1, self.head_dim)
        query_key, value = heads.split_with_sizes((sum(self.heads), self.heads[1]), dim=1)
        if self.q_norm is not None and self.k_norm is not None:
            query, key = query_key.float().split_with_sizes(self.heads, dim=1)
            query_key = torch.cat((self.q_norm(query), self.k_norm(key)), dim=1)
        if rotation is not None:
            query_key = rotate(query_key.float(), rotation)
        query, key = query_key.split_with_sizes(self.heads, dim=1)
        return self.o_proj(attend(query, key, value).flatten(1)), None


class FusedMLP(nn.Module):
    def __init__(self, blank: InkGPTMLP, source: InkGPTMLP, precision: Precision) -> None:
        super().__init__()
        self.gated, self.act_fn = source.gate_proj is not None, blank.act_fn
        self.up_proj = Projection.of(*filter(None, (source.gate_proj, source.up_proj)), precision=precision)
        self.down_proj = Projection.of(source.down_proj, precision=precision)

    def forward(self, hidden: Tensor) -> Tensor:
        wide = self.up_proj(hidden)
        if not self.gated:
            return self.down_proj(self.act_fn(wide))
        gate, up = wide.chunk(2, dim=-1)
        return self.down_proj(self.act_fn(gate) * up)


def freeze_block(source: Any, precision: Precision) -> nn.Module:
    """Called as `block(hidden, rotation=..., attend=...)` with hidden [tokens, width]."""
    with torch.device("meta"):
        block = InkGPTDecoderLayer(source.self_attn.config, source.self_attn.layer_idx)
    fill(block.input_layernorm, source.input_layernorm, precision.device)
    fill(block.post_attention_layernorm, source.post_attention_layernorm, precision.device)
    block.add_module("self_attn", FusedAttention(block.self_attn, source.self_attn, precision))
    block.add_module("mlp", FusedMLP(block.mlp, source.mlp, precision))
    block.add_module("dropout", nn.Identity())
    return block.eval()
