"""What InkGPT says to a model, in the language of the user's text. The wording is in configs/templates."""

from functools import cache
from importlib.resources import files
from typing import Any, Literal

import regex
import yaml

from inkgpt.modeling.inference.engine import Prompt

Language = Literal["en", "zh"]
LANGUAGES: tuple[Language, ...] = ("en", "zh")
Conversation = list[dict[str, Any]]


def language_of(text: str) -> Language:
    """Chinese if its characters are at least as many as the words of other scripts, code aside."""
    prose = regex.sub(r"(?s)```.*?```", " ", text)
    characters = len(regex.findall(r"\p{Han}", prose))
    words = len(regex.findall(r"\p{Hiragana}|\p{Katakana}|[^\P{L}\p{Han}\p{Hiragana}\p{Katakana}]+", prose))
    return "zh" if characters >= max(words, 1) else "en"


@cache
def templates(language: Language) -> dict[str, Any]:
    return yaml.safe_load(files("inkgpt.recipes").joinpath("configs", "templates", f"{language}.yaml").read_bytes())


def fill(name: str, language: Language, **values: Any) -> str:
    """Braces in the values stay as they are."""
    return templates(language)[name].format(**values)


def turn(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def as_conversation(prompt: Prompt) -> Conversation:
    return [turn("user", prompt)] if isinstance(prompt, str) else [dict(message) for message in prompt]


def user_language(prompt: Prompt) -> Language:
    """That of the last thing that the user said in words."""
    said = [str(message["content"]) for message in as_conversation(prompt) if message["role"] == "user"]
    return language_of(next((text for text in reversed(said) if any(map(str.isalpha, text))), ""))


def transcript(prompt: Prompt) -> str:
    """A conversation as text, for a model that reads about it or has no chat template."""
    speakers = templates(user_language(prompt))["speakers"]
    return "\n\n".join(
        speakers.get(message["role"], "") + (message.get("content") or "") for message in as_conversation(prompt)
    )
