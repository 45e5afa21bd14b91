"""How much text a token holds, by language."""

from collections.abc import Iterable
from pathlib import Path

import regex
from huggingface_hub import try_to_load_from_cache
from tokenizers import Tokenizer

# The bytes of a letter in UTF-8, so that a passage goes to the script that fills most of it.
SCRIPTS = {"Chinese": (r"\p{Han}", 3), "English": (r"\p{Latin}", 1), "other": (r"[^\P{L}\p{Han}\p{Latin}]", 2)}


def language_of(text: str) -> str:
    """Told by script alone: French counts as English."""
    sizes = {name: width * len(regex.findall(letter, text)) for name, (letter, width) in SCRIPTS.items()}
    return max(sizes, key=sizes.__getitem__) if any(sizes.values()) else "other"


def by_language(texts: Iterable[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for text in texts:
        groups.setdefault(language_of(text), []).append(text)
    return dict(sorted(groups.items()))


def bytes_per_token(tokenizer: Tokenizer, texts: list[str]) -> float:
    tokens = sum(len(tokenizer.encode(text, add_special_tokens=False)) for text in texts)
    return sum(len(text.encode()) for text in texts) / tokens


def local_tokenizer(name: str) -> Tokenizer | None:
    """The tokenizer in a folder, or in the Hub's cache. None if it would have to be downloaded."""
    folder = Path(name).expanduser()
    if folder.is_dir() or folder.is_absolute() or name.startswith("."):
        path = folder / "tokenizer.json"
    elif isinstance(cached := try_to_load_from_cache(name, "tokenizer.json"), str):
        path = Path(cached)
    else:
        return None
    tokenizer = Tokenizer.from_buffer(path.read_bytes())
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
