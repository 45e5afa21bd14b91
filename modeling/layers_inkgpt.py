"""One decoder block and its parts, under Llama's names. This file is copied into every saved model."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.activations import ACT2FN, NewGELUActivation
from transformers.cache_utils import Cache
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .configuration_inkgpt import InkGPTConfig

Rotation = tuple[Tensor, Tensor]  # cosines and signed sines, [batch, tokens, 1, head_dim]


class InkGPTRMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        # Under autocast, queries and keys have fewer bits than the weight, and CUDA's autocast would return float32.
        with torch.autocast("cuda", enabled=False) if x.is_cuda else nullcontext():
            return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)


def autocast(x: Tensor) -> Tensor:
    """Cast once for several projections, each of which would make and keep a copy of its own."""
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if device != "meta" and torch.is_autocast_enabled(device) else x


def make_norm(config: InkGPTConfig) -> nn.Module:
    return (InkGPTRMSNorm if config.norm_type == "rms" else nn.LayerNorm)(config.hidden_size, eps=config.norm_eps)


def frequencies(width: int, base: float = 10_000.0, device: torch.device | None = None) -> Tensor:
    return 1.0 / base ** (torch.arange(0, width, 2, dtype=torch.float32, device=device) / width)


class InkGPTSinusoidalEmbedding(nn.Module):
    def __init__(self, config: InkGPTConfig) -> None:
        super().__init__()
        self.width = config.hidden_size
        # The paper scales embeddings up to meet the waves; scaling the waves down keeps the two as comparable.
        self.amplitude = config.hidden_size**-0.5

    def forward(self, position_ids: Tensor) -> Tensor:
        angles = position_ids[..., None] * frequencies(self.width, device=position_ids.device)
        return torch.stack((angles.sin(), angles.cos()), dim=-1).flatten(-2) * self.amplitude


class InkGPTRotaryEmbedding(nn.Module):
    def __init__(self, config: InkGPTConfig) -> None:
        super().__init__()
        self.config = config
        inv_freq, self.amplitude = self.compute_frequencies()
        self.inv_freq = nn.Buffer(inv_freq, persistent=False)

    def compute_frequencies(self) -> tuple[Tensor, float]:
        rope = self.config.rope_parameters
        if rope["rope_type"] == "default":
            return frequencies(self.config.head_dim, rope["rope_theta"]), 1.0
        return ROPE_INIT_FUNCTIONS[rope["rope_type"]](self.config)

    def forward(self, position_ids: Tensor) -> Rotation:
        angles = position_ids[..., None, None].float() * self.inv_freq.float()
        cos, sin = angles.cos() * self.amplitude, angles.sin() * self.amplitude
        return torch.cat((cos, cos), dim=-1), torch.cat((-sin, sin), dim=-1)


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """x: [batch, tokens, heads, head_dim]. Channel i turns with channel i + head_dim / 2, as in Llama."""
    cos, sin = rotation
    first, second = x.chunk(2, dim=-1)
    return torch.addcmul(x * cos, torch.cat((second, first), dim=-1), sin)


def eager_attention(
    module: "InkGPTAttention",
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float,
    dropout: float,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    """[batch, heads, tokens, head_dim] → [batch, tokens, heads, head_dim], and the attention weights."""
    key, value = (states.repeat_interleave(module.num_key_value_groups, dim=1) for states in (key, value))
    scores = query @ key.mT * scaling
    if attention_mask is None:
        attention_mask = torch.ones_like(scores[:1, :1], dtype=torch.bool).tril(key.shape[2] - query.shape[2])
    scores = scores.where(attention_mask, -torch.inf) if attention_mask.dtype == torch.bool else scores + attention_mask
    weights = F.dropout(scores.softmax(-1, dtype=torch.float32).to(query.dtype), dropout)
    return (weights @ value).transpose(1, 2), weights


class InkGPTAttention(nn.Module):
    is_causal = True

    def __init__(self, config: InkGPTConfig, layer_idx: int) -> None:
        super().__init__()
        self.config, self.layer_idx, self.head_dim = config, layer_idx, config.head_dim
        self.num_key_value_groups = config.num_attention_heads // config.num_key_value_heads
        self.scaling, self.sliding_window = config.head_dim**-0.5, config.get_sliding_window(layer_idx)
        query_width, key_width = config.num_attention_heads * self.head_dim, config.num_key_value_heads * self.head_dim
        self.q_proj = nn.Linear(config.hidden_size, query_width, bias=config.qkv_bias)
        self.k_proj = nn.Linear(config.hidden_size, key_width, bias=config.qkv_bias)
        self.v_proj = nn.Linear(config.hidden_size, key_width, bias=config.qkv_bias)
        self.o_proj = nn.Linear(query_width, config.hidden_size, bias=config.attention_out_bias)
        self.q_norm = InkGPTRMSNorm(self.head_dim, config.norm_eps) if config.qk_norm else None
        self.k_norm = InkGPTRMSNorm(self.head_dim, config.norm_eps) if config.qk_norm else None
        self.dropout = nn.Dropout(config.attention_dropout)  # a module, so that trainers can find and zero it

    def project(self, hidden: Tensor, rotation: Rotation | None) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each [batch, tokens, heads, head_dim]."""
        hidden = autocast(hidden)
        heads = (*hidden.shape[:-1], -1, self.head_dim)
        query, key, value = (projection(hidden).view(heads) for projection in (self.q_proj, self.k_proj, self.v_proj))
        if self.q_norm is not None and self.k_norm is not None:
            query, key = self.q_norm(query), self.k_norm(key)
        if rotation is not None:
            query, key = rotate(query, rotation), rotate(key, rotation)
        return query, key, value

    def forward(
        self,
        hidden: Tensor,
        rotation: Rotation | None,
        attention_mask: Tensor | None,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        query, key, value = self.project(hidden, rotation)
        interface = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention)
        dropout = self.dropout.p if self.training else 0.0
        query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        if cache is not None:
            key, value = cache.update(key, value, self.layer_idx, kwargs=kwargs)
        if self.config._attn_implementation == "sdpa" and hidden.shape[1] == 1 and hidden.is_cpu:
            # One new token: queries that share a key head become rows of one query, and the keys are read once.
            query = query.reshape(*key.shape[:2], -1, self.head_dim)
            attended, weights = F.scaled_dot_product_attention(query, key, value, attention_mask, dropout), None
        else:
            options = {"scaling": self.scaling, "dropout": dropout, "sliding_window": self.sliding_window}
            attended, weights = interface(self, query, key, value, attention_mask, **options, **kwargs)
        return self.o_proj(attended.reshape(*hidden.shape[:-1], -1)), weights


class InkGPTTanhGELU(NewGELUActivation):
    """GPT-2 magnifies rounding, so float32 inference keeps its eight operations. Elsewhere they are one."""

    def forward(self, x: Tensor) -> Tensor:
        exact = x.dtype == torch.float32 and not self.training
        return super().forward(x) if exact else F.gelu(x, approximate="tanh")


class InkGPTMLP(nn.Module):
    def __init__(self, config: InkGPTConfig) -> None:
        super().__init__()
        widen = partial(nn.Linear, config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
        self.gate_proj = widen() if config.gated_mlp else None
        self.up_proj = widen()
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=config.mlp_bias)
        self.act_fn = InkGPTTanhGELU() if config.hidden_act == "gelu_new" else ACT2FN[config.hidden_act]

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = autocast(hidden)
        if self.gate_proj is None:
            return self.down_proj(self.act_fn(self.up_proj(hidden)))
        return self.down_proj(self.act_fn(self.gate_proj(hidden)) * self.up_proj(hidden))


class InkGPTDecoderLayer(GradientCheckpointingLayer):
    def __init__(self, config: InkGPTConfig, layer_idx: int) -> None:
        super().__init__()
        self.norm_first = config.norm_position == "pre"
        self.input_layernorm = make_norm(config)  # belongs to attention, whether it runs before or after it
        self.self_attn = InkGPTAttention(config, layer_idx)
        self.post_attention_layernorm = make_norm(config)  # belongs to the MLP, likewise
        self.mlp = InkGPTMLP(config)
        self.dropout = nn.Dropout(config.residual_dropout)

    def forward(self, hidden: Tensor, **attention_inputs: Any) -> Tensor:
        if self.norm_first:
            hidden = hidden + self.dropout(self.self_attn(self.input_layernorm(hidden), **attention_inputs)[0])
            return hidden + self.dropout(self.mlp(self.post_attention_layernorm(hidden)))
        hidden = self.input_layernorm(hidden + self.dropout(self.self_attn(hidden, **attention_inputs)[0]))
        return self.post_attention_layernorm(hidden + self.dropout(self.mlp(hidden)))
