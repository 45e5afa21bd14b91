"""Read a live model's weights, adapters included, without changing the model."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from inkgpt.modeling.kernels.peft_forward import is_plain_lora, merge_adapter
from inkgpt.modeling.kernels.placement import convert_to_float32
from inkgpt.modeling.kernels.quantization import dequantize_linear, is_quantized


def read_weights(module: Any) -> dict[str, Tensor]:
    """The `weight` and `bias` that `module` computes with. They may share the model's memory."""
    if is_plain_lora(module) and not (module.disable_adapters or module.merged):
        weights = read_weights(module.base_layer)
        down, up = (gathered(getattr(module, name)["default"].weight.detach()).float() for name in ("lora_A", "lora_B"))
        return weights | {"weight": weights["weight"].float().addmm(up, down, alpha=module.scaling["default"])}
    if hasattr(module, "merge") and not module.disable_adapters and not module.merged:  # any other PEFT layer
        module = copy.deepcopy(module)
        convert_to_float32(module)
        merge_adapter(module)
    elif is_quantized(module):
        module = dequantize_linear(module)
    found = {name: getattr(module, name, None) for name in ("weight", "bias")}
    return {name: gathered(tensor.detach()) for name, tensor in found.items() if tensor is not None}


def gathered(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor  # FSDP shards are DTensors


def fill(blank: nn.Module, source: nn.Module, device: torch.device) -> nn.Module:
    """Give `blank` a float32 copy of the weights of `source`."""
    weights = {name: tensor.to(device, torch.float32, copy=True) for name, tensor in read_weights(source).items()}
    blank.load_state_dict(weights, assign=True)
    return blank.requires_grad_(False)
