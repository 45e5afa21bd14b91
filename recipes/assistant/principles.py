"""The YAML list of principles that the guard enforces and `constitutional` teaches."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from inkgpt.recipes.assistant.templates import LANGUAGES, Language

BUNDLED = Path(__file__).parents[1] / "configs" / "principles.yaml"
KEYS = ("name", *LANGUAGES, "guard", "safe", "unsafe")
BOOLEANS = {"true": True, "yes": True, "false": False, "no": False}
LARGEST_FILE = 100_000  # bytes; all of it may go into one prompt


@dataclass(frozen=True)
class Principle:
    name: str
    en: str = ""
    zh: str = ""
    guard: bool = True  # False for one that is a matter of degree, and no ground for refusing
    safe: tuple[str, ...] = ()  # examples for the guard's judge
    unsafe: tuple[str, ...] = ()

    def text(self, language: Language) -> str:
        return getattr(self, language) or self.en or self.zh


def listed(principles: Iterable[Principle], language: Language) -> str:
    return "\n".join(f"- {principle.text(language)}" for principle in principles)


class TextLoader(yaml.BaseLoader):
    """Every value stays the text that was typed, and a repeated key is an error, not a lost principle."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise yaml.MarkedYAMLError(problem="a key is repeated; is a `- ` missing?", problem_mark=node.start_mark)
        return mapping


def load_principles(path: str | Path | None = None) -> list[Principle]:
    """Left out: honest, helpful and harmless, in English and Chinese."""
    path = Path(path).expanduser() if path else BUNDLED
    if path.stat().st_size > LARGEST_FILE:
        raise ValueError(f"{path} is larger than {LARGEST_FILE:,} bytes, the limit for principles")
    try:
        with path.open("rb") as file:
            entries = yaml.load(file, TextLoader)
    except (yaml.YAMLError, RecursionError) as error:
        advice = "Indent with spaces, and quote text that has a colon, or a question mark within [ ]"
        raise ValueError(f"{path} is not valid YAML in UTF-8: {error}\n{advice}") from error
    if not isinstance(entries, list) or not entries:
        raise ValueError(f"{path} must be a list of principles, each on a line that starts with `- `")
    return [principle_of(entry, number, path) for number, entry in enumerate(entries, 1)]


def principle_of(entry: Any, number: int, path: Path) -> Principle:
    place = f"{path}, principle {number}"
    entry = entry if isinstance(entry, dict) else {"en": entry}
    if unknown := [key for key in entry if key not in KEYS]:
        raise ValueError(f"{place}: {unknown[0]!r} is none of {', '.join(KEYS)}. Put text that has a colon in quotes")
    words = {key: entry.get(key, "") for key in ("name", *LANGUAGES, "guard")}
    examples = {key: entry.get(key) or [] for key in ("safe", "unsafe")}
    examples = {key: value if isinstance(value, list) else [value] for key, value in examples.items()}
    if not all(isinstance(text, str) for text in [*words.values(), *examples["safe"], *examples["unsafe"]]):
        raise ValueError(f"{place}: a value is not text. Put text that has a colon or brackets in quotes")
    name, en, zh, guard = (text.strip() for text in words.values())
    if not en and not zh:
        raise ValueError(f"{place} has no text, under en or zh")
    if guard and guard.lower() not in BOOLEANS:
        raise ValueError(f"{place}: guard must be true or false")
    guarded = BOOLEANS.get(guard.lower(), True)
    return Principle(name or f"principle {number}", en, zh, guarded, tuple(examples["safe"]), tuple(examples["unsafe"]))
