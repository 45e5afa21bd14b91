"""A model's backbone and head: its last linear layer, and what its forward does to that layer's outputs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

SOFTCAP_FIELDS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
MULTIPLIER_FIELDS = ("logit_scale", "output_multiplier", "lm_head_multiplier")
DIVISOR_FIELDS = ("logits_scaling", "logits_mup_width_multiplier")


@dataclass(frozen=True)
class LogitTransform:
    """logits = softcap * tanh(scale * head(hidden) / softcap)"""

    scale: float = 1.0
    softcap: float | None = None
    is_off_center: bool = True  # the logits lie so far from 0 that they must be shifted before they are rounded

    def apply(self, outputs: Tensor) -> Tensor:
        logits = outputs.float() * self.scale
        return (logits / self.softcap).tanh() * self.softcap if self.softcap else logits


def get_backbone(model: Any) -> Any:
    """`base_model` is the model itself where `base_model_prefix` names another attribute, as in Llama 4."""
    children = (child for child in model.children() if isinstance(child, PreTrainedModel))
    return next(children, model) if model.base_model is model and model.can_generate() else model.base_model


def get_head(model: PreTrainedModel) -> nn.Module | None:
    if type(model).__name__.endswith("Classification"):
        return getattr(model, "score", None) or getattr(model, "classifier", None)
    return model.get_output_embeddings()


def is_scalar_head(head: nn.Module) -> bool:
    return any(isinstance(module, nn.Linear) and module.out_features == 1 for module in head.modules())


def read_logit_transform(model: PreTrainedModel) -> LogitTransform:
    """From the config. Field names and meanings vary, so the caller verifies it against the model's forward."""
    if model.get_output_embeddings() is None:
        return LogitTransform()
    config = model.config.get_text_config()

    def get_first(names: tuple[str, ...]) -> Any:
        return next((value for name in names if (value := getattr(config, name, None))), None)

    scale = get_first(MULTIPLIER_FIELDS) or 1 / (get_first(DIVISOR_FIELDS) or 1)
    return LogitTransform(float(scale), get_first(SOFTCAP_FIELDS))


def apply_small_head(head: nn.Module, hidden: Tensor, transform: LogitTransform) -> Tensor:
    """A few outputs cost nothing in float32, and bfloat16 would round close scores into ties."""
    with torch.autocast(hidden.device.type, enabled=False):
        return transform.apply(head(hidden.to(next(head.parameters()).dtype)))
