"""The user's documents as passages, found by BM25 over words and pairs of Chinese characters."""

import math
import textwrap
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import regex

from inkgpt.recipes.assistant.sentences import sentences

PASSAGE_BYTES = 600  # of UTF-8, in which a token of English and one of Chinese are of like size
SATURATION, LENGTH_WEIGHT = 1.2, 0.75  # BM25's k1 and b


@dataclass(frozen=True)
class Passage:
    text: str
    source: str


@dataclass(frozen=True)
class Match:
    passage: Passage
    score: float
    coverage: float  # the share of the query's terms that the passage has, the rare ones counting for more


def terms(text: str) -> list[str]:
    found = []
    for han, word in regex.findall(r"(\p{Han}+)|([^\W_\p{Han}]+)", unicodedata.normalize("NFKC", text).casefold()):
        found += [word] if word else [first + second for first, second in pairwise(han)] or [han]
    return found


def passages_of(document: str) -> Iterator[str]:
    """Runs of whole sentences. Each starts with the last one of the run before, which "it" or "she" may point to."""
    run: list[str] = []
    for sentence in sentences(document):
        size = len(sentence.encode())
        for piece in textwrap.wrap(sentence, PASSAGE_BYTES * len(sentence) // size, break_on_hyphens=False):
            if run and len(" ".join([*run, piece]).encode()) > PASSAGE_BYTES:
                yield " ".join(run)
                run = run[-1:] if len(run) > 1 else []
            run.append(piece)
    if run:
        yield " ".join(run)


class Index:
    def __init__(self, documents: Iterable[tuple[str, str]]) -> None:
        """`documents` are pairs of a source and its text."""
        self.passages = [Passage(text, source) for source, document in documents for text in passages_of(document)]
        postings: dict[str, list[int]] = defaultdict(list)
        lengths = np.zeros(len(self.passages))
        for number, passage in enumerate(self.passages):
            for term, count in (counts := Counter(terms(passage.text))).items():
                postings[term] += (number, count)
            lengths[number] = counts.total()
        if not postings:
            raise ValueError("the documents have no text")
        self.postings = {term: np.array(flat, np.int32).reshape(-1, 2).T for term, flat in postings.items()}
        self.damping = SATURATION * (1 - LENGTH_WEIGHT + LENGTH_WEIGHT * lengths / lengths.mean())

    def search(self, query: str, count: int) -> list[Match]:
        """The best passages among those that share a term with the query."""
        wanted = set(terms(query))
        scores, shared = np.zeros((2, len(self.passages)))
        for term in sorted(wanted & self.postings.keys()):
            places, counts = self.postings[term]
            rarity = self.rarity(term)
            scores[places] += rarity * counts * (SATURATION + 1) / (counts + self.damping[places])
            shared[places] += rarity
        found, whole = np.flatnonzero(scores), sum(map(self.rarity, wanted))
        best = found[np.argsort(-scores[found], kind="stable")[:count]]
        return [Match(self.passages[place], float(scores[place]), float(shared[place]) / whole) for place in best]

    def rarity(self, term: str) -> float:
        uses = self.postings[term].shape[1] if term in self.postings else 1
        return math.log(1 + (len(self.passages) - uses + 0.5) / (uses + 0.5))
