"""What every task is: data that is read and checked once, and then put to each model in turn."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from inkgpt.modeling.inference.engine import Prompt
from inkgpt.recipes.evaluation.arguments import EvalArguments
from inkgpt.recipes.evaluation.estimates import Estimate
from inkgpt.recipes.evaluation.subject import Subject

MAX_NEW_TOKENS = 128


@dataclass
class Outcome:
    """One model on one task."""

    figures: dict[str, Estimate]
    abilities: dict[str, float] = field(default_factory=dict)  # for the radar: from 0 to 1, and higher is better
    replies: list[str] = field(default_factory=list)  # one for each of the task's prompts
    parts: dict[str, dict[str, Estimate]] = field(default_factory=dict)  # the figures of a group's member tasks


class Task(ABC):
    flags: tuple[str, ...] = ()  # those that it follows, of the ones that not every task does

    def __init__(self, name: str, data: list[str] | None, args: EvalArguments) -> None:
        self.name, self.args = name, args
        self.description = ""  # of the data, fit to publish
        self.prompts: list[Prompt] = []  # whose replies the report shows
        self.read(data)

    @abstractmethod
    def read(self, data: list[str] | None) -> None:
        """Raises ValueError or OSError for anything that would stop `measure`."""

    @abstractmethod
    def measure(self, subject: Subject) -> Outcome: ...

    def compare(self, outcomes: list[Outcome]) -> None:  # noqa: B027
        """Add the figures that need every model's outcome."""

    def replies(self, subject: Subject) -> tuple[list[str], list[bool]]:
        return subject.reply(self.prompts, self.args.max_new_tokens or MAX_NEW_TOKENS)
