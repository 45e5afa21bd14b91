"""Find text that is also in an evaluation set."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inkgpt.recipes.data.arguments import DataArguments
from inkgpt.recipes.data.columns import Columns
from inkgpt.recipes.data.corpus.cleaning import clean
from inkgpt.recipes.data.corpus.words import UNSPACED, Hashes, Words, phrases, words_of
from inkgpt.recipes.data.sources import open_source

logger = logging.getLogger(__name__)

# A run of the second length is overlap, and so is a whole item of at least the first.
SPACED_LENGTHS = 8, 13
UNSPACED_LENGTHS = 12, 20  # a Chinese word has about 1.5 characters
SHORTEST = SPACED_LENGTHS[0]
_AFTER_SENTENCE = re.compile(r"[.!?。！？\n]+|\Z")


class Overlap:
    def __init__(self, texts: Iterable[str]) -> None:
        found, openings = defaultdict(list), [np.empty(0, np.uint64)]
        for text in texts:
            words = words_of(clean(text))
            shortest, enough = UNSPACED_LENGTHS if 2 * words.kinds[UNSPACED] > len(words) else SPACED_LENGTHS
            if (length := min(len(words), enough)) >= shortest:
                found[length].append(runs := phrases(words.hashes, length))
                openings.append(phrases(words.hashes, SHORTEST)[: len(runs)])
        self._phrases = {length: np.unique(np.concatenate(runs)) for length, runs in found.items()}
        self._openings = np.unique(np.concatenate(openings))

    def __len__(self) -> int:
        return sum(map(len, self._phrases.values()))

    def shared(self, words: Words) -> NDArray[np.bool_]:
        """Which of the words are part of a phrase of the evaluation sets."""
        marked = np.zeros(len(words), bool)
        if self._phrases and len(starts := np.flatnonzero(_among(self._openings, phrases(words.hashes, SHORTEST)))):
            for length, known in self._phrases.items():
                fitting = starts[starts + length <= len(words)]
                hits = fitting[_among(known, phrases(words.hashes, length)[fitting])]
                marked[hits[:, None] + np.arange(length)] = True
        return marked


def split_sentences(text: str, places: NDArray[np.intp]) -> tuple[str, str]:
    """The text without the sentences that hold these places, and those sentences."""
    ends = [match.end() for match in _AFTER_SENTENCE.finditer(text)]
    touched = set(np.searchsorted(ends, places, side="right").tolist())
    kept: list[str] = []
    cut: list[str] = []
    for index, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        (cut if index in touched else kept).append(text[start:end])
    return "".join(kept), "".join(cut)


def load_overlap(data: DataArguments) -> Overlap:
    """From --eval_dataset_name, and from each source's --dataset_test_split if one is named."""
    columns, splits = _AnyColumns("text"), []
    for name in data.eval_dataset_name or []:
        source = open_source(name, data, columns)
        splits += [source.split(split) for split in source.splits if split != "train" or len(source.splits) == 1]
    if data.dataset_test_split:
        names: Sequence[str | None] = data.dataset_name or [None]
        splits += [open_source(name, data, columns).split(data.dataset_test_split) for name in names]
    overlap = Overlap(text for rows in splits for _, row in rows for text in _strings(row))
    if not splits:
        logger.info("No --eval_dataset_name given: overlap with evaluation sets is not looked for.")
    elif not overlap:
        raise ValueError(f"the evaluation data has no text long enough to look for ({SHORTEST} words)")
    return overlap


def _among(known: Hashes, values: Hashes) -> NDArray[np.bool_]:
    return known.take(np.searchsorted(known, values), mode="clip") == values


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
        if "\n" in value:  # a text file may hold one item a line
            yield from value.split("\n")
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:  # TruthfulQA's answers are keys
            yield from _strings(item)


class _AnyColumns(Columns):
    """Every benchmark names its columns differently, and all of them count. A header is a row of short names."""

    def layout(self, names: Iterable[str]) -> dict[str, list[str]]:
        return {name: [name] for name in names if name.strip()}

    def can_read(self, names: Iterable[str]) -> bool:
        layout = self.layout(names)
        return bool(layout) and all(len(name.encode()) <= 40 for name in layout)

    def describe_unknown(self, names: Iterable[str]) -> str:
        return "an evaluation table needs a header row that names its columns"
