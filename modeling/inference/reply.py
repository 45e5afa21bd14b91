"""One reply in progress: its tokens, its own settings and random numbers, and whether it has ended."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple

from inkgpt.modeling.inference.settings import Settings


class Logprobs(NamedTuple):
    """At one place in a reply: the model's own log-probabilities, before any penalty or temperature."""

    chosen: float
    likeliest: list[tuple[int, float]]


@dataclass(eq=False)
class Reply:
    prompt: list[int]
    limit: int
    stop_ids: Collection[int]
    random: Random  # its own, so that the reply does not depend on its neighbours in the batch
    settings: Settings = field(default_factory=Settings)
    has_stop_string: Callable[[], bool] | None = None
    top_logprobs: int | None = None  # how many rivals to note beside each token; None notes nothing
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    cached: int = 0  # how many tokens have their keys and values in the cache
    stopped: bool = False  # by a stop token or string, and not by the limit
    done: bool = False  # any thread may set it, to cancel the reply

    def __len__(self) -> int:
        return len(self.prompt) + len(self.tokens)

    @property
    def first_uncached(self) -> int:
        return (
            self.prompt[self.cached] if self.cached < len(self.prompt) else self.tokens[self.cached - len(self.prompt)]
        )

    @property
    def needs_prefill(self) -> bool:
        """Its prompt is not yet in the cache, or it was preempted and must be read again."""
        return not self.tokens or self.cached < len(self) - 1

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.stopped = token in self.stop_ids or bool(self.has_stop_string and self.has_stop_string())
        if self.stopped or len(self.tokens) == self.limit:
            self.done = True
