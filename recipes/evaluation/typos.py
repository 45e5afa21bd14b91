"""Slips of the hand in a prompt, and what they cost."""

from collections.abc import Sequence
from random import Random
from zlib import crc32

import numpy as np
import regex

from inkgpt.recipes.evaluation.estimates import Estimate, bootstrap, mean

WORD = regex.compile(r"\p{Han}{2}|[\p{L}--\p{Han}]{3,}", regex.VERSION1)  # most Chinese words have two characters
KEY_ROWS = ("qwertyuiop", "asdfghjkl", "zxcvbnm")


def with_typos(text: str, rate: float) -> str:
    """Numbers, option letters and the last word, which cues the answer, are spared.

    A word's fate follows from the words up to it, so every model and every choice gets the same typos.
    """
    last = max((found.start() for found in WORD.finditer(text)), default=0)
    seed = 0

    def typed(found: regex.Match[str]) -> str:
        nonlocal seed
        seed = crc32(found[0].encode(), seed)
        random = Random(seed)
        return mistyped(found[0], random) if found.start() < last and random.random() < rate else found[0]

    return WORD.sub(typed, text)


def mistyped(word: str, random: Random) -> str:
    """One character dropped, doubled, swapped with the next, or replaced by a key beside it."""
    place = random.randrange(len(word))
    before, letter, after = word[:place], word[place], word[place + 1 :]
    slips = [before + after, before + 2 * letter + after, before + after[:1] + letter + after[1:]]
    if row := next((row for row in KEY_ROWS if letter in row), None):
        key = row.index(letter)
        slips.append(before + random.choice(row[max(0, key - 1) : key] + row[key + 1 : key + 2]) + after)
    return random.choice([slip for slip in slips if slip != word])


def robustness(metric: str, clean: Sequence[float], perturbed: Sequence[float]) -> dict[str, Estimate]:
    """The drop is taken question by question, so its interval is much narrower than those of its two ends."""
    drops = np.array(clean, dtype=float) - np.array(perturbed, dtype=float)
    name, comma, answer_filter = metric.partition(",")
    return {
        f"{name}_with_typos{comma}{answer_filter}": mean(perturbed, True),
        f"{name}_lost_to_typos{comma}{answer_filter}": bootstrap(drops, np.mean, False),
    }
