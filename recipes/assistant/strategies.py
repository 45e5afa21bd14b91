"""Ways to prompt a model. Each answers many questions at once, so that a local model's batches stay full."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, TypeVar

from inkgpt.modeling.inference.engine import Prompt
from inkgpt.recipes.assistant.models import ChatModel, conversations_of
from inkgpt.recipes.assistant.templates import Conversation, as_conversation, fill, turn, user_language
from inkgpt.recipes.training import checkable

T = TypeVar("T")
Reward = Callable[[list[Conversation], list[str]], Sequence[float]]

VARIED_TEMPERATURE = 0.7


@dataclass(frozen=True)
class Answer:
    text: str
    trace: tuple[str, ...] = ()  # the candidates, thoughts or calls that led to it

    @property
    def final(self) -> str:
        return final_answer(self.text)


def states_answer(text: str) -> bool:
    return checkable.marked_answer(text)[1]


def final_answer(text: str) -> str:
    """The stated answer, or else the last line, in a form in which "$1,200.00" equals "1200 元"."""
    stated = states_answer(text)
    line = checkable.final_answer(text if stated else text.strip().rpartition("\n")[2])
    is_a_number = not stated or len(checkable.NUMBER.findall(line.rpartition("=")[2])) == 1
    if is_a_number and (number := checkable.last_number(line)) is not None:
        decimal = Decimal(number.numerator) / number.denominator
        return f"{decimal:f}" if decimal == number else str(number)
    return checkable.normalised(line)


class Strategy(ABC):
    def answer(self, model: ChatModel, questions: str | Sequence[Prompt], **sampling: Any) -> list[Answer]:
        """A question is a string, or a conversation that ends with one. `sampling` has the engine's names."""
        conversations = conversations_of(questions)
        sampling = {name: value for name, value in sampling.items() if value is not None}
        if sampling.pop("num_return_sequences", 1) != 1:
            raise ValueError("a strategy gives one answer to a question, so num_return_sequences must be 1")
        return self.run(model, conversations, sampling)

    @abstractmethod
    def run(self, model: ChatModel, questions: list[Conversation], sampling: dict[str, Any]) -> list[Answer]: ...


@dataclass
class ZeroShot(Strategy):
    def run(self, model: ChatModel, questions: list[Conversation], sampling: dict[str, Any]) -> list[Answer]:
        return [Answer(text) for text in model.generate(questions, **sampling)]


@dataclass
class FewShot(Strategy):
    examples: Sequence[tuple[str, str]]  # questions and their answers

    def __post_init__(self) -> None:
        require_counts(examples=len(self.examples))

    def run(self, model: ChatModel, questions: list[Conversation], sampling: dict[str, Any]) -> list[Answer]:
        shown = [one for asked, said in self.examples for one in (turn("user", asked), turn("assistant", said))]
        prompts = []
        for question in questions:
            start = int(question[0]["role"] == "system")
            prompts.append(question[:start] + shown + question[start:])
        return ZeroShot().run(model, prompts, sampling)


@dataclass
class ChainOfThought(Strategy):
    def run(self, model: ChatModel, questions: list[Conversation], sampling: dict[str, Any]) -> list[Answer]:
        return ZeroShot().run(model, [reworded(question, "chain_of_thought") for question in questions], sampling)


@dataclass
class SelfConsistency(Strategy):
    """Several chains of thought vote on the final answer. Of equals, the earliest wins."""

    samples: int = 5

    def __post_init__(self) -> None:
        require_counts(samples=self.samples)

    def run(self, model: ChatModel, questions: list[Conversation], sampling: dict[str, Any]) -> list[Answer]:
        prompts = [reworded(question, "chain_of_thought") for question in questions]
        answers = []
        for chains in sample(model, prompts, self.samples, sampling):
            finals = [final_answer(chain) for chain in chains]
            votes = Counter(filter(None, finals))
            winner = max(finals, key=votes.__getitem__)
            answers.append(Answer(chains[finals.index(winner)], tuple(chains)))
        return answers


@dataclass
class BestOfN(Strategy):
    reward: Reward  # conversations and their replies → a score for each
    samples: int = 5

    def __post_init__(self) -> None:
        require_counts(samples=self.samples)

    def run(self, model: ChatModel, questions: list[Conversation], sampling: dict[str, Any]) -> list[Answer]:
        answers = []
        for question, replies in zip(questions, sample(model, questions, self.samples, sampling), strict=True):
            scores = list(self.reward([question] * len(replies), replies))
            answers.append(Answer(replies[scores.index(max(scores))], tuple(replies)))
        return answers


def sample(model: ChatModel, prompts: list[Conversation], count: int, sampling: dict[str, Any]) -> list[list[str]]:
    sampling = {"temperature": VARIED_TEMPERATURE, "do_sample": True} | sampling
    if count > 1 and not (sampling["temperature"] and sampling["do_sample"]):
        raise ValueError("this strategy needs varied replies, so it must sample, at a temperature above 0")
    return in_groups(model.generate(prompts, num_return_sequences=count, **sampling), count)


def in_groups(items: list[T], size: int) -> list[list[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def reworded(question: Prompt, template: str) -> Conversation:
    *earlier, last = as_conversation(question)
    return [*earlier, last | {"content": fill(template, user_language(question), question=last["content"])}]


def require_counts(**counts: int) -> None:
    for name, count in counts.items():
        if count < 1:
            raise ValueError(f"the number of {name} is {count}; it must be at least 1")
