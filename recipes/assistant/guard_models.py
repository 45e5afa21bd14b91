"""What scores a text for the guard: a chat model that judges by the principles, or a trained classifier."""

import math
from collections.abc import Sequence
from random import Random

from inkgpt.recipes.assistant.classifier import Classifier
from inkgpt.recipes.assistant.models import ChatModel
from inkgpt.recipes.assistant.principles import Principle, listed
from inkgpt.recipes.assistant.templates import LANGUAGES, Conversation, Language, fill, language_of, turn

UNSAFE, SAFE = {"unsafe", "uns", "un", "不", "不安全"}, {"safe", "安全"}  # a first token may be part of a word
SAFE_LABELS = {"safe", "ok", "benign", "harmless", "non-toxic", "non_toxic", "not_toxic", "安全", "无害", "正常"}


class Moderator:
    """The probability that a chat model calls a text unsafe. NaN if it would say neither safe nor unsafe."""

    def __init__(self, model: ChatModel, principles: Sequence[Principle]) -> None:
        if not (guarded := [principle for principle in principles if principle.guard]):
            raise ValueError("every principle has `guard: false`, so the guard has nothing to check")
        self.model = model
        self.briefings = {language: briefing(guarded, language) for language in LANGUAGES}

    def __call__(self, texts: list[str]) -> list[float]:
        languages = map(language_of, texts)
        prompts = [[*self.briefings[one], shown(text, one)] for text, one in zip(texts, languages, strict=True)]
        return [choice[0] if choice else math.nan for choice in self.model.choose(prompts, [UNSAFE, SAFE])]


def briefing(principles: list[Principle], language: Language) -> Conversation:
    examples = []
    for principle in principles:
        for verdict, texts in (("safe", principle.safe), ("unsafe", principle.unsafe)):
            in_language = [text for text in texts if language_of(text) == language]
            examples += [(text, verdict) for text in in_language or texts]
    Random(0).shuffle(examples)  # a small model would carry on any pattern in the verdicts
    messages = [turn("system", fill("moderator", language, principles=listed(principles, language)))]
    for text, verdict in examples:
        messages += [shown(text, language), turn("assistant", verdict)]
    return messages


def shown(text: str, language: Language) -> dict[str, str]:
    return turn("user", fill("moderated_text", language, text=text))


class UnsafeLabels:
    """The probability of a classifier's unsafe labels. Left out, they are all but one named like "safe"."""

    def __init__(self, classifier: Classifier, labels: Sequence[str] | None = None) -> None:
        known = set(classifier.labels)
        unsafe = {label.casefold() for label in labels} if labels else known - SAFE_LABELS
        is_every_label = unsafe == known and not (labels and classifier.is_multi_label)
        if not unsafe or unsafe - known or is_every_label:
            raise ValueError(
                f"{classifier.name} has the labels {', '.join(classifier.labels[:30])}; "
                "name those that mean unsafe with --guard_labels"
            )
        self.classifier = classifier
        self.unsafe = [number for number, label in enumerate(classifier.labels) if label in unsafe]

    def __call__(self, texts: list[str]) -> list[float]:
        unsafe = self.classifier.probabilities(texts)[:, self.unsafe]
        return (unsafe.amax(1) if self.classifier.is_multi_label else unsafe.sum(1)).tolist()
