"""Text as an array of word hashes, with no dictionary: in scripts without spaces, each character is a word."""

import unicodedata
from dataclasses import dataclass
from functools import cache

import numpy as np
import regex
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]

SYMBOL, SPACE, DIGIT, LETTER, UNSPACED = range(5)
_PATTERNS = {  # a later kind overrides an earlier one
    SPACE: r"\s+",
    DIGIT: r"\p{N}+",
    LETTER: r"[\p{L}\p{M}]+",
    UNSPACED: r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]+",
}
_CODE_POINTS = 0x110000
_ODD = np.uint64(0x9E3779B97F4A7C15)


@dataclass
class Words:
    hashes: Hashes  # the same whatever the letter case or width
    starts: NDArray[np.intp]  # of each word in the text
    kinds: NDArray[np.intp]  # how many characters are of each kind, SYMBOL to UNSPACED

    def __len__(self) -> int:
        return len(self.hashes)


def words_of(text: str) -> Words:
    kind_of, folded, place_weights = _tables()
    codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    kinds = kind_of.take(codes)
    in_word = kinds >= DIGIT
    joins = in_word & (kinds != UNSPACED)
    in_word_only = np.flatnonzero(in_word)
    in_word[1:] &= ~(joins[1:] & joins[:-1])  # leaves the first character of each word
    firsts = np.flatnonzero(in_word[in_word_only])
    places = np.arange(len(in_word_only)) - np.repeat(firsts, np.diff(firsts, append=len(in_word_only)))
    terms = folded.take(codes[in_word_only]) * place_weights.take(places & 255)
    hashes = np.add.reduceat(terms, firsts)
    return Words((hashes ^ (hashes >> 29)) * _ODD, in_word_only[firsts], np.bincount(kinds, minlength=UNSPACED + 1))


def phrases(hashes: Hashes, length: int) -> Hashes:
    """A hash of each run of `length` words."""
    count = max(0, len(hashes) - length + 1)
    runs = hashes[:count].copy()
    for offset in range(1, length):
        runs *= _ODD
        runs += hashes[offset : offset + count]
    return runs


@cache
def _tables() -> tuple[NDArray[np.uint8], NDArray[np.uint32], Hashes]:
    """Each code point's kind and its plain lower-case form, and a weight for each place in a word."""
    folded = np.arange(_CODE_POINTS, dtype=np.uint32)
    everything = folded.tobytes().decode("utf-32-le", "surrogatepass")
    kinds = np.full(_CODE_POINTS, SYMBOL, np.uint8)
    for kind, pattern in _PATTERNS.items():
        for run in regex.finditer(pattern, everything):
            kinds[run.start() : run.end()] = kind
    for match in regex.finditer(r"\p{Changes_When_Casefolded}|[\uff01-\uff5e]", everything):
        folded[match.start()] = ord(unicodedata.normalize("NFKC", match[0]).casefold()[0])
    return kinds, folded, np.random.PCG64(0).random_raw(256)
