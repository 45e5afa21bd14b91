"""A decoder block as two steps of autograd, in place of dozens.

On a CPU every operation is a pass over memory, and between operations all cores but one stand idle.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from inkgpt.modeling.configuration_inkgpt import InkGPTConfig
from inkgpt.modeling.kernels.cpu import onednn
from inkgpt.modeling.kernels.cpu.elementwise_fusion import Compiler, compiled_by
from inkgpt.modeling.kernels.fast_path import get_decoder_layers
from inkgpt.modeling.kernels.fused.activation import FUNCTIONS, Activation
from inkgpt.modeling.kernels.fused.attention import Attention
from inkgpt.modeling.kernels.fused.norm import Norm
from inkgpt.modeling.kernels.fused.projection import Projection
from inkgpt.modeling.kernels.fused.saved_tensors import Tape
from inkgpt.modeling.kernels.peft_forward import is_plain_lora
from inkgpt.modeling.kernels.quantization import Int8Linear
from inkgpt.modeling.kernels.span_attention import SpanMask
from inkgpt.modeling.layers_inkgpt import InkGPTDecoderLayer, Rotation

PACKED_BYTES = 2**28


@dataclass
class Branch:
    """hidden + narrow(middle(widen(norm(hidden)))), which attention and the feed-forward network both are."""

    norm: Norm
    widen: Projection
    narrow: Projection
    trained: list[nn.Parameter]

    @classmethod
    def of(cls, norm: nn.Module, body: Any, widen: list[Any], narrow: nn.Module, dtype: torch.dtype) -> "Branch":
        trained = [weight for weight in (*norm.parameters(), *body.parameters()) if weight.requires_grad]
        return cls(Norm(norm, dtype), Projection([*filter(None, widen)], dtype), Projection([narrow], dtype), trained)

    def __call__(self, hidden: Tensor, middle: Attention | Activation) -> Tensor:
        return BranchPasses.apply(hidden, self, middle, Tape(goes_back=torch.is_grad_enabled()), *self.trained)


class BranchPasses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, branch: Branch, middle: Any, tape: Tape, *trained: Tensor) -> Tensor:
        wide = branch.widen.forward(branch.norm.forward(hidden, tape), tape)
        change = branch.narrow.forward(middle.forward(wide, tape), tape)
        ctx.save_for_backward(*tape.kept)
        ctx.branch, ctx.middle = branch, middle
        return hidden + change

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        branch, tape = ctx.branch, Tape([*ctx.saved_tensors])
        with torch.autocast("cpu", enabled=False):
            grad_inner, note_gradients = branch.narrow.backward(grad.to(branch.narrow.dtype), tape)
            inner, grad_wide = ctx.middle.backward(grad_inner, tape)
            note_gradients(inner)
            grad_normed, note_gradients = branch.widen.backward(grad_wide, tape)
            normed, grad_hidden = branch.norm.backward(grad_normed, tape, residual=grad)
            note_gradients(normed)
        return grad_hidden, None, None, None, *(tape.gradients[weight] for weight in branch.trained)


class FusedBlock:
    def __init__(self, block: InkGPTDecoderLayer, dtype: torch.dtype) -> None:
        attention, mlp, config = block.self_attn, block.mlp, block.self_attn.config
        self.block, self.dtype = block, dtype
        qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
        self.attention = Branch.of(block.input_layernorm, attention, qkv, attention.o_proj, dtype)
        self.mlp = Branch.of(block.post_attention_layernorm, mlp, [mlp.gate_proj, mlp.up_proj], mlp.down_proj, dtype)
        self.heads = (config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads)
        self.head_norms = (Norm(attention.q_norm, dtype), Norm(attention.k_norm, dtype)) if config.qk_norm else None
        self.activation = Activation(config.hidden_act, config.gated_mlp)
        self.is_last = attention.layer_idx == config.num_hidden_layers - 1

    def __call__(self, hidden: Tensor, *, rotation: Rotation | None, attention_mask: SpanMask, **_: Any) -> Tensor:
        spans = attention_mask.get_block_layout(self.heads[0] // self.heads[1], self.dtype)
        rotation = rotation and (rotation[0][0], rotation[1][0])
        attention = Attention(self.heads, self.head_norms, rotation, spans, self.block.self_attn.scaling)
        with torch.autocast("cpu", enabled=False):
            hidden = self.attention(hidden.squeeze(0), attention)
            # After the last attention, no token's state reaches another's, so only those that are read go on.
            indices = attention_mask.packing.output_indices
            if self.is_last and indices is not None and 0 < len(indices := indices.unique()) < len(hidden):
                return hidden.index_copy(0, indices, self.mlp(hidden[indices], self.activation))[None]
            return self.mlp(hidden, self.activation)[None]


class FusedBlocks:
    """The blocks of some optimized models, which run fused inside `activate`. Frozen weights must not change."""

    def __init__(self, models: list[nn.Module], dtype: torch.dtype) -> None:
        self.compiler: Compiler | None = None
        self.dtype = dtype
        self.blocks = [FusedBlock(block, dtype) for model in models for block in get_decoder_layers(model)]

    def enable_compilation(self) -> None:
        self.compiler = Compiler()

    def select_packed_projections(self) -> list[Projection]:
        """The frozen projections that are worth holding in oneDNN's layout too, once for each direction."""
        branches = [branch for fused in self.blocks for branch in (fused.attention, fused.mlp)]
        selected, available = [], PACKED_BYTES if onednn.has_kernels(self.dtype) else 0
        for projection in (projection for branch in branches for projection in (branch.widen, branch.narrow)):
            if projection.is_frozen and not projection.is_int8 and projection.nbytes <= available:
                selected.append(projection)
                available -= projection.nbytes
        return selected

    def enable_packed_weights(self) -> None:
        for projection in self.select_packed_projections():
            projection.holds_packed = True

    @contextmanager
    def activate(self) -> Iterator[None]:
        for fused in self.blocks:
            fused.block.__dict__["packed_forward"] = fused
        try:
            with compiled_by(self.compiler):
                yield
        finally:
            for fused in self.blocks:
                del fused.block.__dict__["packed_forward"]


def can_fuse(model: nn.Module) -> bool:
    """Whether the model is InkGPT's throughout, and its blocks hold nothing that the fused ones lack."""
    blocks = get_decoder_layers(model)
    parts = [(name, module) for block in blocks for name, module in block.named_modules()]
    bases = (layer.base_layer if is_plain_lora(layer) else layer for name, layer in parts if name.endswith("_proj"))
    return (
        all(isinstance(part.config, InkGPTConfig) for part in model.modules() if isinstance(part, PreTrainedModel))
        and all(block.norm_first and block.self_attn.config.hidden_act in FUNCTIONS for block in blocks)
        and all(type(layer) in (nn.Linear, Int8Linear) for layer in bases)
        and not any(isinstance(module, nn.Dropout) and module.p for _, module in parts)
    )
