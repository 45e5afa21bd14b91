"""Signs that a document is not prose. None relies on spaces or on a language's stop words."""

import re
from collections.abc import Callable

import numpy as np

from inkgpt.recipes.data.corpus.words import LETTER, SPACE, UNSPACED, Words, phrases

# What decoding errors leave behind: U+FFFD, the same read as GBK, private-use characters, UTF-8 read as Western.
_DAMAGE = re.compile("[\ufffd\ue000-\uf8ff]|锟斤拷|[ÂÃ][\xa1-\xbf]|â€|[ä-é][\xa1-\xbfˆ˜€‚„…†‡‰‹›™œšž]{2}")
_MARKUP = re.compile(r"</[a-z]\w{0,9}>|<[a-z]\w{0,9} [^<>=]{1,30}=[^<>]{0,300}>|<(?:p|li|td|br/?)>|https?://[!-~]+")
_PUNCTUATION = tuple(".,;:!?\"'”’。，、；：！？」』…")
MENU_LINE_BYTES = 18  # three English words, or six Chinese characters


def is_garbled(text: str, words: Words) -> bool:
    return len(_DAMAGE.findall(text)) > max(2, 0.02 * len(text))


def is_markup(text: str, words: Words) -> bool:
    return sum(map(len, _MARKUP.findall(text))) > 0.4 * len(text)


def has_few_letters(text: str, words: Words) -> bool:
    """A Chinese character says as much as several letters, so dates and scores would otherwise weigh too much."""
    letters = words.kinds[LETTER] + 3 * words.kinds[UNSPACED]
    return letters < len(text) - words.kinds[[SPACE, LETTER, UNSPACED]].sum()


def has_long_words(text: str, words: Words) -> bool:
    return len(text) - words.kinds[SPACE] > 20 * len(words)


def is_menu(text: str, words: Words) -> bool:
    lines = [line for line in map(str.strip, text.split("\n")) if line]
    labels = (line for line in lines if len(line.encode()) <= MENU_LINE_BYTES and not line.endswith(_PUNCTUATION))
    return len(lines) >= 8 and sum(map(len, labels)) > 0.8 * sum(map(len, lines))


def is_repetitive(text: str, words: Words) -> bool:
    runs = np.sort(phrases(words.hashes, 5))
    return int(np.count_nonzero(runs[1:] == runs[:-1])) > 0.5 * len(runs)


FILTERS: dict[str, Callable[[str, Words], bool]] = {
    "garbled": is_garbled,
    "markup": is_markup,
    "few_letters": has_few_letters,
    "long_words": has_long_words,
    "menu": is_menu,
    "repetitive": is_repetitive,
}
