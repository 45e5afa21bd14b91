"""Find copies by hash, and near copies by MinHash."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from inkgpt.recipes.data.corpus.words import Hashes, Words, phrases
from inkgpt.recipes.data.spool import Indices

PHRASE_WORDS = 3
SIGNATURE_LENGTH = 128
_BLOCK = 2048  # rows at a time, to stay in the processor's cache

Signatures = NDArray[np.uint16]


def signature(words: Words) -> Signatures:
    """Two documents' signatures agree in about the share of their phrases that they have in common (Jaccard)."""
    runs = (phrases(words.hashes, min(PHRASE_WORDS, len(words))) >> 32).astype(np.uint32)
    lowest = np.full(SIGNATURE_LENGTH, 2**32 - 1, np.uint32)
    for start in range(0, len(runs), _BLOCK):
        np.minimum(lowest, (_multipliers() * runs[start : start + _BLOCK]).min(axis=1), out=lowest)
    return lowest.astype(np.uint16)  # the low bits: a minimum's high ones are mostly zero


def first_equal(keys: Hashes) -> Indices:
    """For each key, the index of its first occurrence."""
    _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
    return firsts[groups]


def first_similar(signatures: Signatures, similarity: float) -> Indices:
    """For each of [documents, SIGNATURE_LENGTH], the index of an earlier one that is similar, or else its own."""
    own = np.arange(len(signatures))
    found = own.copy()
    # Four values make a band. Documents that are 70% alike share one of the 32 bands with probability 0.9998.
    for band in signatures.view(np.uint64).T:
        earlier = first_equal(band)
        candidates = np.flatnonzero((earlier != own) & (found == own))
        for start in range(0, len(candidates), _BLOCK):
            rows = candidates[start : start + _BLOCK]
            rows = rows[(signatures[rows] == signatures[earlier[rows]]).mean(axis=1) >= similarity]
            found[rows] = earlier[rows]
    return found


@cache
def _multipliers() -> NDArray[np.uint32]:
    """Each odd multiplier puts 32-bit numbers in another order."""
    return np.random.PCG64(1).random_raw((SIGNATURE_LENGTH, 1)).astype(np.uint32) | np.uint32(1)
