"""run.json: which run an output folder belongs to, and how far it got."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from inkgpt.recipes.training import checkpoint

FILE = "run.json"
FORMAT = 1
KNOWN_BY_CONTENTS = {
    "model": "the model differs",
    "reward model": "the reward model differs",
    "data": "the data differs, or which of its rows are held out",
}


@dataclass
class RunRecord:
    identity: dict[str, Any]
    finished_steps: int = 0  # the step at which the folder's model was written
    format: int = FORMAT

    @classmethod
    def read(cls, folder: Path) -> "RunRecord | None":
        """The folder's record, or None if the folder is free. One that holds anything else is refused."""
        path = folder / FILE
        if not path.exists():
            if others := sorted(entry.name for entry in folder.glob("[!.]*") if entry.suffix not in (".log", ".out")):
                raise FileExistsError(
                    f"{folder} holds {others[0]}, which no InkGPT run wrote. Choose an empty or new --output_dir."
                )
            return None
        try:
            record = cls(**checkpoint.read_json(path))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path} is not the record of an InkGPT run: {error}") from error
        if record.format > FORMAT:
            raise ValueError(f"{path} was written by a newer InkGPT; upgrade to continue that run")
        return record

    def write(self, folder: Path) -> None:
        with checkpoint.staging(folder) as staged:
            (staged / FILE).write_text(json.dumps(asdict(self), indent=2), encoding="utf-8")
        (staged / FILE).replace(folder / FILE)
        staged.rmdir()

    def differences(self, identity: dict[str, Any]) -> list[str]:
        old, new = json.loads(json.dumps([self.identity, identity]))  # as the file would hold them
        changed = [name for name in old if name in new and old[name] != new[name]]
        if "recipe" in changed:
            return [f"it is a run of {old['recipe']}"]
        return [KNOWN_BY_CONTENTS.get(name, f"{name} was {old[name]} and is now {new[name]}") for name in changed]
