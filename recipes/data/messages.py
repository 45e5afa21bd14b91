"""Conversations in any of the usual spellings, as lists of {"role", "content"}."""

import datetime
import json
import os
import re
from decimal import Decimal
from typing import Any

from inkgpt.recipes.data.json_files import parse_json

Message = dict[str, Any]

_ROLE_NAMES = {
    "system": "system developer 系统",
    "user": "user human prompter 用户",
    "assistant": "assistant gpt chatgpt bot model ai bing bard function_call 助手",
    "tool": "tool function observation function_response ipython",
}
_ROLE_OF = {name: role for role, names in _ROLE_NAMES.items() for name in names.split()}
_TEXT_PARTS = ("text", "input_text", "output_text")
_HUMAN, _ASSISTANT = "\n\nHuman:", "\n\nAssistant:"
_SPEAKER = re.compile(r"\n\n(Human|Assistant):")


class UnusableRow(Exception):
    """The row is well formed, but there is nothing to learn from it."""


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float | Decimal | datetime.date | datetime.time):
        return str(value)
    raise ValueError(f"the {what} should be text, but is a {type(value).__name__}: {str(value)[:60]}")


def as_list(value: Any, what: str) -> list[Any]:
    """A list, also from a cell that holds one as JSON."""
    if isinstance(value, str):
        value = parse_json(value, f"the {what}") if value.strip() else None
    if value is not None and not isinstance(value, list):
        raise ValueError(f"the {what} should be a list, but is a {type(value).__name__}: {str(value)[:60]}")
    return value or []


def json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=lambda x: float(x) if isinstance(x, Decimal) else str(x))


def as_messages(value: Any) -> list[Message]:
    """OpenAI or ShareGPT messages, or one such message."""
    return [_as_message(turn) for turn in ([value] if isinstance(value, dict) else as_list(value, "conversation"))]


def _as_message(turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise ValueError(f"a message should have a role and content, but is {str(turn)[:60]!r}")
    turn = {key.lower(): value for key, value in turn.items()}
    speaker = str(turn.get("role") or turn.get("from")).strip().lower()
    if speaker not in _ROLE_OF:
        found = f"the role {speaker!r}" if speaker != "none" else f"no role, only {', '.join(turn)}"
        raise ValueError(f"a message has {found}; the roles are {', '.join(_ROLE_NAMES)}")
    if turn.get("weight") == 0:
        raise ValueError(
            "a message has weight 0, but every assistant turn is trained on; remove the turn or the weight"
        )
    keys = [key for key in ("content", "value", "text") if key in turn]
    content = _content(next((turn[key] for key in keys if turn[key] is not None), None))
    calls = turn.get("tool_calls") or turn.get("function_call")
    if speaker == "function_call":  # ShareGPT puts the call in the text
        calls, content = content, ""
    if not keys and not calls:
        raise ValueError(f"a message has no content, only {', '.join(turn)}")

    message: Message = {"role": _ROLE_OF[speaker], "content": content}
    if calls:
        calls = parse_json(calls, "a tool call") if isinstance(calls, str) else calls
        message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    for key in ("name", "tool_call_id") if message["role"] == "tool" else ("reasoning_content",):
        if turn.get(key):
            message[key] = as_text(turn[key], key)
    return message


def _content(value: Any) -> str:
    if not isinstance(value, list):
        return json_text(value) if isinstance(value, dict) else as_text(value, "content of a message")
    texts = []
    for part in value:
        if isinstance(part, dict):
            if part.get("type", "text") not in _TEXT_PARTS:
                raise UnusableRow(f"a message holds {part['type']} content, and only text is supported")
            part = part.get("text")
        texts.append(as_text(part, "content of a message"))
    return "".join(texts)


def _tool_call(call: Any) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise ValueError(f"a tool call has no function name: {str(call)[:60]}")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = parse_json(arguments, "a tool call's arguments")
    # Arguments stay JSON text, as OpenAI writes them: `datasets` would decode 0.3 as 0.30000000000000004.
    function = {"name": as_text(function["name"], "function name"), "arguments": json_text(arguments)}
    return {"type": "function", "function": function} | ({"id": str(call["id"])} if call.get("id") else {})


def is_transcript(value: Any) -> bool:
    """Whether this is the text of a dialogue in the style of Anthropic's hh-rlhf."""
    return isinstance(value, str) and value.lstrip().startswith("Human:") and _ASSISTANT in value


def parse_transcript(text: str) -> list[Message]:
    _, *pieces = _SPEAKER.split("\n\n" + text.lstrip())
    messages: list[Message] = []
    for speaker, said in zip(pieces[::2], pieces[1::2], strict=True):
        role = _ROLE_OF[speaker.lower()]
        if messages and messages[-1]["role"] == role:  # the marker was part of what was said
            messages[-1]["content"] += f"\n\n{speaker}:{said}"
        else:
            messages.append({"role": role, "content": said})
    return [message | {"content": message["content"].strip()} for message in messages]


def split_transcripts(chosen: str, rejected: str) -> tuple[list[Message], str, str]:
    """The shared turns and the two replies. A reply may itself hold "Assistant:", so the last marker is no guide."""
    chosen, rejected = "\n\n" + chosen.lstrip(), "\n\n" + rejected.lstrip()
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (characters are what is meant)
    end = shared.find(_ASSISTANT, shared.rfind(_HUMAN))
    if end < 0:
        raise UnusableRow("chosen and rejected answer different prompts")
    start = end + len(_ASSISTANT)
    return parse_transcript(shared[:end]), chosen[start:].strip(), rejected[start:].strip()
