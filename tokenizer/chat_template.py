"""Make a tokenizer ready for conversations."""

from importlib.resources import files

from transformers import PreTrainedTokenizerBase

from inkgpt.tokenizer.rendering import leading_ids

START_OF_TURN = "<|im_start|>"
END_OF_TURN = "<|im_end|>"
PADDING = "<|pad|>"


def ensure_chat_template(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Keep the tokenizer's own template, or give it ours. Returns the ids whose embeddings have yet to be trained.

    The tokenizer may grow, so the caller resizes the model's embeddings to `len(tokenizer)`.
    """
    tokenizer.sanitize_control_tokens = True  # saved with the tokenizer, so `pipeline` is safe too
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if tokenizer.chat_template:
        return []

    template = files(__package__).joinpath("chat_template.jinja").read_text(encoding="utf-8")
    tokenizer.chat_template = ("{{- bos_token }}\n" if leading_ids(tokenizer) else "") + template
    tokenizer.add_special_tokens(
        {"extra_special_tokens": [START_OF_TURN], "eos_token": END_OF_TURN}, replace_extra_special_tokens=False
    )
    if tokenizer.pad_token in (None, END_OF_TURN):
        tokenizer.add_special_tokens({"pad_token": PADDING})
    return tokenizer.convert_tokens_to_ids([START_OF_TURN, END_OF_TURN])
