"""The InkGPT commands in the shell blocks of a Markdown page."""

import re
import shlex
from dataclasses import dataclass
from itertools import groupby, takewhile

SHELL_BLOCK = re.compile(r"^ *```(?:sh|bash|shell|console)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
VARIABLE = re.compile(r"(\w+)=(.*)")
OPERATORS = "&|;<>"
MODULE = "inkgpt.recipes."


@dataclass(frozen=True)
class Command:
    name: str
    flags: tuple[str, ...] = ()
    variables: tuple[tuple[str, str], ...] = ()
    is_launched: bool = False  # by `accelerate launch`

    def __str__(self):
        return shlex.join(["inkgpt", self.name, *self.flags])

    def value_of(self, flag):
        return self.flags[self.flags.index(flag) + 1] if flag in self.flags else None


def commands_in(markdown):
    lines = (line for block in SHELL_BLOCK.findall(markdown) for line in block.replace("\\\n", " ").splitlines())
    found = (as_command(words) for line in lines for words in programs_in(line.strip().removeprefix("$ ")))
    return tuple(filter(None, found))


def programs_in(line):
    """The words of each program that a line starts."""
    words = shlex.shlex(line, posix=True, punctuation_chars=OPERATORS)
    words.whitespace_split = True
    groups = groupby(words, key=lambda word: bool(word) and not word.strip(OPERATORS))
    return [list(group) for is_operator, group in groups if not is_operator]


def as_command(words):
    variables = tuple(found.groups() for found in takewhile(bool, map(VARIABLE.fullmatch, words)))
    match words[len(variables) :]:
        case ["inkgpt", name, *flags]:
            return Command(name, tuple(flags), variables)
        case ["make", "demo"]:
            return Command("demo")
        case ["accelerate", "launch", *rest] if "-m" in rest:
            module, *flags = rest[rest.index("-m") + 1 :]
            return Command(module.removeprefix(MODULE), tuple(flags), variables, is_launched=True)
    return None
