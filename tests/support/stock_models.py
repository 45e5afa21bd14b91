"""Tiny random models of the stock families that InkGPT imports."""

from copy import deepcopy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

SHAPE = {"vocab_size": 336, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
TOKENS = {"bos_token_id": 0, "eos_token_id": 0, "max_position_embeddings": 128}
GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2}
SCALED = {"rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 16}
LLAMA3_ROPE = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
STOCK_MODELS = {
    "gpt1": ("openai-gpt", {}),
    "gpt1-relu": ("openai-gpt", {"afn": "relu", "layer_norm_epsilon": 0.01}),
    "gpt2": ("gpt2", {}),
    "gpt2-unusual": ("gpt2", {"activation_function": "gelu", "n_inner": 40, "tie_word_embeddings": False}),
    "llama": ("llama", GROUPED | {"tie_word_embeddings": True}),
    "llama-biased": (
        "llama",
        GROUPED | {"attention_bias": True, "mlp_bias": True, "head_dim": 12, "hidden_act": "gelu"},
    ),
    "llama-linear": ("llama", GROUPED | {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "llama3": ("llama", GROUPED | {"rope_parameters": LLAMA3_ROPE, "rms_norm_eps": 0.01}),
    "qwen2": ("qwen2", GROUPED),
    "qwen2-yarn": ("qwen2", GROUPED | {"rope_parameters": SCALED | {"rope_type": "yarn"}}),
    "qwen3": ("qwen3", GROUPED | {"head_dim": 16, "tie_word_embeddings": True}),
    "qwen3-odd": ("qwen3", GROUPED | {"head_dim": 8, "num_attention_heads": 6, "attention_bias": True}),
}


def stock_config(name, **overrides):
    model_type, settings = STOCK_MODELS[name]
    return AutoConfig.for_model(model_type, **deepcopy(SHAPE | TOKENS | settings | overrides))


def stock_model(name, auto_class=AutoModelForCausalLM, **overrides):
    """Every weight is disturbed, so that a lost bias or a swapped norm shows."""
    torch.manual_seed(0)
    model = auto_class.from_config(stock_config(name, **overrides)).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.2)
    return model
