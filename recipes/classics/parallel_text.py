"""Sentences and their translations."""

from pathlib import Path

import xxhash

from inkgpt.recipes.data import load_records
from inkgpt.recipes.data.arguments import MAX_SKIPPED_FRACTION
from inkgpt.recipes.evaluation.parallel_text import Pair, is_tab_separated, pairs_of, tab_separated

HELD_OUT_SHARE, MOST_HELD_OUT = 0.1, 500


def read_pairs(
    name: str, columns: list[str] | None, encoding: str, max_skipped_fraction: float = MAX_SKIPPED_FRACTION
) -> list[Pair]:
    """Named columns of any data file, or else the first two of a tab-separated one, as Tatoeba's are."""
    if columns:
        roles = dict(zip(("question", "answer"), columns, strict=True))
        try:
            chats = load_records(
                name, "chat", columns=roles, encoding=encoding, max_skipped_fraction=max_skipped_fraction
            )["messages"]
        except ValueError as error:  # the reader's advice is about --columns, which here belongs to the corpus
            cause = str(error).partition(" Say which is which")[0]
            raise ValueError(f"with --parallel_columns {' '.join(columns)}: {cause}") from error
        return [(chat[-2]["content"].strip(), chat[-1]["content"].strip()) for chat in chats]
    if not is_tab_separated(name):
        raise ValueError(f"{name} is not a .tsv or .txt file, so name its two columns with --parallel_columns")
    return pairs_of(tab_separated(Path(name).expanduser(), encoding), max_skipped_fraction)


def split_pairs(pairs: list[Pair]) -> tuple[list[Pair], dict[str, list[str]]]:
    """The pairs to train on, and held-out sources with all their translations. No sentence is on both sides."""
    sources = sorted({source for source, _ in pairs}, key=lambda source: xxhash.xxh3_64_intdigest(source.encode()))
    count = min(MOST_HELD_OUT, int(HELD_OUT_SHARE * len(sources)))
    if not count:
        raise ValueError(f"--parallel_file has {len(sources)} different sentences, too few to hold a tenth out")
    held_out: dict[str, list[str]] = {source: [] for source in sources[:count]}
    for source, target in pairs:
        held_out.get(source, []).append(target)
    references = {target for targets in held_out.values() for target in targets}  # paraphrases share them
    if not (kept := [(source, target) for source, target in pairs if target not in references]):
        raise ValueError("every translation in --parallel_file is also a held-out one: are those the right columns?")
    return kept, held_out
