"""What a tokenizer puts around text: its chat template, or its BOS token."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]] | str | None  # a string is the list as JSON, as datasets hold it


def leading_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The BOS token if the tokenizer starts plain text with it, as Llama's does and GPT-2's does not."""
    return [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id]


def render_ids(
    tokenizer: PreTrainedTokenizerBase, messages: Messages, tools: Tools = None, *, add_generation_prompt: bool = False
) -> list[int]:
    """The chat template's ids. Every control token among them is the template's own, never a message's."""
    if not tokenizer.chat_template:
        raise ValueError("this model has no chat template: give it plain text, or fine-tune it with `inkgpt sft`")
    tools = (json.loads(tools) if isinstance(tools, str) else tools) or None  # Llama 3 announces an empty list too
    messages = [_with_parsed_arguments(message) for message in messages]
    template = tokenizer.get_chat_template(tools=tools)
    if tools and "tools" not in template:
        raise ValueError("the conversation has tools, which this model's chat template would leave out")
    if any(message.get("tool_calls") for message in messages) and "tool_calls" not in template:
        raise ValueError("the conversation has tool calls, which this model's chat template would leave out")
    _refuse_control_tokens_in_keys(tokenizer, [tools, *(list(message.values()) for message in messages)])
    try:
        return tokenizer.apply_chat_template(
            messages,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            sanitize_control_tokens=True,
            return_dict=False,
        )
    except (TemplateError, TypeError) as error:
        raise ValueError(f"the chat template cannot write this conversation: {error}") from error


def _with_parsed_arguments(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """OpenAI's format holds a call's arguments as JSON text, which templates would encode a second time."""

    def parsed(call: Mapping[str, Any]) -> Mapping[str, Any]:
        if "function" in call:
            return {**call, "function": parsed(call["function"])}
        with suppress(KeyError, TypeError, ValueError):  # absent, already parsed, or not JSON
            return {**call, "arguments": json.loads(call["arguments"])}
        return call

    calls = message.get("tool_calls")
    return {**message, "tool_calls": [parsed(call) for call in calls]} if calls else message


def _refuse_control_tokens_in_keys(tokenizer: PreTrainedTokenizerBase, values: Any) -> None:
    """transformers sanitizes values only, and the name of a tool's argument is a key."""
    if names := "\0".join(_keys(values)):
        for token in tokenizer.added_tokens_decoder.values():
            if token.special and token.content in names:
                raise ValueError(f"a field name in a tool or a tool call holds the control token {token.content}")


def _keys(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        yield from map(str, value)
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _keys(item)
