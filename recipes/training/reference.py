"""The frozen model that a policy is kept near, and frozen weights held once for all who use them."""

import copy

import torch
from torch import nn
from transformers import PreTrainedModel

from inkgpt.modeling.kernels.placement import choose_dtypes
from inkgpt.recipes.training.arguments import RunConfig
from inkgpt.recipes.training.base_model import BaseModel


def load_policy(base: BaseModel, args: RunConfig) -> tuple[nn.Module, PreTrainedModel]:
    """The model to train, and its reference: the same model as it is now. Under LoRA they share their weights."""
    base.arguments.lora_dropout = 0.0
    policy = base.place(base.load(), args)
    trained = [weight for weight in policy.parameters() if weight.requires_grad]
    dtypes = choose_dtypes(policy.requires_grad_(False), args.placement)
    shared: dict[int, torch.Tensor] = {id(buffer): buffer for buffer in policy.buffers()}
    for weight, dtype in dtypes.items():
        is_quantized = not weight.is_floating_point()
        data = weight.data.to(args.device, dtype, copy=not base.arguments.use_peft)
        shared[id(weight)] = weight if is_quantized else nn.Parameter(data, requires_grad=False)
    reference = copy.deepcopy(policy, shared).eval()
    for weight in trained:
        weight.requires_grad_()
    return base.adapt(policy), reference.to(args.device) if args.is_sharded else reference


def share_frozen_weights(*models: nn.Module) -> None:
    """Make frozen tensors that are equal into the same memory."""
    held: dict[tuple, list[torch.Tensor]] = {}
    for model in models:
        for tensor in (*model.parameters(), *model.buffers()):
            if not tensor.requires_grad and tensor.ndim == 2:
                alike = held.setdefault((tensor.shape, tensor.dtype, tensor.device, *tensor.flatten()[:4].tolist()), [])
                twin = next((other for other in alike if torch.equal(other, tensor)), None)
                if twin is None:
                    alike.append(tensor)
                else:
                    tensor.data = twin.data
