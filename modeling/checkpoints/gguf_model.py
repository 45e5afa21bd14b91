"""Write a language model as a GGUF file, under an architecture that llama.cpp already has."""

from collections.abc import Iterator
from pathlib import Path

import gguf
import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from inkgpt.modeling.checkpoints.families import NotConvertible, config_to_stock
from inkgpt.modeling.checkpoints.gguf_vocabulary import add_vocabulary
from inkgpt.modeling.checkpoints.weights import QKV, renamed
from inkgpt.modeling.configuration_inkgpt import InkGPTConfig
from inkgpt.modeling.layers_inkgpt import InkGPTRotaryEmbedding, frequencies

FILE_TYPES = {"f16": gguf.LlamaFileType.MOSTLY_F16, "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0}
Q8_0 = gguf.GGMLQuantizationType.Q8_0
# llama.cpp fixes the activation for each architecture.
ACTIVATIONS = dict.fromkeys(("llama", "qwen2", "qwen3"), ("silu", "swish")) | {
    "gpt2": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
}
PLAIN_YARN = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}
TENSOR_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.embed_positions": "position_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    "self_attn.": "attn_",
    "mlp.": "ffn_",
    "_proj": "",
}


def file_type_of(kind: str) -> gguf.LlamaFileType:
    if kind not in FILE_TYPES:
        raise ValueError(f"the GGUF type is {kind!r}; it must be f16 or q8_0. llama-quantize makes the rest from f16")
    return FILE_TYPES[kind]


def architecture_of(config: InkGPTConfig) -> str:
    """llama.cpp's architectures are named after the stock families, and have fewer switches."""
    if config.sliding_window is not None:
        raise NotConvertible(f"llama.cpp would ignore sliding_window={config.sliding_window} in this architecture")
    try:
        name = config_to_stock(config).model_type
    except NotConvertible as reason:
        raise NotConvertible(f"llama.cpp cannot run this model, since {reason}") from None
    if name not in ACTIVATIONS:
        raise NotConvertible(f"llama.cpp has no language model with norm_position={config.norm_position!r}, as GPT-1")
    rope = config.rope_parameters if name != "gpt2" else {"rope_type": None}
    tuned_yarn = rope["rope_type"] == "yarn" and {key for key in rope if rope[key] is not None} - PLAIN_YARN
    lacks = {
        "hidden_act": config.hidden_act not in ACTIVATIONS[name],
        "qkv_bias": name == "qwen3" and config.qkv_bias,
        "head_dim": name == "qwen2" and config.head_dim * config.num_attention_heads != config.hidden_size,
        "rope_parameters": tuned_yarn or (rope["rope_type"] == "llama3" and name != "llama"),
    }
    if misfits := [f"{setting}={getattr(config, setting)!r}" for setting, lacking in lacks.items() if lacking]:
        raise NotConvertible(f"llama.cpp's {name} architecture cannot have {' or '.join(misfits)}")
    return name


def write_gguf(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, path: Path, kind: str = "f16") -> None:
    """`model` is an InkGPT language model, such as `load_model` gives, and `kind` is f16 or q8_0."""
    architecture = architecture_of(model.config)
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_name(Path(model.name_or_path).name or "InkGPT")  # the rest of a path is nobody's business
    writer.add_file_type(file_type_of(kind))
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_shape(writer, model.config)
    add_vocabulary(writer, tokenizer, model)
    for name, tensor in tensors_of(model, architecture):
        exact = tensor.ndim == 1 or name.startswith("position_embd")  # llama.cpp wants these in float32
        # Q8_0 packs a row in blocks of 32.
        packed = kind == "q8_0" and not exact and tensor.shape[-1] % gguf.GGML_QUANT_SIZES[Q8_0][0] == 0
        tensor = tensor.detach().to("cpu", torch.float32 if exact or packed else torch.float16)
        if not tensor.isfinite().all():
            raise NotConvertible(f"{name} holds a value that is not finite, or too large for {kind}")
        values = tensor.contiguous().numpy()
        writer.add_tensor(name, gguf.quantize(values, Q8_0) if packed else values, raw_dtype=Q8_0 if packed else None)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def add_shape(writer: gguf.GGUFWriter, config: InkGPTConfig) -> None:
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    (writer.add_layer_norm_rms_eps if config.norm_type == "rms" else writer.add_layer_norm_eps)(config.norm_eps)
    if config.position_embedding_type != "rotary":
        return
    rope = config.rope_parameters
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def tensors_of(model: PreTrainedModel, architecture: str) -> Iterator[tuple[str, Tensor]]:
    config, weights = model.config, dict(model.named_parameters())  # a tied head is left out, as llama.cpp expects
    if architecture == "llama" and config.rope_parameters["rope_type"] == "llama3":
        unscaled = frequencies(config.head_dim, config.rope_parameters["rope_theta"])
        yield "rope_freqs.weight", unscaled / InkGPTRotaryEmbedding(config).inv_freq
    for name, tensor in weights.items():
        projection = name.split(".")[-2]
        if architecture == "gpt2" and projection in QKV:
            if projection != "q_proj":
                continue
            tensor = torch.cat([weights[name.replace("q_proj", part)] for part in QKV])
            name = name.replace("q_proj", "qkv_proj")
        elif architecture == "llama" and projection in ("q_proj", "k_proj"):
            # Here llama.cpp rotates neighbouring channels, not a head's two halves.
            tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).reshape(tensor.shape)
        yield renamed(name, TENSOR_NAMES), tensor
