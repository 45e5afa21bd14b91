"""The training and held-out rows of a run."""

import logging
from contextlib import closing
from dataclasses import dataclass

import datasets
import numpy as np
from numpy.typing import NDArray

from inkgpt.recipes.data.arguments import DataArguments
from inkgpt.recipes.data.columns import Kind
from inkgpt.recipes.data.reader import Reader
from inkgpt.recipes.data.sources import Source
from inkgpt.recipes.data.spool import Indices

logger = logging.getLogger(__name__)

MIN_PROMPTS_TO_HOLD_OUT = 20
MAX_HELD_OUT_PROMPTS = 500
MAX_EVAL_ROWS = 2000
MAX_MIXTURE_GROWTH = 20
_NO_ROWS = np.arange(0)


@dataclass
class Splits:
    train: datasets.Dataset  # TRL's columns, and `origin`
    eval: datasets.Dataset | None
    fingerprint: str  # of the records' contents alone
    description: str  # fit for a public model card
    hub_ids: list[str]
    skipped: list[str]  # "origin: cause"


def load_splits(data: DataArguments, kind: Kind, *, hold_out: bool = True) -> Splits:
    """Read the data and set some of it aside for evaluation. No prompt is on both sides."""
    with closing(Reader(data, kind)) as reader:
        sources = reader.open(data.dataset_name)
        eval_sources = reader.open(data.eval_dataset_name) if hold_out and data.eval_dataset_name else []
        parts = [reader.read(source, source.train_split(data.dataset_train_split)) for source in sources]
        held_out = _given_eval_rows(reader, sources, eval_sources, np.concatenate(parts)) if hold_out else _NO_ROWS
        reader.columns.check_all_found()
        if hold_out and not len(held_out):
            parts, held_out = _hold_out(reader, parts)
        train = _mix(reader, sources, parts) if data.dataset_weights else np.concatenate(parts)
        train = reader.sample(train, data.max_samples)
        available = len(held_out)
        if not eval_sources:
            limit = max(32, data.max_samples // 4) if data.max_samples else MAX_EVAL_ROWS
            held_out = reader.sample(held_out, min(limit, MAX_EVAL_ROWS))

        description = ", ".join(source.description for source in sources)
        logger.info(
            "%s: %s to train on, %s to evaluate on.",
            *(description, _count(len(train), sum(map(len, parts))), _count(len(held_out), available)),
        )
        return Splits(
            train=reader.spool.to_dataset(train, with_origin=True),
            eval=reader.spool.to_dataset(held_out, with_origin=True) if len(held_out) else None,
            fingerprint=reader.spool.fingerprint(train, held_out),
            description=description,
            hub_ids=[source.hub_id for source in sources if source.hub_id],
            skipped=reader.skipped,
        )


def _count(used: int, available: int) -> str:
    return f"{used:,} of {available:,} rows" if used < available else f"{used:,} rows"


def _given_eval_rows(reader: Reader, sources: list[Source], eval_sources: list[Source], train: Indices) -> Indices:
    """The rows of --eval_dataset_name, or of the sources' own test splits if each has one."""
    data, parts = reader.data, []
    for source in eval_sources:
        is_unsplit = len(source.splits) == 1
        split = None if is_unsplit else source.test_split(data.dataset_test_split)
        parts.append(reader.read(source, split or source.train_split("train")))
    if not eval_sources:
        names = [s.test_split(data.dataset_test_split, s.train_split(data.dataset_train_split)) for s in sources]
        if None in names:
            return _NO_ROWS
        parts = [reader.read(source, str(name)) for source, name in zip(sources, names, strict=True)]
    rows = np.concatenate(parts)
    seen = np.isin(reader.spool.prompt_hashes(rows), reader.spool.prompt_hashes(train))
    if seen.any():
        logger.warning(
            "Left out %d of %d evaluation rows, whose prompts are in the training data.", sum(seen), len(rows)
        )
    return rows[~seen]


def _hold_out(reader: Reader, parts: list[Indices]) -> tuple[list[Indices], Indices]:
    is_held_out = _is_held_out(reader.spool.prompt_hashes(np.concatenate(parts)), reader.data.eval_fraction)
    masks = np.split(is_held_out, np.cumsum([len(rows) for rows in parts])[:-1])
    return [rows[~mask] for rows, mask in zip(parts, masks, strict=True)], np.concatenate(parts)[is_held_out]


def _is_held_out(hashes: NDArray[np.uint64], fraction: float) -> NDArray[np.bool_]:
    """Where a prompt's hash is in the lowest `fraction` of its range: neither order nor kind of data moves a prompt."""
    if np.count_nonzero(np.diff(np.sort(hashes))) + 1 < MIN_PROMPTS_TO_HOLD_OUT:
        fraction = 0
    bound = int(fraction * 2**64)
    prompts, uses = np.unique(hashes[hashes < bound], return_counts=True)
    common = prompts[uses > max(50, len(hashes) // 100)]  # "Hello" may open a large part of all conversations
    # Halving, unlike taking the first 500, gives the same bound when a few rows are added or skipped.
    while np.count_nonzero(prompts < bound) > MAX_HELD_OUT_PROMPTS:
        bound //= 2
    return (hashes < bound) & ~np.isin(hashes, common)


def _mix(reader: Reader, sources: list[Source], parts: list[Indices]) -> Indices:
    """The smallest mixture in the given shares that has every row, or one of --max_samples rows."""
    weights = np.array(reader.data.dataset_weights)
    shares = weights / weights.sum()
    total = min(max(np.array([len(rows) for rows in parts]) / shares), reader.data.max_samples or np.inf)
    if total > MAX_MIXTURE_GROWTH * sum(map(len, parts)):
        raise ValueError(
            f"--dataset_weights would repeat the data to {total:,.0f} rows; even them out, or set --max_samples"
        )
    counts = np.diff(np.round(np.cumsum(shares) * total), prepend=0).astype(int)  # rounded so as to add up
    mixed = []
    for source, rows, count in zip(sources, parts, counts, strict=True):
        logger.info("%s: %d rows of the mixture, from %d.", source.description, count, len(rows))
        repeats, rest = divmod(count, len(rows) or 1)
        mixed += [np.tile(rows, repeats), reader.sample(rows, rest)]
    return np.concatenate(mixed)
