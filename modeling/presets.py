"""Named model shapes."""

from typing import Any

from inkgpt.modeling.configuration_inkgpt import InkGPTConfig

GPT2_BLOCK: dict[str, Any] = {
    "position_embedding_type": "learned",
    "norm_type": "layer",
    "norm_eps": 1e-5,
    "qk_norm": False,
    "hidden_act": "gelu_new",
    "gated_mlp": False,
    "qkv_bias": True,
    "attention_out_bias": True,
    "mlp_bias": True,
}


def gpt(layers: int, heads: int, width: int, context: int, **switches: Any) -> dict[str, Any]:
    shape = {"num_hidden_layers": layers, "num_attention_heads": heads, "hidden_size": width}
    sizes = {"intermediate_size": 4 * width, "max_position_embeddings": context, "vocab_size": 50257}
    return GPT2_BLOCK | shape | sizes | switches


def modern(layers: int, heads: int, key_heads: int, width: int, context: int, vocabulary: int) -> dict[str, Any]:
    shape = {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": key_heads}
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "max_position_embeddings": context}
    return shape | sizes | {"vocab_size": vocabulary}


def of_depth(layers: int) -> dict[str, Any]:
    """The whole shape from one number. Depth 4 is `tiny`, and depth 8 is `small`."""
    key_heads = layers if layers % 2 else layers // 2
    return modern(layers, layers, key_heads, 64 * layers, min(256 * layers, 2048), min(2048 * layers, 65536))


PRESETS: dict[str, dict[str, Any]] = {
    "classic": gpt(6, 8, 512, 512, position_embedding_type="sinusoidal", hidden_act="relu", tie_word_embeddings=False),
    "gpt1": gpt(12, 12, 768, 512, norm_position="post", vocab_size=40478),
    "gpt2": gpt(12, 12, 768, 1024),
    "gpt2-medium": gpt(24, 16, 1024, 1024),
    "gpt2-large": gpt(36, 20, 1280, 1024),
    "gpt2-xl": gpt(48, 25, 1600, 1024),
    # The GPT-3 paper's heads do not multiply out to its width for 1.3B and 13B; these keep its head size of 128.
    "gpt3-125m": gpt(12, 12, 768, 2048),
    "gpt3-350m": gpt(24, 16, 1024, 2048),
    "gpt3-760m": gpt(24, 16, 1536, 2048),
    "gpt3-1.3b": gpt(24, 16, 2048, 2048),
    "gpt3-2.7b": gpt(32, 32, 2560, 2048),
    "gpt3-6.7b": gpt(32, 32, 4096, 2048),
    "gpt3-13b": gpt(40, 40, 5120, 2048),
    "gpt3-175b": gpt(96, 96, 12288, 2048),
    "tiny": modern(4, 4, 2, 256, 1024, 8192),
    "small": modern(8, 8, 4, 512, 2048, 16384),
    "base": modern(16, 12, 4, 768, 2048, 32768),
    "large": modern(24, 16, 8, 1536, 4096, 65536),
}


def preset(name: str = "tiny", **overrides: Any) -> InkGPTConfig:
    if name not in PRESETS:
        raise ValueError(f"there is no preset {name!r}; choose from {', '.join(PRESETS)}")
    return InkGPTConfig(**PRESETS[name] | overrides)
