"""Muon for the blocks' matrices and AdamW for all else, as one optimizer.

torch.optim.Muon takes only matrices, one at a time, and cannot take sharded ones.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from inkgpt.modeling.scoring import get_config
from inkgpt.recipes.training.pretraining.arguments import PretrainConfig

TABLE_RATE, GAIN_RATE = 2.0, 1.5  # times Muon's rate, at a width of 128; they fall with its square root
QUINTIC = (3.4445, -4.775, 2.0315)  # Keller Jordan's: it lifts small singular values fast, and leaves them near 1
NARROW = 512  # up to this many rows, three iterations train as well as more; five are usual
MOST_ELEMENTS_AT_ONCE = 2**26


def orthogonalize(matrices: Tensor) -> Tensor:
    """[count, rows, columns] → the same singular vectors, with singular values near 1. Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    a, b, c = QUINTIC
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-20)
    for iteration in range(3 if x.shape[1] <= NARROW else 5):
        gram = x @ x.mT
        if iteration == 0:  # this bounds the top singular value more tightly than x's norm, which saves an iteration
            bound = gram.norm(dim=(1, 2), keepdim=True).clamp(min=1e-20)
            gram, x = gram / bound, x * bound.rsqrt()
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def orthogonalize_across_processes(matrices: Tensor) -> Tensor:
    """Every process has the same `matrices`, so each computes its part of them and gathers the rest."""
    if not distributed.is_initialized() or distributed.get_world_size() == 1:
        return orthogonalize(matrices)
    process_count = distributed.get_world_size()
    parts = matrices.new_zeros(process_count, math.ceil(len(matrices) / process_count), *matrices.shape[1:])
    own = torch.zeros_like(parts[0])
    inputs = matrices[distributed.get_rank() * len(own) :][: len(own)]
    if len(inputs):
        own[: len(inputs)] = orthogonalize(inputs)
    distributed.all_gather(list(parts), own)
    return parts.flatten(0, 1)[: len(matrices)]


class Muon(torch.optim.AdamW):
    """A group with a `muon_momentum` gets Muon. A step uses up the gradients of its parameters."""

    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype, **adamw_options: Any) -> None:
        super().__init__(groups, **adamw_options)
        self.dtype = dtype  # of the iteration

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if "muon_momentum" not in group:
                continue
            alike = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    alike[parameter.shape].append(parameter)
            for shape, parameters in alike.items():
                count = max(1, MOST_ELEMENTS_AT_ONCE // shape.numel())
                for start in range(0, len(parameters), count):
                    self.update(parameters[start : start + count], group)
        super().step()

    def update(self, parameters: list[Any], group: dict[str, Any]) -> None:
        rows, columns = parameters[0].shape
        directions = torch.empty(len(parameters), rows, columns, dtype=self.dtype, device=parameters[0].device)
        for parameter, direction in zip(parameters, directions, strict=True):
            state, beta = self.state[parameter], group["muon_momentum"]
            if not state:  # AdamW cannot load a state that lacks a step
                state.update(step=torch.zeros(()), momentum=torch.zeros_like(parameter))
            ahead = parameter.grad.lerp_(state["momentum"].lerp_(parameter.grad, 1 - beta), beta)  # Nesterov's
            direction.copy_(ahead.full_tensor() if isinstance(ahead, DTensor) else ahead)
            parameter.grad = None  # so that AdamW passes it by
        rate = group["lr"] * max(1, rows / columns) ** 0.5  # every output then moves alike, whatever the shape
        for parameter, direction in zip(parameters, orthogonalize_across_processes(directions), strict=True):
            update = direction.float()
            if isinstance(parameter, DTensor):
                update = distribute_tensor(update, parameter.device_mesh, parameter.placements, src_data_rank=None)
            parameter.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=rate)


def optimizer_for(model: nn.Module, args: PretrainConfig) -> torch.optim.Optimizer:
    tables = {layer.weight for layer in model.modules() if isinstance(layer, nn.Embedding)}
    tables.add(model.get_output_embeddings().weight)  # type: ignore[operator]
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    matrices = {"params": [weight for weight in trained if weight.ndim == 2 and weight not in tables]}
    groups: list[dict[str, Any]] = [
        matrices | {"weight_decay": args.weight_decay},
        {"params": [weight for weight in trained if weight in tables]},
        {"params": [weight for weight in trained if weight.ndim != 2]},
    ]
    options: dict[str, Any] = {"lr": args.learning_rate, "eps": args.adam_epsilon, "weight_decay": 0.0}
    options["betas"] = (args.adam_beta1, args.adam_beta2)
    # Fused, AdamW would take over the unscaling of float16's gradients, and Muon would not see an overflow.
    options["fused"] = args.device.type in ("cpu", "cuda") and not args.fp16
    if args.optimizer == "adamw":
        return torch.optim.AdamW([group for group in groups if group["params"]], **options)
    rate = options["lr"] * (128 / get_config(model).get_text_config().hidden_size) ** 0.5
    groups[0]["muon_momentum"] = args.muon_momentum
    groups[1]["lr"], groups[2]["lr"] = rate * TABLE_RATE, rate * GAIN_RATE
    dtype = torch.bfloat16 if args.bf16 else torch.float32
    return Muon([group for group in groups if group["params"]], dtype, **options)
