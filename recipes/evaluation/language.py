"""What counts as a word, in scripts with and without spaces."""

import unicodedata

import regex

HAN = regex.compile(r"\p{Han}")
KANA = regex.compile(r"[\p{Hiragana}\p{Katakana}]")
UNSPACED_CHARACTER = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]\p{M}*")
WORD = regex.compile(r"[\p{L}\p{M}\p{N}]+")


def spaced(text: str) -> str:
    """In a script without spaces, each character counts as a word."""
    return " ".join(UNSPACED_CHARACTER.sub(r" \g<0> ", text).split())


def words(text: str) -> list[str]:
    """As ROUGE's own tokenizer, which knows only a to z. Symbols count where they are all there is."""
    text = spaced(unicodedata.normalize("NFKC", text).lower())
    return WORD.findall(text) or text.split()


def is_chinese(text: str) -> bool:
    """A Chinese name or two does not make a text Chinese, and nor do the characters that Japanese shares."""
    return 10 * len(HAN.findall(text)) > max(len(text), 100 * len(KANA.findall(text)))


def may_be_english(text: str) -> bool:
    """Nearly all its letters are a to z, which is not so of most other languages."""
    letters = [character for character in unicodedata.normalize("NFC", text) if character.isalpha()]
    return 100 * sum(not letter.isascii() for letter in letters) <= max(100, len(letters))
