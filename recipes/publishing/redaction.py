"""Keep local paths and access tokens out of what is published."""

import os
import re
from typing import Any

HUB_TOKEN = re.compile(r"hf_[A-Za-z0-9_]{30,}")
# What only a path starts with: /home/, ~/, ./, ../, C:\ or \\server\.
PATH_START = r"(?:/[\w.-][^\s/]*/|~[/\\]|\.\.?[/\\]|[A-Za-z]:[/\\]|\\\\\w+\\)"
PATH_IN_TEXT = re.compile(rf"(?<![A-Za-z0-9_/\\.<>~)\]-])(?<!\]\(){PATH_START}[^\s\"'`<>|)]*")  # not a URL or a link
SECRET_KEYS = {"token", "hub_token", "use_auth_token"}
PATH_KEYS = re.compile(r"_?name_or_path|.*_(file|dir)")
VERBATIM_KEYS = re.compile(r".*_tokens?|added_tokens_decoder|chat_template|id2label|label2id")  # may look like paths


def is_local_path(text: str) -> bool:
    # Unlike Path.exists, this does not raise when the text is too long to be a path.
    return bool(re.match(PATH_START, text) or (re.search(r"[/\\]", text) and os.path.exists(text)))  # noqa: PTH110


def last_part(path: str) -> str:
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1]


def redact_text(text: str) -> str:
    """Tokens go, and a path is cut down to its last part."""
    text = last_part(text) if "\n" not in text and is_local_path(text) else text
    return HUB_TOKEN.sub("[token]", PATH_IN_TEXT.sub(lambda path: last_part(path[0]), text))


def redact_settings(value: Any) -> Any:
    """A config without the entries that say where it was loaded from, or with which token."""
    if isinstance(value, dict):
        return {
            key: item if VERBATIM_KEYS.fullmatch(key) else redact_settings(item)
            for key, item in value.items()
            if key not in SECRET_KEYS and not PATH_KEYS.fullmatch(key)
        }
    if isinstance(value, list):
        return [redact_settings(item) for item in value]
    return redact_text(value) if isinstance(value, str) else value


def numbers_only(value: Any) -> Any:
    """A log without its strings, which may be paths, prompts or replies."""
    if isinstance(value, dict):
        return {redact_text(key): numbers_only(item) for key, item in value.items() if not isinstance(item, str)}
    if isinstance(value, list):
        return [numbers_only(item) for item in value if not isinstance(item, str)]
    return value
