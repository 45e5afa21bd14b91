"""The one place where a conversation or a prompt becomes ids."""

from contextlib import suppress

from transformers import GenerationConfig, PreTrainedTokenizerBase

from inkgpt.tokenizer.answers import answer_markers
from inkgpt.tokenizer.rendering import Messages, Tools, leading_ids, render_ids

IGNORE_INDEX = -100


def encode_chat(tokenizer: PreTrainedTokenizerBase, messages: Messages, tools: Tools = None) -> dict[str, list[int]]:
    """`input_ids`, and unshifted `labels` that keep only the assistant's answers and their end-of-turn tokens."""
    ids = render_ids(tokenizer, messages, tools)
    labels = [IGNORE_INDEX] * len(ids)
    count = sum(message.get("role") == "assistant" for message in messages)
    for answer in answer_markers(tokenizer).locate(ids, count):
        labels[answer] = ids[answer]
    return {"input_ids": ids, "labels": labels}


def encode_prompt(tokenizer: PreTrainedTokenizerBase, prompt: str | Messages, tools: Tools = None) -> list[int]:
    """The ids that a model continues: plain text as it stands, or messages up to where the answer starts."""
    if not isinstance(prompt, str):
        return render_ids(tokenizer, prompt, tools, add_generation_prompt=True)
    text_ids = tokenizer.encode(prompt, add_special_tokens=False, split_special_tokens=True, verbose=False)
    if ids := leading_ids(tokenizer) + text_ids:
        return ids
    # A model needs one token to start from. GPT-1 has only the last of these.
    for token in (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id):
        if token is not None:
            return [token]
    raise ValueError("the prompt is empty, and this tokenizer has no special token to start from")


def stop_token_ids(tokenizer: PreTrainedTokenizerBase, generation_config: GenerationConfig | None = None) -> list[int]:
    """Every token that ends a reply, the template's end of turn first."""
    end_ids: list[int] = []
    with suppress(ValueError):  # without a template whose answers can be found, a model still stops at eos
        end_ids = answer_markers(tokenizer).end_ids
    configured = generation_config.eos_token_id if generation_config else None
    stops = [*end_ids, tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
    return [token for token in dict.fromkeys(stops) if token is not None]
