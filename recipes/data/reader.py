"""The one reader behind every recipe."""

import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

import datasets
import numpy as np

from inkgpt.recipes.data.arguments import MAX_SKIPPED_FRACTION, DataArguments
from inkgpt.recipes.data.columns import Columns, Kind
from inkgpt.recipes.data.layouts import to_records
from inkgpt.recipes.data.messages import UnusableRow
from inkgpt.recipes.data.sources import Source, open_source
from inkgpt.recipes.data.spool import Indices, Spool

logger = logging.getLogger(__name__)

MAX_LISTED = 20

Name = str | os.PathLike[str]


def load_records(
    source: Name | Sequence[Name] | None,
    kind: Kind,
    *,
    split: str = "train",
    config: str | None = None,
    columns: Mapping[str, str] | Sequence[str] | None = None,
    encoding: str = "utf-8",
    streaming: bool = False,
    max_samples: int | None = None,
    max_skipped_fraction: float = MAX_SKIPPED_FRACTION,
) -> datasets.Dataset:
    """Files, folders, globs, saved datasets or Hub ids (None: the bundled samples), memory-mapped, in TRL's columns.

    "text" gives `text`, "chat" gives `messages`, "preference" gives `prompt`, `chosen` and `rejected`, and "prompt"
    gives `prompt`. "question" adds its `answer`, and "labelled" gives `text`, `label` and any `text_pair`.
    Data with tools also has `tools`, as JSON text.
    """
    loose: dict[str, Any] = {"dataset_name": source, "columns": columns}  # DataArguments makes lists of these
    data = DataArguments(
        **loose,
        dataset_config=config,
        dataset_streaming=streaming,
        encoding=encoding,
        max_samples=max_samples,
        max_skipped_fraction=max_skipped_fraction,
    )
    with closing(Reader(data, kind)) as reader:
        parts = [reader.read(found, found.train_split(split)) for found in reader.open(data.dataset_name)]
        reader.columns.check_all_found()
        return reader.spool.to_dataset(reader.sample(np.concatenate(parts), max_samples), with_origin=False)


def report_skipped(skipped: list[str], total: int, max_fraction: float) -> None:
    """List the rows that were left out, each as "origin: cause", and stop if they are too many of `total`."""
    listing = "".join(f"\n  {row}" for row in skipped[:MAX_LISTED])
    if len(skipped) > MAX_LISTED:
        listing += f"\n  and {len(skipped) - MAX_LISTED:,} more"
    if len(skipped) >= total:
        raise ValueError(f"none of the {total:,} rows can be used:{listing}" if total else "the data has no rows")
    if len(skipped) / total > max_fraction:
        raise ValueError(
            f"{len(skipped):,} of {total:,} rows cannot be used, which is more than "
            f"--max_skipped_fraction {max_fraction:g} allows:{listing}"
        )
    if skipped:
        logger.warning("Skipped %d of %d rows:%s", len(skipped), total, listing)


class Reader:
    """Reads any number of sources into one spool, and refers to their records by index."""

    def __init__(self, data: DataArguments, kind: Kind) -> None:
        self.data, self.kind = data, kind
        self.columns = Columns(kind, data.columns)
        self.spool = Spool()
        self.skipped: list[str] = []

    def close(self) -> None:
        self.spool.close()

    def open(self, names: list[str] | None) -> list[Source]:
        if names is None:
            return [open_source(None, self.data, self.columns)]
        if not names:
            raise ValueError("--dataset_name is empty")
        return [open_source(name, self.data, self.columns) for name in names]

    def read(self, source: Source, split: str) -> Indices:
        start, total, skipped = len(self.spool), 0, []
        notes: Counter[str] = Counter()
        first_noted: dict[str, str] = {}

        def note(what: str) -> None:
            notes[what] += 1
            first_noted.setdefault(what, origin)

        for origin, row in islice(source.split(split), self.data.max_samples if self.data.dataset_streaming else None):
            total += 1
            try:
                for record in to_records(self.columns.fields(row), self.kind, note):
                    self.spool.append(record, origin)
            except UnusableRow as cause:
                skipped.append(f"{origin}: {cause}")
            except ValueError as error:
                raise ValueError(f"{origin}: {error}") from error
        if not total:
            raise ValueError(f"{source.description} has no rows")
        for what, count in notes.items():
            logger.warning("In %d rows, %s (first in %s).", count, what, first_noted[what])
        report_skipped(skipped, total, self.data.max_skipped_fraction)
        self.skipped += skipped
        rows = np.arange(start, len(self.spool))
        return self._distinct(rows, source) if self.kind in ("prompt", "question") else rows

    def sample(self, rows: Indices, count: int | None) -> Indices:
        """At most `count` of the rows, in their order. Chosen by content, so a sorted file is sampled fairly."""
        if count is None or count >= len(rows):
            return rows
        return rows[np.sort(np.argsort(self.spool.content_hashes(rows), kind="stable")[:count])]

    def _distinct(self, rows: Indices, source: Source) -> Indices:
        firsts = np.sort(np.unique(self.spool.content_hashes(rows), return_index=True)[1])
        if len(firsts) < len(rows):
            logger.info("%s: %d repeated prompts are used once each.", source.description, len(rows) - len(firsts))
        return rows[firsts]
