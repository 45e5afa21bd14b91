"""All that can be decided about a document by itself, on every core."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import xxhash

from inkgpt.recipes.data.corpus.arguments import CorpusArguments
from inkgpt.recipes.data.corpus.cleaning import clean
from inkgpt.recipes.data.corpus.duplicates import SIGNATURE_LENGTH, signature
from inkgpt.recipes.data.corpus.overlap import Overlap, split_sentences
from inkgpt.recipes.data.corpus.quality import FILTERS
from inkgpt.recipes.data.corpus.words import words_of
from inkgpt.recipes.data.texts import byte_sizes

STEPS = ["kept", "too_short", *FILTERS, "evaluation_overlap", "exact_duplicate", "near_duplicate"]
KEPT = STEPS.index("kept")
BOOK_CHARACTERS = 20_000  # a longer document loses only the sentences that overlap
EXCERPT_CHARACTERS = 200
BATCH_BYTES = 32_000_000
BYTES_WORTH_A_PROCESS = 20_000_000
SCHEMA = pa.schema(
    {
        "text": pa.string(),
        "origin": pa.string(),
        "step": pa.uint8(),  # the index in STEPS of what removes it
        "is_cleaned": pa.bool_(),
        "cut_bytes": pa.int64(),  # of overlap, from a document that goes on
        "overlap": pa.string(),  # an excerpt
        "digest": pa.uint64(),
        "signature": pa.binary(),
    }
)


@dataclass
class Screen:
    args: CorpusArguments
    overlap: Overlap

    def __call__(self, texts: list[str], origins: list[str]) -> pa.Table:
        rows = [self._document(text) | {"origin": origin} for text, origin in zip(texts, origins, strict=True)]
        return pa.Table.from_pylist(rows, SCHEMA)

    def _document(self, raw: str) -> dict[str, Any]:
        text = cleaned = clean(raw)
        words, shared = words_of(text), ""
        failed = (name for name, test in FILTERS.items() if name not in self.args.skip_filters and test(text, words))
        step = "too_short" if len(words) < self.args.min_words else next(failed, "kept")
        if step == "kept" and (marked := self.overlap.shared(words)).any():
            rest, shared = split_sentences(text, words.starts[marked])
            if len(text) > BOOK_CHARACTERS and len(rest) > len(shared):
                text = rest
            else:
                step = "evaluation_overlap"
        return {
            "text": text,
            "step": STEPS.index(step),
            "is_cleaned": cleaned != raw,
            "cut_bytes": 0 if text is cleaned else len(shared.encode()),
            "overlap": shared.strip()[:EXCERPT_CHARACTERS],
            "digest": xxhash.xxh3_64_intdigest(text.encode()),
            "signature": signature(words).tobytes() if step == "kept" else bytes(2 * SIGNATURE_LENGTH),
        }


def screen(rows: datasets.Dataset, args: CorpusArguments, overlap: Overlap, scratch: Path) -> pa.Table:
    """A row of SCHEMA for each document, memory-mapped from files in `scratch`."""
    sizes = byte_sizes(rows.data.table)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    processes = min(len(rows), args.num_proc or min(cores, math.ceil(sizes.sum() / BYTES_WORTH_A_PROCESS)))
    batch_size = min(1000, max(1, BATCH_BYTES // int(sizes.max())))
    screened = rows.map(
        Screen(args, overlap),
        input_columns=["text", "origin"],
        batched=True,
        batch_size=batch_size,
        writer_batch_size=batch_size,
        features=datasets.Features.from_arrow_schema(SCHEMA),
        cache_file_name=str(scratch / "screened.arrow"),
        new_fingerprint="screened",  # saves hashing the evaluation sets; the folder is new, so nothing is reused
        num_proc=processes if processes > 1 else None,
        desc="Screening",
    )
    return screened.data.table
