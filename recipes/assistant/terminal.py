"""A conversation in the terminal."""

import asyncio
import io
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import aclosing, suppress

from inkgpt.modeling.inference.scheduler import GenerationFailed
from inkgpt.recipes.assistant.conversation import Conversation
from inkgpt.recipes.assistant.responder import Responder

logger = logging.getLogger(__name__)

HELP = "/reset starts again, and /exit or Ctrl-D leaves. Ctrl-C stops a reply. A line that ends in \\ goes on."
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would obey them


def converse(responder: Responder) -> None:
    logger.info(HELP)
    conversation = Conversation()
    for asked in typed_messages():
        if asked == "/exit":
            return
        if asked == "/reset":
            conversation = Conversation()
            continue
        try:
            asyncio.run(print_reply(conversation, asked, responder))
        except KeyboardInterrupt:
            print()
        except (ValueError, GenerationFailed) as error:
            logger.error("error: %s", error)


def typed_messages() -> Iterator[str]:
    if is_terminal := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 (gives `input` line editing, where it exists)
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8" if is_terminal else "utf-8-sig", errors="strict")
    lines: list[str] = []
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            line = input(("... " if lines else "> ") if is_terminal else "").rstrip("\r")
            lines.append(line.removesuffix("\\"))
            if not line.endswith("\\"):
                if message := "\n".join(lines).strip():
                    yield message
                lines = []
    if not is_terminal and (message := "\n".join(lines).strip()):  # the input's last line ended in a backslash
        yield message


async def print_reply(conversation: Conversation, asked: str, responder: Responder) -> None:
    async with aclosing(conversation.ask(asked, responder)) as reply:
        async for text in reply:
            print(CONTROL_CHARACTERS.sub("", text), end="", flush=True)
    print(flush=True)
    for note in conversation.exchanges[-1].notes:
        print(f"  {CONTROL_CHARACTERS.sub('', note)}", flush=True)
