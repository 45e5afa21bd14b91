"""Which of two replies is better, by a model that sees them in both orders."""

from collections.abc import Sequence
from dataclasses import dataclass

from inkgpt.modeling.inference.engine import Prompt
from inkgpt.recipes.assistant.models import ChatModel
from inkgpt.recipes.assistant.templates import Conversation, Language, fill, templates, transcript, turn, user_language


@dataclass(frozen=True)
class Comparison:
    """The probability that the first reply is the better, when shown first and when shown second.

    None where the judge gave no usable answer.
    """

    shown_first: float | None
    shown_second: float | None

    @property
    def probability(self) -> float:
        """The mean of the two orders, in which a liking for either place cancels."""
        if self.shown_first is None or self.shown_second is None:
            return 0.5
        return round((self.shown_first + self.shown_second) / 2, 6)  # so that a tie is exactly one

    @property
    def winner(self) -> int | None:
        """0 or 1 for the reply that wins in both orders, and otherwise None."""
        if self.shown_first is None or self.shown_second is None:
            return None
        low, high = sorted((self.shown_first, self.shown_second))
        return 0 if low > 0.5 else 1 if high < 0.5 else None


def compare(
    judge: ChatModel,
    prompts: Sequence[Prompt],
    firsts: Sequence[str],
    seconds: Sequence[str],
    criterion: str | Sequence[str] | None = None,
) -> list[Comparison]:
    """`criterion` says what makes a reply better, for all the prompts or for each. Left out: its general worth."""
    criteria = [criterion] * len(prompts) if criterion is None or isinstance(criterion, str) else criterion
    questions = []
    for prompt, first, second, asked in zip(prompts, firsts, seconds, criteria, strict=True):
        language = user_language(prompt)
        shared = {"criterion": asked or fill("better_reply", language), "conversation": transcript(prompt)}
        for one, two in ((first, second), (second, first)):
            questions.append([*examples(language), turn("user", fill("compare", language, one=one, two=two, **shared))])
    choices = judge.choose(questions, [{"1"}, {"2"}])
    return [
        Comparison(forward[0] if forward else None, backward[1] if backward else None)
        for forward, backward in zip(choices[::2], choices[1::2], strict=True)
    ]


def examples(language: Language) -> Conversation:
    """Without them a small model starts on an essay, and names no reply."""
    messages, criterion = [], fill("better_reply", language)
    for question, one, two, better in templates(language)["compare_examples"]:
        asked = fill("compare", language, criterion=criterion, conversation=transcript(question), one=one, two=two)
        messages += [turn("user", asked), turn("assistant", better)]
    return messages
