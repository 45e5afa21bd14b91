"""Votes as preference pairs, in a JSON Lines file that `inkgpt reward` and `inkgpt dpo` read."""

import json
import os
import shutil
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock

from inkgpt.tokenizer import Messages


@dataclass(frozen=True)
class Candidate:
    model: str
    text: str


class VoteFile:
    """Several pages may share one file. Whatever fails, and whenever, the file holds whole votes only."""

    def __init__(self, path: str | Path) -> None:
        """Refuses now a file that a vote could not be added to."""
        self.path = Path(path).expanduser().resolve()
        if self.path.suffix != ".jsonl":
            raise ValueError(f"votes are saved as JSON Lines, so the name of {path} must end in .jsonl")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # Hidden, so that the folder can be given as a data set.
        self.draft = self.path.with_name(f".{self.path.name}.partial")
        self.lock = FileLock(self.path.with_name(f".{self.path.name}.lock"))
        with self.lock:
            for number, line in enumerate(self.saved().splitlines(), 1):
                if line.strip() and not is_pair(line):
                    raise ValueError(f"{path}, line {number}, is not a vote in UTF-8 JSON; name another --votes_file")

    def saved(self) -> bytes:
        return self.path.read_bytes() if self.path.exists() else b""

    def add(self, prompt: Messages, chosen: Candidate, rejected: Candidate) -> None:
        """Returns once the vote is on disk. People vote slowly enough for the whole file to be replaced each time."""
        vote = {
            "prompt": prompt,
            "chosen": [{"role": "assistant", "content": chosen.text}],
            "rejected": [{"role": "assistant", "content": rejected.text}],
            "chosen_model": chosen.model,
            "rejected_model": rejected.model,
            "voted_at": datetime.now(UTC).isoformat(timespec="seconds"),
        }
        with self.lock:
            saved = self.saved()
            gap = b"\n" if saved and not saved.endswith(b"\n") else b""
            with self.draft.open("wb") as file:
                if saved:
                    shutil.copymode(self.path, self.draft)
                file.write(saved + gap + json.dumps(vote, ensure_ascii=False).encode() + b"\n")
                file.flush()
                os.fsync(file.fileno())
            self.draft.replace(self.path)


def is_pair(line: bytes) -> bool:
    try:
        row = json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return False
    return isinstance(row, dict) and row.keys() >= {"chosen", "rejected"}
