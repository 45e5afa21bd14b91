"""Documents kept apart by source, for work that weighs a source by its bytes and not by its rows."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from inkgpt.recipes.data.arguments import DataArguments
from inkgpt.recipes.data.reader import Reader
from inkgpt.recipes.data.sources import Source


@dataclass
class Texts:
    description: str
    rows: datasets.Dataset  # `text` and `origin`, memory-mapped

    @property
    def size(self) -> int:
        """In bytes of UTF-8."""
        return int(byte_sizes(self.rows.data.table).sum())

    def __iter__(self) -> Iterator[tuple[str, str]]:
        """Each document's origin and text."""
        for batch in self.rows.data.table.to_batches():
            yield from zip(batch["origin"].to_pylist(), batch["text"].to_pylist(), strict=True)


def byte_sizes(table: pa.Table) -> NDArray[np.int64]:
    return pc.binary_length(table["text"]).to_numpy().astype(np.int64)


def load_texts(data: DataArguments) -> list[Texts]:
    """The training split of each --dataset_name."""
    with closing(Reader(data, "text")) as reader:
        sources = reader.open(data.dataset_name)
        texts = [_read(reader, source, source.train_split(data.dataset_train_split)) for source in sources]
        reader.columns.check_all_found()
        return texts


def load_eval_texts(data: DataArguments) -> list[Texts]:
    """Each --eval_dataset_name, or else the --dataset_test_split of each source, if one is named."""
    names = data.eval_dataset_name or (data.dataset_name if data.dataset_test_split else None)
    with closing(Reader(data, "text")) as reader:
        sources = reader.open(names) if names else []
        return [
            _read(reader, source, source.test_split(data.dataset_test_split) or source.train_split("train"))
            for source in sources
        ]


def _read(reader: Reader, source: Source, split: str) -> Texts:
    rows = reader.sample(reader.read(source, split), reader.data.max_samples)
    return Texts(source.description, reader.spool.to_dataset(rows, with_origin=True))


def mixing_rates(sizes: list[int], weights: list[float] | None, limit: float) -> list[float]:
    """How often each source's text is used, in the smallest mixture that has all of it, or one of `limit` bytes."""
    shares = [weight / sum(weights or sizes) for weight in weights or sizes]
    total = min(limit, max(size / share for size, share in zip(sizes, shares, strict=True) if size))
    return [total * share / size if size else 0 for size, share in zip(sizes, shares, strict=True)]
