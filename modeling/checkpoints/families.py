"""The stock families as settings of InkGPT's switches. One table serves both directions."""

from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, PreTrainedConfig

from inkgpt.modeling.configuration_inkgpt import ROPE_TYPES, InkGPTConfig
from inkgpt.modeling.presets import GPT2_BLOCK


class NotConvertible(ValueError):
    """The message names the setting that the other class cannot reproduce."""


@dataclass(frozen=True)
class Family:
    fields: dict[str, str]  # our setting: its stock name
    fixed: dict[str, Any]  # our settings that the stock class has no choice about
    required: dict[str, Any] = field(default_factory=dict)  # stock settings that we have no choice about
    activations: dict[str, str] | None = None  # stock name: ours, if the class has a table of its own


def same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


# A setting that a config lacks is skipped, so the last two go only with reward models.
SHARED = same(
    *("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings"),
    *("tie_word_embeddings", "initializer_range", "pad_token_id", "bos_token_id", "eos_token_id"),
    *("id2label", "label2id", "problem_type", "score_offset", "reward_input_form"),
)
GPT_FIELDS = SHARED | {
    "norm_eps": "layer_norm_epsilon",
    "embedding_dropout": "embd_pdrop",
    "attention_dropout": "attn_pdrop",
    "residual_dropout": "resid_pdrop",
}
LLAMA_FIELDS = SHARED | {
    **same("intermediate_size", "num_key_value_heads", "head_dim", "hidden_act", "rope_parameters"),
    "attention_dropout": "attention_dropout",
    "norm_eps": "rms_norm_eps",
}
ATTENTION_BIAS = {"qkv_bias": "attention_bias", "attention_out_bias": "attention_bias"}
FAMILIES = {
    "llama": Family(LLAMA_FIELDS | ATTENTION_BIAS | same("mlp_bias"), {"qk_norm": False}),
    "qwen2": Family(LLAMA_FIELDS, {"qk_norm": False, "qkv_bias": True}),
    "qwen3": Family(LLAMA_FIELDS | ATTENTION_BIAS, {"qk_norm": True}),
    "gpt2": Family(
        GPT_FIELDS | {"hidden_act": "activation_function", "intermediate_size": "n_inner"},
        GPT2_BLOCK,
        required={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
    ),
    "openai-gpt": Family(
        GPT_FIELDS | {"hidden_act": "afn"},
        GPT2_BLOCK | {"norm_position": "post"},
        activations={"gelu": "gelu_new", "relu": "relu", "silu": "silu", "swish": "silu"},
    ),
}
# What transformers' shared code reads from any config.
ALWAYS_REQUIRED = {"is_causal": True, "quantization_config": None, "token_classification_bias": True}
ACTIVATIONS_WITH_WEIGHTS = ("prelu", "xielu")
# The settings that change the logits and that some family lacks. Dropout, which only training sees, is not one.
ARCHITECTURE = (
    *("position_embedding_type", "norm_type", "norm_position", "gated_mlp", "qk_norm", "hidden_act"),
    *("qkv_bias", "attention_out_bias", "mlp_bias", "num_key_value_heads", "head_dim", "intermediate_size"),
)


def config_from_stock(stock: PreTrainedConfig) -> InkGPTConfig:
    if stock.model_type not in FAMILIES:
        raise NotConvertible(f"model_type is {stock.model_type!r}, which is not one of {', '.join(FAMILIES)}")
    family = FAMILIES[stock.model_type]
    if problems := [f"{name} is {value!r}" for name, value in unsupported_settings(stock, family).items()]:
        raise NotConvertible(f"{' and '.join(problems)}, which InkGPT cannot reproduce")
    settings = {"intermediate_size": 4 * stock.hidden_size} | family.fixed
    settings |= {
        ours: value for ours, name in family.fields.items() if (value := getattr(stock, name, None)) is not None
    }
    if family.activations:
        settings["hidden_act"] = family.activations[settings["hidden_act"]]
    return InkGPTConfig(**deepcopy(settings))


def unsupported_settings(stock: PreTrainedConfig, family: Family) -> dict[str, Any]:
    required = ALWAYS_REQUIRED | family.required
    layer_types = set(getattr(stock, "layer_types", None) or ())
    if not layer_types:  # where a config has them, they alone decide
        required |= {"sliding_window": None, "attention_chunk_size": None}
    found = {name: getattr(stock, name) for name, value in required.items() if getattr(stock, name, value) != value}
    if windowed := layer_types - {"full_attention"}:
        found["layer_types"] = min(windowed)

    rope = getattr(stock, "rope_parameters", None) or {}
    if rope.get("rope_type", "default") not in ROPE_TYPES:
        found["rope_type"] = rope["rope_type"]
    if rope.get("partial_rotary_factor") not in (None, 1):
        found["partial_rotary_factor"] = rope["partial_rotary_factor"]
    activation = getattr(stock, family.fields["hidden_act"])
    if activation in ACTIVATIONS_WITH_WEIGHTS or (family.activations and activation not in family.activations):
        found[family.fields["hidden_act"]] = activation
    if own_code := [name for auto, name in (getattr(stock, "auto_map", None) or {}).items() if "Model" in auto]:
        found["auto_map"] = own_code[0]
    return found


def config_to_stock(config: InkGPTConfig) -> PreTrainedConfig:
    """The first family whose config converts back to the same architecture."""
    misfits = {}
    for model_type, family in FAMILIES.items():
        settings = {name: getattr(config, ours) for ours, name in family.fields.items() if hasattr(config, ours)}
        if family.activations:
            names = (name for name, ours in family.activations.items() if ours == config.hidden_act)
            settings[family.fields["hidden_act"]] = next(names, "gelu")
        try:
            stock = AutoConfig.for_model(model_type, **deepcopy(settings))
        except StrictDataclassError:  # Llama's width must be a multiple of its heads, even with a head_dim
            continue
        back = config_from_stock(stock)
        misfits[model_type] = [name for name in ARCHITECTURE if getattr(back, name) != getattr(config, name)]
        if not misfits[model_type]:
            return stock if config.sliding_window is None else add_sliding_window(stock, config)
    closest = min(misfits, key=lambda model_type: len(misfits[model_type]))
    lacks = " or ".join(f"{name}={getattr(config, name)!r}" for name in misfits[closest])
    raise NotConvertible(f"no stock class has this architecture: the closest, {closest}, cannot have {lacks}")


def add_sliding_window(stock: PreTrainedConfig, config: InkGPTConfig) -> PreTrainedConfig:
    """Qwen has windows itself. Llama's block with windows is Mistral's, or Ministral's if only some layers have one."""
    windows = [config.get_sliding_window(index) for index in range(config.num_hidden_layers)]
    layer_types = ["full_attention" if window is None else "sliding_attention" for window in windows]
    settings = stock.to_diff_dict() | {"sliding_window": config.sliding_window, "layer_types": layer_types}
    if stock.model_type in ("qwen2", "qwen3"):
        settings |= {"use_sliding_window": True, "max_window_layers": 0}
    elif stock.model_type == "llama" and not (config.qkv_bias or config.mlp_bias):
        settings["model_type"] = "ministral" if None in windows else "mistral"
        if None not in windows:
            del settings["layer_types"]
    else:
        raise NotConvertible(f"the stock {stock.model_type} class cannot have sliding_window={config.sliding_window}")
    return AutoConfig.for_model(**settings)
