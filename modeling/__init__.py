"""What a model is and how it runs."""

from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)

from inkgpt.modeling.baselines import NeuralConfig, NeuralForCausalLM, NgramConfig, NgramForCausalLM
from inkgpt.modeling.configuration_inkgpt import InkGPTConfig
from inkgpt.modeling.kernels.fast_path import optimize_model
from inkgpt.modeling.modeling_inkgpt import (
    InkGPTForCausalLM,
    InkGPTForSequenceClassification,
    InkGPTForTokenClassification,
    InkGPTModel,
)
from inkgpt.modeling.presets import PRESETS, preset

__all__ = [
    "PRESETS",
    "InkGPTConfig",
    "InkGPTForCausalLM",
    "InkGPTForSequenceClassification",
    "InkGPTForTokenClassification",
    "InkGPTModel",
    "optimize_model",
    "preset",
]

AutoConfig.register(InkGPTConfig.model_type, InkGPTConfig, exist_ok=True)
AutoModel.register(InkGPTConfig, InkGPTModel, exist_ok=True)
AutoModelForCausalLM.register(InkGPTConfig, InkGPTForCausalLM, exist_ok=True)
AutoModelForSequenceClassification.register(InkGPTConfig, InkGPTForSequenceClassification, exist_ok=True)
AutoModelForTokenClassification.register(InkGPTConfig, InkGPTForTokenClassification, exist_ok=True)
for config, model in ((NgramConfig, NgramForCausalLM), (NeuralConfig, NeuralForCausalLM)):
    AutoConfig.register(config.model_type, config, exist_ok=True)
    AutoModelForCausalLM.register(config, model, exist_ok=True)
