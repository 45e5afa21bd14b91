"""Python functions as rewards, found by name and called as TRL calls them."""

import asyncio
import inspect
import math
import pkgutil
import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import regex
import xxhash

from inkgpt.recipes.training import checkable

CHECKABLE = ("exact", "number", "format")
GIVEN = ("prompts", "completions", "completion_ids", "answer", "solution")


@dataclass
class RewardFunction:
    name: str
    function: Callable[..., Any]
    fingerprint: str  # changes when the code does, so that a run does not resume under another reward

    @classmethod
    def load(cls, name: str, pattern: str) -> "RewardFunction":
        """`name` is one of CHECKABLE, `file.py:function` or `package.module.function`. `pattern` is for `format`."""
        if name == "format":
            try:
                regex.compile(pattern)
            except regex.error as error:
                raise ValueError(f"--reward_format is not a regular expression: {error}") from error
            return cls(name, partial(checkable.follows, pattern), pattern)
        if name in CHECKABLE:
            return cls(name, getattr(checkable, name), name)
        function, source = find_function(name)
        own_name = regex.split("[.:]", name)[-1]
        parameters = inspect.signature(function).parameters.values()
        needed = (
            p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
        )
        if unknown := [parameter for parameter in needed if parameter not in GIVEN]:
            raise ValueError(f"{name} needs `{unknown[0]}`, but a reward function is given only {', '.join(GIVEN)}")
        return cls(own_name, function, xxhash.xxh3_128_hexdigest(own_name.encode() + source))

    @property
    def is_checkable(self) -> bool:
        return getattr(self.function, "func", self.function).__module__ == checkable.__name__

    @property
    def needs_answers(self) -> bool:
        return bool({"answer", "solution"} & {*inspect.signature(self.function).parameters})

    def __call__(self, **columns: list[Any]) -> list[float]:
        parameters = inspect.signature(self.function).parameters
        takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        try:
            result = self.function(**{name: rows for name, rows in columns.items() if takes_all or name in parameters})
            result = asyncio.run(result) if inspect.iscoroutine(result) else result
        except (ValueError, OSError) as error:  # these would end in one line, and its author needs the traceback
            raise RuntimeError(f"the reward function {self.name} failed: {error}") from error
        result = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(result, list | tuple) or len(result) != len(columns["completions"]):
            raise ValueError(f"{self.name} must return a list with a number for each completion, not {result!r:.80}")
        for value in result:
            if value is not None and not (isinstance(value, Real | np.bool_) and math.isfinite(value)):
                raise ValueError(f"{self.name} returned {value!r:.80}, and a reward must be a finite number or None")
        return [float(value or 0) for value in result]


def find_function(name: str) -> tuple[Callable[..., Any], bytes]:
    """The function, and the contents of the file that defines it."""
    file, _, attribute = name.rpartition(":")
    try:
        if file.endswith(".py"):
            path = Path(file).expanduser()
            sys.path.append(str(path.resolve().parent))  # it may import its neighbours
            found = runpy.run_path(str(path)).get(attribute)
        else:
            sys.path.append(str(Path.cwd()))
            found = pkgutil.resolve_name(name)
            path = Path(inspect.getfile(sys.modules[found.__module__]))
        if not callable(found):
            raise AttributeError("there is no such function")
    except (ImportError, AttributeError, SyntaxError, FileNotFoundError, ValueError) as error:
        raise ValueError(
            f"--reward_funcs {name}: {error}. Give {', '.join(CHECKABLE)}, FILE.py:FUNCTION or MODULE.FUNCTION"
        ) from error
    return found, path.read_bytes()
