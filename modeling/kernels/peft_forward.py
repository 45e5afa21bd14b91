"""Forward passes that compute what PEFT's layers do, with fewer temporaries and less saved for the backward pass."""

import functools
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from inkgpt.modeling.kernels.hardware import get_compute_dtype


def is_plain_lora(module: Any) -> bool:
    """LoRA on a linear layer, quantized or not, with one adapter and no variant such as DoRA."""
    is_lora = hasattr(module, "lora_A") and isinstance(module.base_layer, nn.Linear)
    return is_lora and not module.lora_variant and module.active_adapters == ["default"]


def merge_adapter(layer: Any) -> None:
    """Into a float32 base layer. The class that PEFT chose for a quantized one would quantize the sum again."""
    from peft.tuners import lora

    is_linear = isinstance(layer, lora.LoraLayer) and isinstance(layer.base_layer, nn.Linear)
    (lora.Linear if is_linear else type(layer)).merge(layer)


def replace_peft_forwards(model: nn.Module) -> None:
    module: Any
    for module in model.modules():
        if is_plain_lora(module):
            module.forward = MethodType(forward_lora, module)
        elif type(module).__name__ == "TrainableTokensLayer" and isinstance(module.base_layer, nn.Embedding):
            module.forward = MethodType(forward_embedding, module)


def forward_lora(layer: Any, x: Tensor) -> Tensor:
    """PEFT casts each input to float32 and back, and makes three temporaries of the output."""
    rows = x.flatten(0, -2).to(get_compute_dtype(x))
    result = layer.base_layer(rows)
    if layer.disable_adapters or layer.merged:
        return result.unflatten(0, x.shape[:-1])
    low_rank = layer.lora_A["default"](layer.lora_dropout["default"](rows))
    up, scaling = layer.lora_B["default"].weight.to(rows.dtype).T, layer.scaling["default"]
    if torch.compiler.is_compiling():  # where `addmm` would copy the result, and a plain sum joins the next kernel
        return result.unflatten(0, x.shape[:-1]) + ((low_rank * scaling) @ up).unflatten(0, x.shape[:-1])
    # A quantized layer's output can be a view made inside a custom function, which autograd does not let change.
    add = Tensor.addmm_ if type(layer.base_layer) is nn.Linear else Tensor.addmm
    return add(result, low_rank, up, alpha=scaling).unflatten(0, x.shape[:-1])


def forward_embedding(tokens: Any, ids: Tensor) -> Tensor:
    """PEFT copies the whole table to replace a few rows, and so gets a gradient for all of it."""
    embedded = tokens.base_layer(ids)
    if tokens.disable_adapters or tokens.merged:
        return embedded
    is_trained, rows = (ids[..., None] == get_token_ids(tuple(tokens.token_indices["default"]), ids.device)).max(-1)
    trained = F.embedding(rows, tokens.trainable_tokens_delta["default"]).to(embedded.dtype)
    return (trained * getattr(tokens.base_layer, "embed_scale", 1.0)).where(is_trained[..., None], embedded)


@functools.cache
def get_token_ids(ids: tuple[int, ...], device: torch.device) -> Tensor:
    """Cached, since a copy to the device synchronizes and a CUDA graph cannot hold one."""
    with torch.inference_mode(False):
        return torch.tensor(ids, device=device)
