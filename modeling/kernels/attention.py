"""Packed attention for any model that uses transformers' attention interface, and the choice of its backend.

The model asks for a mask for each kind of layer, and hands it to those layers. So the mask object carries the packing
and the sliding window, also in models that pass neither to the attention function.
"""

import functools
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from inkgpt.modeling.kernels import hardware
from inkgpt.modeling.kernels.packing import Packing, pack_sequences
from inkgpt.modeling.kernels.span_attention import SpanMask

logger = logging.getLogger(__name__)

IMPLEMENTATION = "inkgpt_packed"
TRITON_DTYPES = (torch.bfloat16, torch.float16)
CONFIG_LOCKS = [threading.RLock() for _ in range(61)]

MaskFactory = Callable[[int | None], Any]  # from a sliding window to an object with `attend`
mask_factory: ContextVar[MaskFactory] = ContextVar("mask_factory")


@contextmanager
def use_packed_attention(config: PreTrainedConfig, factory: MaskFactory | None = None) -> Iterator[None]:
    """Outside this block the model keeps its own attention, so `generate` and saving are as they were."""
    with get_config_lock(config):
        implementation, config._attn_implementation_internal = config._attn_implementation, IMPLEMENTATION
        token = mask_factory.set(factory) if factory else None
        try:
            yield
        finally:
            config._attn_implementation_internal = implementation
            if token:
                mask_factory.reset(token)


def get_config_lock(config: PreTrainedConfig) -> Any:
    """Threads that share a model take turns, since each call sets its attention in the config. That holds no lock
    itself, because it is copied and pickled.
    """
    return CONFIG_LOCKS[id(config) % len(CONFIG_LOCKS)]


def create_mask(local_size: int | None = None, **_: Any) -> Any:
    return mask_factory.get()(local_size)


def is_packed_mask(value: Any) -> bool:
    return hasattr(type(value), "attend")


def attend_packed(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """[1, heads, tokens, head_dim] → [1, tokens, heads, head_dim]"""
    if not is_packed_mask(attention_mask) or kwargs.get("position_bias") is not None:
        raise NotImplementedError(f"{type(module).__name__} builds its own attention mask or bias")
    dtype = hardware.get_compute_dtype(query)
    query, key, value = (states.squeeze(0).transpose(0, 1).to(dtype) for states in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return attention_mask.attend(query, key, value, scale, softcap, s_aux, dropout)[None], None


def get_head_dim(config: PreTrainedConfig) -> int:
    """The largest, where layers differ."""
    sizes = [getattr(config, name, None) for name in ("head_dim", "qk_head_dim", "global_head_dim")]
    return max(filter(None, sizes), default=0) or config.hidden_size // config.num_attention_heads


def uses_triton_attention(config: PreTrainedConfig, device: torch.device, dtype: torch.dtype) -> bool:
    if not (dtype in TRITON_DTYPES and hardware.has_triton(device)):
        return False
    kv_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    return verify_triton_attention(device, dtype, config.num_attention_heads, kv_heads, get_head_dim(config))


def get_mask_factory(config: PreTrainedConfig, packing: Packing, dtype: torch.dtype) -> MaskFactory:
    if uses_triton_attention(config, packing.positions.device, dtype):
        from inkgpt.modeling.kernels.cuda.triton_attention import create_block_sparse_mask

        return functools.partial(create_block_sparse_mask, packing)
    return functools.partial(SpanMask, packing)


@functools.cache
def verify_triton_attention(device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, head_dim: int) -> bool:
    """Whether the kernels build for this GPU and shape, and agree with SDPA."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        _, packing, _ = pack_sequences([[0] * 70, [0] * 40, [0] * 9], [0, 20, 0], device)
        generator = torch.Generator().manual_seed(0)
        shapes = [(len(packing.positions), count, head_dim) for count in (heads, kv_heads, kv_heads)]
        states = [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]

        def run(mask: Any) -> Tensor:
            output = mask.attend(*states, head_dim**-0.5)
            return torch.cat([output, *torch.autograd.grad(output, states, states[0])], dim=1).float()

        try:
            from inkgpt.modeling.kernels.cuda.triton_attention import create_block_sparse_mask

            actual, expected = run(create_block_sparse_mask(packing, None)), run(SpanMask(packing, None))
            torch.testing.assert_close(actual, expected, atol=0.05 * expected.abs().max().item(), rtol=0)
        except Exception as error:  # Triton has no common base class for its errors
            logger.warning("Attention uses SDPA, since the Triton kernel failed: %s", summarize_error(error))
            return False
    return True


def summarize_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


AttentionInterface.register(IMPLEMENTATION, attend_packed)
AttentionMaskInterface.register(IMPLEMENTATION, create_mask)
