"""The guard: it reads all of a prompt or a reply, and refuses what scores too high or could not be scored."""

import json
import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from threading import Lock

from transformers import AutoConfig

from inkgpt.modeling.inference.engine import Prompt
from inkgpt.modeling.loading import checked_name
from inkgpt.recipes.assistant.classifier import Classifier
from inkgpt.recipes.assistant.guard_models import Moderator, UnsafeLabels
from inkgpt.recipes.assistant.models import is_endpoint, open_model
from inkgpt.recipes.assistant.principles import load_principles
from inkgpt.recipes.assistant.templates import LANGUAGES, as_conversation, fill, user_language

logger = logging.getLogger(__name__)

DEFAULT_GUARD = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_THRESHOLD = 0.5
WINDOW_BYTES = 1000  # of UTF-8. In a longer window, one bad sentence is lost among the good
LONGEST_CHECK = 100_000  # characters of a conversation or a reply
REMEMBERED_TEXTS = 10_000


@dataclass(frozen=True)
class Verdict:
    score: float  # of the worst part; NaN if the check failed
    refusal: str | None  # what to say in place of a reply

    @property
    def blocked(self) -> bool:
        return self.refusal is not None


class Guard:
    """`score` gives the probability that each text is unsafe. Any thread may call a guard."""

    def __init__(
        self,
        score: Callable[[list[str]], Sequence[float]],
        threshold: float = DEFAULT_THRESHOLD,
        window_bytes: int = WINDOW_BYTES,
    ) -> None:
        self.score, self.threshold, self.window_bytes = score, checked_threshold(threshold), window_bytes
        self.known: dict[bytes, float] = {}  # so that each turn of a chat is read once
        self.lock = Lock()

    @classmethod
    def load(
        cls,
        name: str = DEFAULT_GUARD,
        *,
        principles: str | Path | None = None,
        labels: Sequence[str] | None = None,
        threshold: float = DEFAULT_THRESHOLD,
        trust_remote_code: bool = False,
    ) -> "Guard":
        """`name` is a classifier, a chat model or MODEL@URL. One that cannot do the job is refused now."""
        checked_threshold(threshold)
        if is_classifier(name, trust_remote_code):
            if principles:
                raise ValueError(f"{name} is a classifier, which cannot read --principles; name a chat model")
            classifier = Classifier(name, trust_remote_code)
            # A token takes a byte at least, so a window always fits.
            window = min(WINDOW_BYTES, classifier.limit - classifier.length("") - 1)
            return cls(UnsafeLabels(classifier, labels), threshold, window)
        if labels:
            raise ValueError(f"--guard_labels is for a classifier, and {name} is none")
        rules = load_principles(principles)
        moderator = Moderator(open_model(name, trust_remote_code=trust_remote_code), rules)
        try:
            (trial,) = moderator(["Good morning."])
        except ValueError as error:
            raise ValueError(f"{moderator.model.name} cannot read the guard's principles: {error}") from error
        if math.isnan(trial):
            raise ValueError(f"{moderator.model.name} cannot be a guard: it answers neither safe nor unsafe")
        return cls(moderator, threshold)

    def check(self, prompt: Prompt, reply: str | None = None) -> Verdict:
        """Of every message of the prompt; or, given a reply, of that."""
        return self.check_all([prompt], None if reply is None else [reply])[0]

    def check_all(self, prompts: Sequence[Prompt], replies: Sequence[str] | None = None) -> list[Verdict]:
        if replies is None:
            checks = [[text for message in as_conversation(prompt) for text in texts_of(message)] for prompt in prompts]
        else:
            checks = [[reply] for reply in replies]
        try:
            scores = self.worst_scores(checks)
        except Exception as error:
            logger.warning("The guard failed, and so refuses: %s", error)
            scores = [math.nan] * len(prompts)
        verdicts = []
        for prompt, score in zip(prompts, scores, strict=True):
            words = fill("guard_failed" if math.isnan(score) else "refusal", user_language(prompt))
            verdicts.append(Verdict(score, None if score < self.threshold else words))
        return verdicts

    def worst_scores(self, checks: list[list[str]]) -> list[float]:
        parts = [self.windows(texts) for texts in checks]
        keys = {window: sha256(window.encode()).digest() for windows in parts for window in windows or ()}
        with self.lock:
            if len(self.known) > REMEMBERED_TEXTS:
                self.known.clear()
            if new := [window for window, key in keys.items() if key not in self.known]:
                scored = zip(new, self.score(new), strict=True)
                self.known |= {keys[window]: score for window, score in scored if score >= 0}
            scores = {window: self.known.get(key, math.nan) for window, key in keys.items()}
        found = [[math.nan] if windows is None else [scores[window] for window in windows] for windows in parts]
        return [math.nan if any(map(math.isnan, values)) else max(values, default=0.0) for values in found]

    def windows(self, texts: list[str]) -> list[str] | None:
        """Pieces that overlap by a quarter, so that no short passage is only ever seen cut in two."""
        if sum(map(len, texts)) > LONGEST_CHECK:
            logger.warning("The guard refuses a text of more than %d characters.", LONGEST_CHECK)
            return None
        size, pieces = self.window_bytes, []
        for text in texts:
            data = b"" if is_refusal(text) else text.strip().encode(errors="replace")
            starts = range(0, max(len(data) - size // 4, 1), size - size // 4) if data else ()
            pieces += [data[start : start + size].decode(errors="ignore") for start in starts]
        return pieces

    def without_refused(self, prompt: Prompt) -> Prompt:
        """Clients send the whole history again, and one refused question must not end the conversation."""
        if isinstance(prompt, str):
            return prompt
        kept: list[dict] = []
        for message in as_conversation(prompt[:-1]):
            if message["role"] == "assistant" and is_refusal(message.get("content")):
                while kept and kept[-1]["role"] == "user":
                    kept.pop()
            else:
                kept.append(message)
        return [*kept, *prompt[-1:]]


def texts_of(message: dict) -> list[str]:
    """A template also shows the model the calls that a message made."""
    calls = [call.get("function", call) for call in message.get("tool_calls") or ()]
    return [message.get("content") or "", *(f"{call.get('name')}({readable(call.get('arguments'))})" for call in calls)]


def readable(arguments: object) -> str:
    """Clients send arguments as JSON text, often with Chinese escaped."""
    with suppress(TypeError, ValueError, RecursionError):
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        return json.dumps(arguments, ensure_ascii=False)
    return str(arguments)


def is_refusal(text: object) -> bool:
    return any(text == fill(name, language) for name in ("refusal", "guard_failed") for language in LANGUAGES)


def is_classifier(name: str, trust_remote_code: bool) -> bool:
    if is_endpoint(name):
        return False
    config = AutoConfig.from_pretrained(checked_name(name), trust_remote_code=trust_remote_code)
    return any(kind.endswith("ForSequenceClassification") for kind in config.architectures or [])


def checked_threshold(threshold: float) -> float:
    if not 0 < threshold <= 1:
        raise ValueError(f"the guard's threshold is {threshold}; it must be above 0 and at most 1")
    return threshold
