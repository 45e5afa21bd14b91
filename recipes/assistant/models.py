"""One interface over a local model and any OpenAI-compatible endpoint."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from inkgpt.modeling.inference.engine import Prompt, is_one_prompt
from inkgpt.recipes.assistant.templates import Conversation, as_conversation
from inkgpt.recipes.extras import require_extra
from inkgpt.recipes.publishing.redaction import redact_text

LIKELIEST_TOKENS = 20  # the most that OpenAI's API gives
LEAST_WEIGHT_OF_AN_ANSWER = 0.5
YES, NO = {"yes", "是", "是的"}, {"no", "否", "不", "不是"}


@dataclass
class Usage:
    calls: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0

    def add(self, prompt_tokens: int, completion_tokens: int) -> None:
        self.calls += 1
        self.prompt_tokens += prompt_tokens
        self.completion_tokens += completion_tokens


@dataclass(frozen=True)
class Completion:
    text: str
    finished: bool = True  # False if it was cut short


class ChatModel(ABC):
    """A prompt that the model cannot take raises ValueError, and a model that cannot be reached OSError."""

    def __init__(self, name: str) -> None:
        self.name = name  # fit to publish: no key, address or local path
        self.usage = Usage()

    @abstractmethod
    def complete(self, conversations: Sequence[Conversation], **sampling: Any) -> list[Completion]:
        """`num_return_sequences` replies to each in a row. `sampling` has the engine's names."""

    @abstractmethod
    def openings(self, conversations: Sequence[Conversation]) -> list[list[tuple[str, float]]]:
        """The likeliest ways for each reply to begin, with their probabilities."""

    def generate(self, prompts: str | Sequence[Prompt], **sampling: Any) -> list[str]:
        """Like `Engine.generate`, but a string is a user's message."""
        return [completion.text for completion in self.complete(conversations_of(prompts), **sampling)]

    def choose(self, prompts: Sequence[Prompt], options: Sequence[Collection[str]]) -> list[list[float] | None]:
        """For each prompt, the probability of each option, or None if the model would rather say something else.

        An option is the lower-case words that mean it, such as {"yes", "是"}.
        """
        chosen = []
        for openings in self.openings(conversations_of(prompts)):
            weights = [sum(weight for text, weight in openings if first_word(text) in words) for words in options]
            total = sum(weights)
            chosen.append([weight / total for weight in weights] if total >= LEAST_WEIGHT_OF_AN_ANSWER else None)
        return chosen


def conversations_of(prompts: str | Sequence[Prompt]) -> list[Conversation]:
    listed: Sequence[Any] = [prompts] if is_one_prompt(prompts) else prompts
    return [as_conversation(prompt) for prompt in listed]


def first_word(text: str) -> str:
    found = re.search(r"[^\W_]+", text)
    return found[0].casefold() if found else ""


def is_endpoint(name: str) -> bool:
    return "://" in name


def public_name(name: str) -> str:
    """Without an endpoint's address or a folder's path."""
    return name.partition("://")[0].rpartition("@")[0] if is_endpoint(name) else redact_text(name)


def open_model(name: str, **engine_options: Any) -> ChatModel:
    """A folder, a Hub id, or MODEL@URL. An endpoint has no use for `engine_options`."""
    if is_endpoint(name):
        require_extra("endpoint", "openai")
        from inkgpt.recipes.assistant.endpoint import Endpoint

        return Endpoint.parse(name)
    from inkgpt.modeling.inference import Engine
    from inkgpt.recipes.assistant.local_model import LocalModel

    return LocalModel(Engine(name, **engine_options))
