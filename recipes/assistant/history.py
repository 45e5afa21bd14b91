"""Shorten a conversation by whole turns, until it leaves room for a reply."""

from bisect import bisect_left
from collections.abc import Callable

from inkgpt.tokenizer import Messages


def trimmed(messages: Messages, fits: Callable[[Messages], bool]) -> Messages:
    """The system message, and the most recent turns that fit. The last turn stays, whether it fits or not."""
    starts = [place for place, message in enumerate(messages) if message["role"] == "user"]

    def from_turn(start: int) -> Messages:
        return [*messages[: starts[0]], *messages[start:]]

    return from_turn(starts[bisect_left(starts[:-1], True, key=lambda start: fits(from_turn(start)))])
