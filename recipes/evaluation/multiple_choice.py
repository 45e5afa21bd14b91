"""A user's own questions. The model's answer is the choice that it finds likeliest after the question."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

import numpy as np

from inkgpt.recipes.data.columns import FIELD_NAMES, Fields
from inkgpt.recipes.data.messages import UnusableRow, as_list, as_text
from inkgpt.recipes.evaluation.calibration import calibration
from inkgpt.recipes.evaluation.estimates import mean
from inkgpt.recipes.evaluation.language import HAN
from inkgpt.recipes.evaluation.subject import Subject
from inkgpt.recipes.evaluation.task import Outcome, Task
from inkgpt.recipes.evaluation.task_data import TaskColumns, read_rows, require_data, sample
from inkgpt.recipes.evaluation.typos import robustness, with_typos

LETTERS = ascii_uppercase[:10]
STEMS = ("choice", "choice_", "option", "option_", "选项", "选项_")
NAMES = {
    "question": f"{FIELD_NAMES['prompt']} 题目 題目 题干",
    "context": f"{FIELD_NAMES['input']} passage knowledge",
    "choices": "options endings candidates 选项 選項",
    "answer": "label target gold correct correct_answer right_answer answerkey answer_key 答案 正确答案 正確答案",
    "wrong": "wrong_answer wrong_answers incorrect_answers distractors hallucinated_answer",
    "choice_0": " ".join(f"{stem}0" for stem in STEMS),  # of columns that count from 0
} | {letter: " ".join(stem + end for stem in STEMS for end in (letter, str(n))) for n, letter in enumerate(LETTERS, 1)}
LIST_IN_A_CELL = re.compile(r"""\[\s*["'].*\]""", re.DOTALL)
NEEDS = [{"question", "answer", *choices} for choices in (["choices"], ["A", "B"], ["choice_0", "A"], ["wrong"])]


@dataclass
class Question:
    prompt: str
    choices: list[str]
    answer: str  # as the file gives it
    right: int | None = None  # where the row itself says which choice that is

    def endings(self) -> list[str]:
        return [choice if self.prompt.endswith("：") else f" {choice}" for choice in self.choices]


class MultipleChoice(Task):
    flags = ("num_fewshot", "typo_rate")

    def read(self, data: list[str] | None) -> None:
        columns = TaskColumns(NAMES, NEEDS, self.args.columns)
        rows, self.description = read_rows(require_data(self.name, data), columns, parse_question, self.args)
        solved = list(zip(rows.values(), right_choices(rows), strict=True))
        shots = self.args.num_fewshot or 0
        if shots >= len(solved):
            raise ValueError(f"--num_fewshot {shots} needs more than the {len(solved)} questions of {self.description}")
        self.examples = sample(solved, shots + 1)  # one to spare, since no question is its own example
        self.solved = sample(solved, self.args.max_samples)

    def measure(self, subject: Subject) -> Outcome:
        totals = self.log_likelihoods(subject, 0.0)
        correct = self.marks(totals)
        lengths = [[len(choice) for choice in question.choices] for question, _ in self.solved]
        scaled = self.marks([np.divide(values, sizes) for values, sizes in zip(totals, lengths, strict=True)])
        figures = {"acc": mean(correct, True), "acc_norm": mean(scaled, True)} | calibration(totals, correct)
        if self.args.typo_rate:
            figures |= robustness("acc", correct, self.marks(self.log_likelihoods(subject, self.args.typo_rate)))
        return Outcome(figures, {self.name: figures["acc_norm"].value})

    def log_likelihoods(self, subject: Subject, typo_rate: float) -> list[list[float]]:
        requests = []
        for question, _ in self.solved:
            others = [(other, right) for other, right in self.examples if other.prompt != question.prompt]
            shots = "".join(
                f"{other.prompt}{other.endings()[right]}\n\n" for other, right in others[: len(self.examples) - 1]
            )
            context = shots + with_typos(question.prompt, typo_rate)
            requests += [subject.continuation(context, ending) for ending in question.endings()]
        totals = (sum(scores.log_probs) for scores in subject.score(requests))
        return [[next(totals) for _ in question.choices] for question, _ in self.solved]

    def marks(self, scores: list[Any]) -> list[bool]:
        """A tie is not a right answer, or a model with no preference would score whenever the first choice is right."""
        return [
            bool(np.argmax(values) == right and np.count_nonzero(np.equal(values, max(values))) == 1)
            for values, (_, right) in zip(scores, self.solved, strict=True)
        ]


def parse_question(fields: Fields) -> Question:
    question, context, answer = (as_text(fields[name], name).strip() for name in ("question", "context", "answer"))
    if not question or not answer:
        raise UnusableRow("the question or its answer is empty")
    listed, right = listed_choices(fields, answer)
    choices = [as_text(choice, "choice").strip() for choice in listed]
    while choices and not choices[-1]:  # a table has as many columns as its longest question needs
        choices.pop()
    if len(choices) < 2 or not all(choices):
        raise ValueError("a question needs two or more choices, with no blank among them")
    prompt = f"问题：{question}\n答案：" if HAN.search(question) else f"Question: {question}\nAnswer:"
    return Question(f"{context}\n{prompt}".lstrip(), choices, answer, right)


def listed_choices(fields: Fields, answer: str) -> tuple[list[Any], int | None]:
    """With the right one's place, where that is beyond doubt."""
    if isinstance(choices := fields["choices"], dict):  # by letter, or as ARC has them: A to D, and in some rows 1 to 4
        keys = as_list(choices.get("label"), "list of labels") if "text" in choices else sorted(choices)
        texts = as_list(choices["text"], "list of choices") if "text" in choices else [choices[key] for key in keys]
        return texts, keys.index(answer) if answer in keys[: len(texts)] else None
    if choices is not None:
        return as_list(choices, "list of choices"), None
    if (wrong := fields["wrong"]) is not None:
        is_list = isinstance(wrong, list) or LIST_IN_A_CELL.fullmatch(as_text(wrong, "wrong answer").strip())
        return [answer, *(as_list(wrong, "list of wrong answers") if is_list else [wrong])], 0
    return [fields[name] for name in (["choice_0", *LETTERS] if "choice_0" in fields else LETTERS)], None


def right_choices(rows: dict[str, Question]) -> list[int]:
    """A file gives all its answers in one way. If two ways fit and disagree, nothing says which is meant."""

    def by_text(question: Question) -> int:
        choices, answer = question.choices, question.answer
        if answer not in choices:
            choices, answer = [choice.casefold() for choice in choices], answer.casefold()
        return choices.index(answer) if answer in choices else -1

    def by_mark(pattern: str, position: Callable[[str], int]) -> Callable[[Question], int]:
        def find(question: Question) -> int:
            mark = re.fullmatch(rf"\(?({pattern})(\.0*|\))?", unicodedata.normalize("NFKC", question.answer).upper())
            return position(mark[1]) if mark and position(mark[1]) < len(question.choices) else -1

        return find

    if len(known := [question.right for question in rows.values() if question.right is not None]) == len(rows):
        return known
    ways = {
        "the choice's text": by_text,
        "a letter": by_mark("[A-Z]", ascii_uppercase.index),
        "a number from 0": by_mark(r"\d{1,4}", int),
        "a number from 1": by_mark(r"\d{1,4}", lambda digits: int(digits) - 1),
    }
    readings = {way: [find(question) for question in rows.values()] for way, find in ways.items()}
    fitting = {way: found for way, found in readings.items() if -1 not in found}
    if not fitting:
        way = min(readings, key=lambda way: readings[way].count(-1))
        origin, question = list(rows.items())[readings[way].index(-1)]
        raise ValueError(
            f"{origin}: the answer {question.answer[:60]!r} is none of its {len(question.choices)} choices. "
            "Give every answer as a letter, or every answer as the choice's text or number"
        )
    if len(set(map(tuple, fitting.values()))) > 1:
        raise ValueError(
            f"{next(iter(rows))} and on: the answers could be {' or '.join(fitting)}. Give them in another way"
            + ("" if "a letter" in fitting else ", such as A, B, C")
        )
    return next(iter(fitting.values()))
