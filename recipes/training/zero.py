"""Checkpoints under DeepSpeed ZeRO, which keeps the float32 weights and the optimizer in shards of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import patch_environment

POINTER = "latest"
FILES = (POINTER, "global_step*", "zero_to_fp32.py")  # what DeepSpeed adds to a checkpoint


def whole_weights(engine: Any, *, keep: bool) -> dict[str, torch.Tensor]:
    """The trained weights in float32: the model's own are rounded copies. Every process calls this."""
    from deepspeed.utils import safe_get_full_fp32_param

    weights = {}
    for name, parameter in engine.module.named_parameters():
        if parameter.requires_grad:
            whole = safe_get_full_fp32_param(parameter)
            weights[name] = whole.cpu() if keep else torch.empty(0)
    return weights


@contextmanager
def without_running_pickles() -> Iterator[None]:
    """DeepSpeed unpickles its shards unchecked. In this block torch allows tensors and these few classes only."""
    from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
    from deepspeed.runtime.zero.config import ZeroStageEnum
    from deepspeed.utils.tensor_fragment import fragment_address

    allowed = [DynamicLossScaler, LossScaler, ZeroStageEnum, fragment_address]
    with patch_environment(TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"), torch.serialization.safe_globals(allowed):
        yield
