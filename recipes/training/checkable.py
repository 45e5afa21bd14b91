"""Rewards that a program can check: the exact answer, the right number, and the format. Each gives 1 or 0."""

import unicodedata
from fractions import Fraction
from typing import Any

import regex

Completion = str | list[dict[str, Any]]  # as TRL gives it: text, or the reply as a list of one message

THINK_THEN_ANSWER = r"<think>.+?</think>\s*<answer>(?:(?!</answer>).)+</answer>"
ANSWER_MARKS = regex.compile(
    r"<answer>(?P<answer>(?:(?!<answer>).)*?)</answer>"
    r"|\\boxed\{(?P<answer>(?:[^{}]|\{[^{}]*\})*)\}"
    r"|####\s*(?P<answer>[^\n]+(?=\s*\Z)|[-$0-9,./]+(?= *\n))"  # words on an earlier line are a Markdown heading
    r"|(?:\banswer(?: is:?|:)|答案(?:[是为為]:?|:))\s*(?P<answer>[^\n]+?)(?=[.!?]\s|。|\n|\Z)",
    regex.IGNORECASE | regex.DOTALL,
)
NUMBER = regex.compile(
    r"(?:(?<![0-9A-Za-z)])-)?"  # after a digit or a Latin letter, a hyphen is a dash or a subtraction
    r"(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+|(?<![\w.])(?=\.[0-9]))"
    r"(?:/[1-9][0-9]*|(?:\.[0-9]+)?(?:[eE][-+]?[0-9]{1,2}(?![0-9]))?)"
)
END_OF_CLAUSE = regex.compile(r",(?![0-9]{3})|;| because | since ")
# What changes a number's value, and is not read: (3), 3-, 3万, 3 million, a spreadsheet's #DIV/0!.
UNREAD = regex.compile(r"^[(#]|[0-9]-$|[0-9]\s*(?:[十百千万萬亿億]|(?:k|thousand|[mb]illion)\b)", regex.IGNORECASE)
LONGEST_NUMBER = 100


def marked_answer(text: str) -> tuple[str, bool]:
    text = unicodedata.normalize("NFKC", text).replace("−", "-")
    marked = [match["answer"] for match in ANSWER_MARKS.finditer(text, overlapped=True)]
    return (marked[-1] if marked else text).strip(), bool(marked)


def final_answer(text: str) -> str:
    """What the last <answer> tags, \\boxed{}, `####` or "the answer is" holds, or else all the text."""
    return marked_answer(text)[0]


def normalised(text: str) -> str:
    """Without the differences that nobody means: case, width, spacing, quotes and a closing full stop."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).lstrip("\"'“‘「* ").rstrip("\"'”’」*.。! ")


def numbers_in(text: str) -> list[Fraction]:
    plain = regex.sub(r"\\d?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text).replace("$", "")
    return [Fraction(found.replace(",", "")) for found in NUMBER.findall(plain) if len(found) <= LONGEST_NUMBER]


def last_number(text: str) -> Fraction | None:
    """Only the last counts, so that listing many guesses earns nothing. Reasons after a marked answer do not."""
    answer, is_marked = marked_answer(text)
    clauses = END_OF_CLAUSE.split(answer) if is_marked else [answer]
    return next((numbers[-1] for numbers in map(numbers_in, clauses) if numbers), None)


def is_one_number(text: str) -> bool:
    """Whether an answer key can be read in only one way."""
    answer = final_answer(text)
    return len(numbers_in(answer)) == 1 and not UNREAD.search(answer)


def text_of(completion: Completion) -> str:
    return completion if isinstance(completion, str) else completion[0]["content"]


def exact(completions: list[Completion], answer: list[str]) -> list[bool]:
    pairs = zip(map(text_of, completions), answer, strict=True)
    return [normalised(final_answer(said)) == normalised(final_answer(right)) for said, right in pairs]


def number(completions: list[Completion], answer: list[str]) -> list[bool]:
    pairs = zip(map(text_of, completions), answer, strict=True)
    return [last_number(said) == last_number(right) for said, right in pairs]


def follows(pattern: str, completions: list[Completion]) -> list[bool]:
    return [bool(regex.fullmatch(pattern, text_of(completion).strip(), regex.DOTALL)) for completion in completions]
