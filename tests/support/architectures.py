"""Tiny random models of architectures that InkGPT does not convert. Windows are shorter than the tests' rows."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

SHAPE = {"vocab_size": 336, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
TOKENS = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None, "max_position_embeddings": 256}
ALTERNATING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "shared_expert_intermediate_size": 32,
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 16),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
}
PACKED = {
    "gemma2": ALTERNATING | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "gemma3_text": ALTERNATING,
    "mistral": {"sliding_window": 5},
    "mixtral": {"num_local_experts": 4, "sliding_window": 5},
    "phi": {},  # a head with a bias
    "phi3": {"sliding_window": 5},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.4, "embedding_multiplier": 3.0},
    "cohere": {"logit_scale": 0.3},
    "cohere2": ALTERNATING,
    "olmo2": {},
    "smollm3": {"no_rope_layers": [1, 0]},
    "gpt_neox": {"num_key_value_heads": 4},
    "qwen3_moe": EXPERTS,
    "gpt_oss": ALTERNATING | {"num_local_experts": 4, "num_experts_per_tok": 2},  # attention sinks
}
PADDED = {
    "qwen3_next": EXPERTS | LINEAR_ATTENTION,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "llama4_text": {"attention_chunk_size": 12, "num_local_experts": 2, "intermediate_size_mlp": 96},
    "bloom": {},
}
ARCHITECTURES = PACKED | PADDED


def build_architecture(model_type, auto_class=AutoModelForCausalLM, **overrides):
    """Every weight is perturbed, so that a lost bias or a swapped norm shows."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SHAPE | HEADS | TOKENS | ARCHITECTURES.get(model_type, {}) | overrides)
    model = auto_class.from_config(config, attn_implementation=overrides.get("attn_implementation"))
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.1)
    return model
