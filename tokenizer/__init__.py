"""Text and conversations to token ids."""

from inkgpt.tokenizer.chat_template import ensure_chat_template
from inkgpt.tokenizer.encoding import IGNORE_INDEX, encode_chat, encode_prompt, stop_token_ids
from inkgpt.tokenizer.rendering import Messages, Tools

__all__ = [
    "IGNORE_INDEX",
    "Messages",
    "Tools",
    "encode_chat",
    "encode_prompt",
    "ensure_chat_template",
    "stop_token_ids",
]
