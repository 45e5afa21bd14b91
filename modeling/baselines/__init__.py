"""The language models that came before the Transformer, behind the interfaces of a GPT."""

from inkgpt.modeling.baselines.baseline_inkgpt import BaselineConfig
from inkgpt.modeling.baselines.neural_inkgpt import ARCHITECTURES, NeuralConfig, NeuralForCausalLM
from inkgpt.modeling.baselines.ngram_inkgpt import SMOOTHINGS, NgramConfig, NgramForCausalLM

__all__ = [
    "ARCHITECTURES",
    "SMOOTHINGS",
    "BaselineConfig",
    "NeuralConfig",
    "NeuralForCausalLM",
    "NgramConfig",
    "NgramForCausalLM",
]
