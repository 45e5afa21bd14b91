"""Records kept on disk while they are read, then written out as memory-mapped datasets."""

import hashlib
import json
import tempfile
import uuid
from array import array
from collections.abc import Iterator
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from inkgpt.recipes.data.layouts import Record, as_turns
from inkgpt.recipes.data.text_files import MAX_RECORD_CHARACTERS, TOO_LONG

BATCH_BYTES = 2 << 20
ROLE_OF_COLUMN = {"messages": "user", "prompt": "user", "chosen": "assistant", "rejected": "assistant"}
_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":"))

Indices = NDArray[np.intp]


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def _opening(record: Record) -> str:
    """The text that decides which side of the held-out split a record is on: the same for every kind."""
    for column in ("text", "messages", "prompt", "chosen"):
        if turns := as_turns(record.get(column, ""), "user"):
            return next((turn for turn in turns if turn["role"] == "user"), turns[-1])["content"].strip()
    return ""


class Spool:
    """Memory holds 24 bytes a record. Column types are settled only at the end, so they may vary from row to row."""

    def __init__(self) -> None:
        self._folder = Path(datasets.config.HF_DATASETS_CACHE) / "inkgpt"
        self._folder.mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        self._offsets, self._content_hashes, self._prompt_hashes = array("Q", [0]), array("Q"), array("Q")
        self._origins = hashlib.sha256()
        self._columns: dict[str, None] = {}
        self._has_conversations = self._has_extra_fields = False

    def __len__(self) -> int:
        return len(self._content_hashes)

    def close(self) -> None:
        self._file.close()

    def append(self, record: Record, origin: str) -> None:
        size = 0
        for column, value in record.items():
            self._columns[column] = None
            if isinstance(value, str):
                size += len(value)
                continue
            self._has_conversations = True
            for message in value:
                size += len(message["content"])
                self._has_extra_fields |= len(message) > 2
        if size > MAX_RECORD_CHARACTERS:
            raise ValueError(TOO_LONG)
        try:
            content = _ENCODER.encode(record).encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the text holds half a character, {error.object[error.start]!a}") from error
        label = origin.encode(errors="backslashreplace")
        self._offsets.append(self._offsets[-1] + self._file.write(b"%b\n%b" % (content, label)))
        self._content_hashes.append(_hash(content))
        self._prompt_hashes.append(_hash(_opening(record).encode()))
        self._origins.update(label)

    def content_hashes(self, rows: Indices) -> NDArray[np.uint64]:
        return np.frombuffer(self._content_hashes, np.uint64)[rows]

    def prompt_hashes(self, rows: Indices) -> NDArray[np.uint64]:
        return np.frombuffer(self._prompt_hashes, np.uint64)[rows]

    def fingerprint(self, *parts: Indices) -> str:
        """A hash of what these records say, in order, wherever they came from."""
        digest = hashlib.sha256(repr([self._has_conversations, *map(len, parts)]).encode())
        for rows in parts:
            digest.update(self.content_hashes(rows).astype("<u8").tobytes())
        return digest.hexdigest()

    def to_dataset(self, rows: Indices, *, with_origin: bool) -> datasets.Dataset:
        """The file is named by its contents and appears whole, so it is never stale and ranks may race to write it."""
        features = self._features(with_origin)
        identity = f"{self.fingerprint(rows)} {features} {self._origins.hexdigest() if with_origin else ''}"
        name = hashlib.sha256(identity.encode() + rows.tobytes()).hexdigest()[:32]
        path = self._folder / f"{name}.arrow"
        if not path.exists():
            partial = self._folder / f"{uuid.uuid4().hex}.partial"
            try:
                schema = features.arrow_schema.with_metadata({"huggingface": json.dumps({"fingerprint": name})})
                with pa.OSFile(str(partial), "wb") as file, pa.ipc.new_stream(file, schema) as writer:
                    for batch in self._batches(rows):
                        writer.write_table(self._table(batch, schema))
                if not path.exists():  # another rank may have mapped its copy by now
                    partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
        return datasets.Dataset.from_file(str(path), info=datasets.DatasetInfo(features=features))

    def _features(self, with_origin: bool) -> datasets.Features:
        text = datasets.Value("string")
        # A struct would give every message the tool fields of any, as None, which chat templates take for present.
        message = datasets.Json() if self._has_extra_fields else {"role": text, "content": text}
        columns = [*self._columns, "origin"] if with_origin else self._columns
        return datasets.Features({name: datasets.List(message) if self._is_turns(name) else text for name in columns})

    def _is_turns(self, column: str) -> bool:
        return self._has_conversations and column in ROLE_OF_COLUMN

    def _batches(self, rows: Indices) -> Iterator[list[Record]]:
        batch, size = [], 0
        for row in rows:
            self._file.seek(self._offsets[row])
            entry = self._file.read(self._offsets[row + 1] - self._offsets[row])
            content, _, origin = entry.decode().partition("\n")
            batch.append(json.loads(content) | {"origin": origin})
            if (size := size + len(entry)) > BATCH_BYTES:
                yield batch
                batch, size = [], 0
        self._file.seek(self._offsets[-1])
        if batch:
            yield batch

    def _table(self, batch: list[Record], schema: pa.Schema) -> pa.Table:
        arrays = []
        for column in schema:
            values: list = [record.get(column.name) for record in batch]
            if self._is_turns(column.name):
                values = [as_turns(value, ROLE_OF_COLUMN[column.name]) for value in values]
            if self._is_turns(column.name) and self._has_extra_fields:
                arrays.append(pa.array([list(map(_ENCODER.encode, turns)) for turns in values]).cast(column.type))
            else:
                arrays.append(pa.array(values, column.type))
        return pa.Table.from_arrays(arrays, schema=schema)
