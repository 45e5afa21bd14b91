"""How much arithmetic a token takes, and how much the hardware can do."""

import functools
import time

import torch
from torch import nn

from inkgpt.modeling.kernels.cpu import onednn
from inkgpt.modeling.scoring import get_config


def weights_in_products(model: nn.Module) -> int:
    """The parameters that every token is multiplied by: the blocks' and the head's, and no table that is looked up."""
    layers = (module for module in model.modules() if not isinstance(module, nn.Embedding))
    return sum(weight.numel() for layer in layers for weight in layer.parameters(recurse=False) if weight.ndim == 2)


def operations_per_token(model: nn.Module, length: int) -> int:
    """Forward and backward. Attention is counted over half of a window, as it is causal."""
    config = get_config(model).get_text_config()
    return 6 * (weights_in_products(model) + config.num_hidden_layers * config.hidden_size * length)


@functools.cache
def peak_operations(device: torch.device, dtype: torch.dtype, tries: int = 6) -> float:
    """A second's operations in a large matrix product: measured, and so below the maker's figure."""
    size = 1024 if device.type == "cpu" else 8192
    matrix, seconds = torch.linspace(-1, 1, size**2, device=device).view(size, size).to(dtype), []
    for _ in range(tries):
        started = time.perf_counter()
        onednn.product(matrix, matrix.T)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)
