"""The output folder of `constitutional`: a record that grows batch by batch, and the data sets made from it."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from inkgpt.recipes.assistant.revision import Revision
from inkgpt.recipes.training.run_record import RunRecord

RECORD = "revisions.jsonl"
# A model card names its data's files, so with these names it also says who labelled them.
SFT_DATA, PAIRS = "sft-model-labelled.jsonl", "pairs-model-labelled.jsonl"


class RevisionFolder:
    def __init__(self, path: Path, identity: dict[str, Any]) -> None:
        self.path, self.run = path, RunRecord(identity)
        earlier = RunRecord.read(path)
        if earlier and (differences := earlier.differences(identity)):
            raise ValueError(f"{path} holds another run: {'; '.join(differences)}. Choose a new --output_dir.")

    @contextmanager
    def held(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout as error:
            raise OSError(f"another run is writing to {self.path}") from error
        with lock:
            yield

    def revisions(self) -> Iterator[Revision]:
        """Those on the disk. A last line that an interrupted run left unfinished is removed."""
        if not (path := self.path / RECORD).exists():
            return
        with path.open("rb+") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):
                    file.truncate(file.tell() - len(line))
                    return
                try:
                    yield Revision(**json.loads(line))
                except (ValueError, TypeError) as error:
                    raise ValueError(f"{path}, line {number} is damaged; remove it and all after it") from error

    def append(self, revisions: list[Revision]) -> None:
        if not (self.path / RECORD).exists():  # not sooner, so that a run with a mistyped model claims nothing
            self.run.write(self.path)
        with (self.path / RECORD).open("ab") as file:
            file.writelines(json_lines(map(asdict, revisions)))
            file.flush()
            os.fsync(file.fileno())

    def write_data(self, critic: str) -> dict[str, int]:
        """Returns what became of the prompts."""
        results = Counter(dict.fromkeys(("prompts", "sft_rows", "pairs"), 0))
        for revision in self.revisions():
            results.update(prompts=1, sft_rows=bool(revision.sft_row()), pairs=bool(revision.pair_row()))
            results.update([outcome(revision), *(f"{reply}_cut_short" for reply in revision.cut_short)])
        mark = {"labelled_by": "model", "critic": critic}
        for name, row_of in ((SFT_DATA, Revision.sft_row), (PAIRS, Revision.pair_row)):
            if not (self.path / name).exists():  # a finished run's may have been edited since
                self.replace(name, json_lines(row | mark for row in map(row_of, self.revisions()) if row))
        self.replace("all_results.json", [json.dumps(results, indent=2).encode()])
        return dict(results)

    def replace(self, name: str, parts: Iterable[bytes]) -> None:
        unfinished = self.path / f".{name}"
        with unfinished.open("wb") as file:
            file.writelines(parts)
        unfinished.replace(self.path / name)


def outcome(revision: Revision) -> str:
    if revision.problem:
        return "skipped"
    if revision.revision == revision.draft:
        return "unchanged"
    if None in revision.revision_is_better:
        return "no_verdict"
    return {0: "revision_won", 1: "draft_won", None: "orders_disagreed"}[revision.comparison.winner]


def json_lines(rows: Iterable[dict[str, Any]]) -> Iterator[bytes]:
    return (json.dumps(row, ensure_ascii=False).encode(errors="replace") + b"\n" for row in rows)
