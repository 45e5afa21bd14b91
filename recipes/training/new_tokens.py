"""Tokens that a run adds to a model: a chat template's, and a soft prompt at the head of that template.

PEFT's own prompt tuning cannot be merged, so the folder would load as the untuned base. A soft prompt that lives in the
vocabulary is the same mathematics, and it works wherever the model and its template do.
"""

import torch
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

STARTING_TEXT = "Below is a conversation. The assistant reads each request with care and answers it well and truly."


def add_soft_tokens(tokenizer: PreTrainedTokenizerBase, count: int) -> tuple[int, ...]:
    tokens = [f"<|soft_{len(tokenizer) + number}|>" for number in range(count)]
    tokenizer.add_special_tokens({"extra_special_tokens": tokens}, replace_extra_special_tokens=False)
    prefix, templates = "{{- '" + "".join(tokens) + "' -}}\n", tokenizer.chat_template
    is_named = isinstance(templates, dict)
    tokenizer.chat_template = {name: prefix + t for name, t in templates.items()} if is_named else prefix + templates
    return tuple(tokenizer.convert_tokens_to_ids(tokens))


def end_of_text(model: PreTrainedModel) -> int | None:
    ids = getattr(model.config, "eos_token_id", None)
    ids = getattr(model.config.get_text_config(), "eos_token_id", None) if ids is None else ids
    return ids[0] if isinstance(ids, list) else ids


@torch.no_grad()
def start_tokens(model: PreTrainedModel, ids: tuple[int, ...], vocabulary_size: int) -> bool:
    """Give tokens that the model has never seen a place to start from. Returns whether its tables grew."""
    known = model.get_input_embeddings().num_embeddings
    if vocabulary_size > known:
        model.resize_token_embeddings(vocabulary_size, mean_resizing=False)
    # Ending a turn is much like ending a document, which the model already knows when to do.
    end = end_of_text(model)
    for layer in filter(None, {model.get_input_embeddings(), model.get_output_embeddings()}):
        table = layer.weight
        table.data = table.data.float()  # new rows are not rounded, and the checkpoint's memory map is not written to
        mean = table[:known].mean(0)
        table[known:] = mean
        if end is not None and end < known:
            table[list(ids)] = (mean + table[end]) / 2
    return vocabulary_size > known


@torch.no_grad()
def start_soft_tokens(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, ids: tuple[int, ...], has_new_template: bool
) -> None:
    """They start as the words of a plain instruction. The head is untied, or the model would learn to say them."""
    table, head = model.get_input_embeddings().weight, model.get_output_embeddings()
    head.weight = nn.Parameter(head.weight.clone())
    head.weight[list(ids)] = head.weight.mean(0)
    ends = [end_of_text(model), tokenizer.eos_token_id]
    if has_new_template and None not in ends:  # a frozen head cannot learn to end a turn, but it can end a text
        head.weight[ends] = head.weight[ends[::-1]]
    model.config.tie_word_embeddings, model.all_tied_weights_keys = False, {}
    words = tokenizer.encode(STARTING_TEXT, add_special_tokens=False)
    table[list(ids)] = table[(words * len(ids))[: len(ids)]]
