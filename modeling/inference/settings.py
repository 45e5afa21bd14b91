"""The generation settings that the engine supports, under the names of transformers' GenerationConfig."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from transformers import GenerationConfig

logger = logging.getLogger(__name__)

SAMPLING_FIELDS = ("temperature", "top_k", "top_p", "min_p")
COLDEST = 1e-30  # a lower temperature can round to 0 in float32
# Checkpoints carry these, and they have no bearing on the text.
INERT_FIELDS = {"bos_token_id", "pad_token_id", "use_cache", "cache_implementation", "transformers_version"}


@dataclass(frozen=True)
class Settings:
    max_new_tokens: int | Sequence[int] = 256  # for all prompts, or for each
    min_new_tokens: int = 0
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0  # these three are OpenAI's; the penalties count the reply and not the prompt
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    no_repeat_ngram_size: int = 0
    suppress_tokens: Sequence[int] = ()
    eos_token_id: Sequence[int] = ()
    stop_strings: Sequence[str] = ()
    num_return_sequences: int = 1
    seed: int | None = None

    def __post_init__(self) -> None:
        limits = self.max_new_tokens if isinstance(self.max_new_tokens, Sequence) else [self.max_new_tokens]
        rules = {
            "max_new_tokens": (all(is_whole(limit, 1) for limit in limits), "a whole number, at least 1"),
            "min_new_tokens": (is_whole(self.min_new_tokens, 0), "a whole number, at least 0"),
            "temperature": (0 <= self.temperature < math.inf, "at least 0"),
            "top_k": (is_whole(self.top_k, 0), "a whole number, at least 0"),
            "top_p": (0 < self.top_p <= 1, "above 0 and at most 1"),
            "min_p": (0 <= self.min_p <= 1, "between 0 and 1"),
            "repetition_penalty": (0 < self.repetition_penalty < math.inf, "above 0"),
            "frequency_penalty": (math.isfinite(self.frequency_penalty), "a finite number"),
            "presence_penalty": (math.isfinite(self.presence_penalty), "a finite number"),
            "logit_bias": (all(map(math.isfinite, self.logit_bias.values())), "finite numbers, by token id"),
            "no_repeat_ngram_size": (is_whole(self.no_repeat_ngram_size, 0), "a whole number, at least 0"),
            "stop_strings": (all(isinstance(stop, str) and stop for stop in self.stop_strings), "non-empty strings"),
            "num_return_sequences": (is_whole(self.num_return_sequences, 1), "a whole number, at least 1"),
        }
        faults = [
            f"{name} is {getattr(self, name)!r}; it must be {rule}" for name, (ok, rule) in rules.items() if not ok
        ]
        if faults:
            raise ValueError(". ".join(faults))

    @classmethod
    def of(cls, asked: dict[str, Any], defaults: dict[str, Any]) -> "Settings":
        """Lay the caller's fields over `defaults`. Asking for a way to sample turns sampling on."""
        asked = {name: value for name, value in asked.items() if value is not None and name not in INERT_FIELDS}
        if unknown := sorted(asked.keys() - SUPPORTED):
            raise ValueError(f"the engine does not support {', '.join(unknown)}; it takes {', '.join(SUPPORTED)}")
        chosen: dict[str, Any] = defaults | ({"do_sample": True} if asked.keys() & SAMPLING_FIELDS else {}) | asked
        for name in ("eos_token_id", "stop_strings"):
            if isinstance(chosen.get(name), int | str):
                chosen[name] = [chosen[name]]
        return cls(**chosen)

    @property
    def greedy(self) -> bool:
        return not self.do_sample or self.temperature < COLDEST


SUPPORTED = [item.name for item in fields(Settings)]


def is_whole(value: Any, least: int) -> bool:
    return isinstance(value, int) and value >= least


def checkpoint_defaults(config: GenerationConfig) -> dict[str, Any]:
    stored = {name: value for name, value in config.to_diff_dict().items() if value is not None}
    unused = [
        name
        for name in stored.keys() - SUPPORTED - INERT_FIELDS - {"max_length"}
        if stored[name] and not name.startswith(("_", "output_"))
    ]
    if unused:
        logger.warning("the engine does not support these settings of the checkpoint: %s", ", ".join(sorted(unused)))
    return {name: value for name, value in stored.items() if name in SUPPORTED}
