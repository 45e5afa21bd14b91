"""Decide which of the screened documents are written, how often, and in what order."""

import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from inkgpt.recipes.data.corpus.arguments import CorpusArguments
from inkgpt.recipes.data.corpus.duplicates import SIGNATURE_LENGTH, first_equal, first_similar
from inkgpt.recipes.data.corpus.screening import KEPT, STEPS
from inkgpt.recipes.data.splits import MAX_MIXTURE_GROWTH
from inkgpt.recipes.data.spool import Indices
from inkgpt.recipes.data.texts import Texts, byte_sizes, mixing_rates


@dataclass
class Verdicts:
    """One entry for each document that was read."""

    steps: NDArray[np.uint8]
    originals: Indices  # what a duplicate repeats; otherwise the document itself
    sizes: NDArray[np.int64]
    sources: Indices


def judge(screened: pa.Table, sources: list[Texts], similarity: float) -> Verdicts:
    """Adds the duplicates to what screening removed. The first copy stays, so an earlier source wins."""
    steps, originals = screened["step"].to_numpy().copy(), np.arange(len(screened))

    def remove(step: str, rows: Indices, firsts: Indices) -> Indices:
        originals[rows] = rows[firsts]
        steps[rows[rows != rows[firsts]]] = STEPS.index(step)
        return np.flatnonzero(steps == KEPT)

    rows = np.flatnonzero(steps == KEPT)
    rows = remove("exact_duplicate", rows, first_equal(screened["digest"].to_numpy()[rows]))
    if similarity < 1:
        packed = b"".join(b"".join(chunk.to_pylist()) for chunk in screened["signature"].chunks)
        signatures = np.frombuffer(packed, np.uint16).reshape(-1, SIGNATURE_LENGTH)
        remove("near_duplicate", rows, first_similar(signatures[rows], similarity))
    source_of = np.repeat(np.arange(len(sources)), [len(texts.rows) for texts in sources])
    return Verdicts(steps, originals, byte_sizes(screened), source_of)


def mix(verdicts: Verdicts, sources: list[Texts], weights: list[float] | None, args: CorpusArguments) -> Indices:
    """Whole documents, in the sources' order, or shuffled and in the given shares of bytes."""
    parts = [np.flatnonzero((verdicts.steps == KEPT) & (verdicts.sources == index)) for index in range(len(sources))]
    sizes = [int(verdicts.sizes[rows].sum()) for rows in parts]
    if not any(sizes) or (weights and not all(sizes)):
        empty = sizes.index(0)
        commonest = STEPS[np.bincount(verdicts.steps[verdicts.sources == empty]).argmax()]
        raise ValueError(
            f"no document of {sources[empty].description} is left; most were removed as {commonest}. "
            "--min_words, --skip_filters and --similarity loosen the checks"
        )
    rates = mixing_rates(sizes, weights, args.max_megabytes * 1e6)
    if (total := np.dot(rates, sizes)) > MAX_MIXTURE_GROWTH * sum(sizes):
        raise ValueError(
            f"--dataset_weights would repeat the text to {total / 1e6:,.1f} MB; even them out, or set --max_megabytes"
        )

    chance, chosen = np.random.default_rng(args.seed), []
    for source, rows, size, rate in zip(sources, parts, sizes, rates, strict=True):
        passes = np.tile(chance.permutation(rows), math.ceil(rate))
        middles = np.cumsum(verdicts.sizes[passes]) - verdicts.sizes[passes] / 2
        chosen.append(passes[: max(1, np.count_nonzero(middles < rate * size))])
        if (taken := verdicts.sizes[chosen[-1]].sum()) > 2 * rate * size:
            raise ValueError(
                f"{source.description} should give {rate * size:,.0f} bytes, but a document of it has {taken:,}. "
                "Split it with <|endoftext|> lines, or raise --max_megabytes"
            )
    return chance.permutation(np.concatenate(chosen)) if weights else np.sort(np.concatenate(chosen))
