"""The guard and the fact check as flags, shared by `generate`, `chat` and `serve`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from inkgpt.modeling.inference.engine import Prompt
from inkgpt.recipes.assistant.templates import as_conversation
from inkgpt.recipes.command_line import flag

if TYPE_CHECKING:
    from inkgpt.recipes.assistant.fact_check import Claim, FactChecker
    from inkgpt.recipes.assistant.guard import Guard


@dataclass
class CheckArguments:
    guard: bool = flag(False, "Check prompts and replies, and refuse the unsafe. The next four flags imply it.")
    guard_model: str | None = flag(None, "A chat model or MODEL@URL as the judge, or a classifier.")
    guard_threshold: float | None = flag(None, "Refuse from this probability up. Left out: 0.5.")
    guard_labels: list[str] | None = flag(None, "A classifier's labels that mean unsafe.")
    principles: str | None = flag(None, "A YAML list of principles, in place of the bundled ones.")
    fact_check: list[str] | None = flag(None, "Files, folders or globs of documents to check each reply against.")
    fact_check_column: str | None = flag(None, "The column with the text, if the documents are a table.")
    entailment_model: str | None = flag(None, "The model that compares claims with the documents.")
    entailment_threshold: float | None = flag(None, "A claim is supported from this probability up. Left out: 0.8.")
    encoding: str = flag("utf-8", "The encoding of text files that have no byte-order mark, such as gbk.")

    def __post_init__(self) -> None:
        details: tuple[object, ...] = (self.guard_model, self.guard_threshold, self.guard_labels, self.principles)
        self.guard = self.guard or any(detail is not None for detail in details)
        details = (self.fact_check_column, self.entailment_model, self.entailment_threshold)
        if not self.fact_check and any(detail is not None for detail in details):
            raise ValueError("--fact_check_column and the entailment flags need --fact_check DOCUMENTS")


@dataclass
class Checks:
    """With neither check it passes everything. Its methods take a while, and any thread may call them."""

    guard: "Guard | None" = None
    fact_checker: "FactChecker | None" = None

    @classmethod
    def load(cls, args: CheckArguments, trust_remote_code: bool = False) -> "Checks":
        checks = cls()  # each is imported only when asked for: they cost a second
        if args.fact_check:
            from inkgpt.recipes.assistant.fact_check import FactChecker, read_documents

            options = given(model=args.entailment_model, threshold=args.entailment_threshold)
            documents = read_documents(args.fact_check, args.encoding, args.fact_check_column)
            checks.fact_checker = FactChecker(documents, **options, trust_remote_code=trust_remote_code)
        if args.guard:
            from inkgpt.recipes.assistant.guard import Guard

            options = given(
                name=args.guard_model,
                principles=args.principles,
                labels=args.guard_labels,
                threshold=args.guard_threshold,
            )
            checks.guard = Guard.load(**options, trust_remote_code=trust_remote_code)
        return checks

    def history(self, prompt: Prompt) -> Prompt:
        """The conversation without the exchanges that were refused: what to check, and what to give the model."""
        return self.guard.without_refused(prompt) if self.guard else prompt

    def refusal(self, prompt: Prompt, reply: str | None = None) -> str | None:
        """What to say in place of a reply, or None if the prompt passes; given a whole `reply`, if that passes."""
        return self.guard.check(prompt, reply).refusal if self.guard else None

    def claims(self, reply: str, prompt: Prompt | None = None) -> "list[Claim]":
        """The prompt gives a reply of a few words its meaning."""
        if not self.fact_checker:
            return []
        if not prompt:
            return self.fact_checker.check(reply)
        return self.fact_checker.check(reply, as_conversation(prompt)[-1]["content"])


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
