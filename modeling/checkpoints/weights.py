"""A stock model becomes an InkGPT model, and back. The two share their weights' memory wherever they can."""

from copy import deepcopy

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from inkgpt.modeling.checkpoints.families import NotConvertible, config_from_stock, config_to_stock

Weights = dict[str, torch.Tensor]

HEADS = {
    "language-model": transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    "reward": transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    "value": transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
}
# Stock name: ours. The other families have our names already.
GPT_BLOCK = {
    "transformer.": "model.",
    ".h.": ".layers.",
    ".ln_1.": ".input_layernorm.",
    ".ln_2.": ".post_attention_layernorm.",
    ".attn.c_attn.": ".self_attn.q_proj.",  # and k_proj and v_proj, side by side
    ".attn.c_proj.": ".self_attn.o_proj.",
    ".mlp.c_fc.": ".mlp.up_proj.",
    ".mlp.c_proj.": ".mlp.down_proj.",
}
GPT_NAMES = {
    "gpt2": GPT_BLOCK | {".wte.": ".embed_tokens.", ".wpe.": ".embed_positions.", ".ln_f.": ".norm."},
    "openai-gpt": GPT_BLOCK | {".tokens_embed.": ".embed_tokens.", ".positions_embed.": ".embed_positions."},
}
QKV = ("q_proj", "k_proj", "v_proj")


def from_stock(stock: PreTrainedModel) -> PreTrainedModel:
    config, weights = config_from_stock(stock.config), stock.state_dict(keep_vars=True)
    if names := GPT_NAMES.get(stock.config.model_type):
        weights = from_gpt_layout(weights, names | {"classifier.": "score."})
    return rebuild(stock, config, weights)


def to_stock(model: PreTrainedModel) -> PreTrainedModel:
    """A stock reward class does not subtract `config.score_offset`, though its config keeps it."""
    config, weights = config_to_stock(model.config), model.state_dict()
    head = head_of(model)
    if names := GPT_NAMES.get(config.model_type):
        weights = to_gpt_layout(weights, names | ({"classifier.": "score."} if head == "value" else {}))
    ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    if head == "reward" and config.pad_token_id in ends:
        # The stock class scores the last token that is not the pad id, so it would skip a final end of turn.
        config.pad_token_id = None
    return rebuild(model, config, weights)


def from_gpt_layout(weights: Weights, names: dict[str, str]) -> Weights:
    """GPT-1 and GPT-2 keep matrices as [in, out], and queries, keys and values in one."""
    converted: Weights = {}
    for stock_name, tensor in weights.items():
        name = renamed(stock_name, names)
        if ".c_" in stock_name:
            tensor.data = tensor.data.t().contiguous().t()  # the same values, in memory that both models can use
            tensor = tensor.detach().t()
        if "q_proj" in name:
            parts = zip(QKV, tensor.chunk(3), strict=True)
            converted |= {name.replace("q_proj", projection): part.clone() for projection, part in parts}
        else:
            converted[name] = tensor
    return converted


def to_gpt_layout(weights: Weights, names: dict[str, str]) -> Weights:
    converted, stock_names = {}, {ours: stock for stock, ours in names.items()}
    for name, tensor in weights.items():
        if "q_proj" in name:
            tensor = torch.cat([weights[name.replace("q_proj", projection)] for projection in QKV])
        if "k_proj" not in name and "v_proj" not in name:
            converted[renamed(name, stock_names)] = tensor.t().contiguous() if "_proj." in name else tensor
    return converted


def renamed(name: str, names: dict[str, str]) -> str:
    for old, new in names.items():
        name = name.replace(old, new)
    return name


def head_of(model: PreTrainedModel) -> str:
    for head, classes in HEADS.items():
        if type(model.config) in classes and type(model) is classes[type(model.config)]:
            return head
    raise NotConvertible(f"{type(model).__name__} has no language-model, reward or value head")


def rebuild(source: PreTrainedModel, config: PreTrainedConfig, weights: Weights) -> PreTrainedModel:
    head = head_of(source)
    if type(config) not in HEADS[head]:
        raise NotConvertible(f"transformers has no {head} head for {config.model_type}")
    if source.can_generate():  # a checkpoint may claim a tie that its weights break
        config.tie_word_embeddings = source.get_output_embeddings().weight is source.get_input_embeddings().weight
    weights = {name: tensor.detach() for name, tensor in weights.items()}
    model, report = HEADS[head][type(config)].from_pretrained(
        None, config=config, state_dict=weights, dtype=source.dtype, output_loading_info=True
    )
    if strays := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
        raise NotConvertible(f"these weights have no counterpart: {', '.join(strays[:3])}")
    if source.can_generate():
        model.generation_config = deepcopy(source.generation_config)
    return model.to(source.device)
