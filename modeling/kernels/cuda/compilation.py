"""torch.compile for decoder layers. All layers share one program, and only the number of tokens is dynamic."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from inkgpt.modeling.kernels.attention import is_packed_mask

# One program for each kind of layer, in each of the trained model, its reference and a critic.
RECOMPILE_LIMIT = 64
INDUCTOR_OPTIONS: dict[str, Any] = {
    # Round where eager code does, so that a model and its frozen reference agree though their fusions differ.
    "emulate_precision_casts": True,
    "triton.mix_order_reduction_non_strict_mode": True,  # otherwise it recompiles at thresholds of the length
}


def call_layer(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


@functools.cache
def get_compiled_call() -> Any:
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, RECOMPILE_LIMIT)
    return torch.compile(call_layer, options=INDUCTOR_OPTIONS)


def run_compiled_layer(layer: nn.Module, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    if torch.is_grad_enabled() and not hidden.requires_grad:  # or the first layer under LoRA would get its own program
        hidden = hidden.detach().requires_grad_()
    for value in tree_leaves((hidden, args, kwargs), is_leaf=is_packed_mask):
        if is_packed_mask(value) and isinstance(value, tuple):
            for tensor in value[:3]:
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        elif isinstance(value, Tensor) and value.shape[:2] == hidden.shape[:2]:
            torch._dynamo.maybe_mark_dynamic(value, 1)
    return get_compiled_call()(layer, hidden, *args, **kwargs)
