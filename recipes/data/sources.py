"""From a name that the user typed to the rows behind it: files, folders, globs, saved datasets and the Hub."""

import glob
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from inkgpt.recipes.data.arguments import DataArguments
from inkgpt.recipes.data.columns import Columns
from inkgpt.recipes.data.json_files import read_json
from inkgpt.recipes.data.tables import read_delimited, read_workbook
from inkgpt.recipes.data.text_files import File, Rows, format_of, read_documents, read_lines, read_prompt_lines

logger = logging.getLogger(__name__)

SAMPLES = Path(__file__).parent / "samples"
SAMPLES_DESCRIPTION = "InkGPT's bundled samples (model-written)"
JSON = (".json", ".jsonl", ".ndjson")
DELIMITED = (".csv", ".tsv")
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
PLAIN_TEXT = (".txt", ".md", ".markdown")
FORMATS = (*JSON, *DELIMITED, *WORKBOOKS, ".parquet", *PLAIN_TEXT)
HELD_OUT_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")  # in order of preference
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_NOT_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?|all_results)(\.|$)", re.IGNORECASE)
_CORPUS_REPORTS = ("README.md", "all_results.json", "removed.log")  # what `prepare_corpus` writes beside its corpus

SplitReaders = dict[str, Callable[[], Rows]]


@dataclass
class Source:
    description: str  # fit for a public model card: never a local path
    splits: SplitReaders
    hub_id: str | None = None

    def split(self, name: str) -> Rows:
        if name not in self.splits:
            raise ValueError(
                f"{self.description} has no split {name!r}, only {', '.join(self.splits)}. "
                "Choose with --dataset_train_split and --dataset_test_split"
            )
        return self.splits[name]()

    def train_split(self, wanted: str) -> str:
        return next(iter(self.splits)) if wanted == "train" and len(self.splits) == 1 else wanted

    def test_split(self, wanted: str | None, besides: str | None = None) -> str | None:
        return wanted or next((name for name in HELD_OUT_SPLITS if name in self.splits and name != besides), None)


def open_source(name: str | None, data: DataArguments, columns: Columns) -> Source:
    if name is None:
        logger.info("No --dataset_name given: using %s.", SAMPLES_DESCRIPTION)
        files = [File(f"samples/{split}.jsonl", SAMPLES / f"{split}.jsonl", "utf-8") for split in ("train", "test")]
        return Source(SAMPLES_DESCRIPTION, _file_splits({"train": files[:1], "test": files[1:]}, columns))
    if not name.strip():
        raise ValueError("--dataset_name is empty")
    path = Path(name).expanduser()
    if path.is_file():
        return Source(path.name, _file_splits({"train": [File(path.name, path, data.encoding)]}, columns))
    if (path / "dataset_dict.json").is_file() or all((path / n).is_file() for n in ("state.json", "dataset_info.json")):
        label = path.resolve().name
        return Source(label, _dataset_splits(label, datasets.load_from_disk(str(path))))
    if path.is_dir() or any(wildcard in name for wildcard in "*?["):
        files = _find_files(path, data.encoding, columns)
        description = ", ".join(Path(file.name).name for file in files[:3])
        description += f" and {len(files) - 3} more" if len(files) > 3 else ""
        return Source(description, _file_splits(_group_by_split(files), columns))
    # A mistyped path is not sent to the Hub.
    if _HUB_ID.fullmatch(name) and format_of(name) not in FORMATS and not path.parent.is_dir():
        return Source(name, _hub_splits(name, data, columns), hub_id=name)
    raise FileNotFoundError(f"{name}: no such file or folder (a Hub id looks like owner/name)")


def _find_files(path: Path, encoding: str, columns: Columns) -> list[File]:
    """The data files in a folder or matching a glob, named from the folder that they share."""
    pattern = f"{glob.escape(str(path))}/**" if path.is_dir() else str(path)
    # glob, unlike Path.glob, leaves out hidden files and takes absolute patterns. "~$" marks Excel's lock files.
    found = [Path(match).absolute() for match in sorted(glob.glob(pattern, recursive=True))]  # noqa: PTH207
    found = [file for file in found if file.is_file() and not file.name.startswith("~$")]
    formats = set(FORMATS) - set(PLAIN_TEXT if columns.kind in ("chat", "preference") else ())
    files = [file for file in found if format_of(file.name) in formats and not _NOT_DATA.match(file.name)]
    if not files:
        raise FileNotFoundError(f"{path}: no {columns.kind} data files there ({' '.join(sorted(formats))})")
    reports = {file.with_name(name) for file in files if file.name == "corpus.parquet" for name in _CORPUS_REPORTS}
    if others := sorted(file.name for file in set(found) - set(files) - reports):
        logger.info("Left out %d files that are not %s data: %s", len(others), columns.kind, ", ".join(others[:10]))
    root = os.path.commonpath([file.parent for file in files])
    return [File(file.relative_to(root).as_posix(), file, encoding) for file in files]


def _group_by_split(files: list[File]) -> dict[str, list[File]]:
    """Beside files named `train`, those named `test`, `validation` and so on are splits of their own."""
    words = {file: re.findall("[a-z]+", file.name.lower()) for file in files}
    if not any("train" in found for found in words.values()):
        return {"train": files}
    splits: dict[str, list[File]] = {}
    for file in files:
        split = next((word for word in ("train", *HELD_OUT_SPLITS) if word in words[file]), "train")
        splits.setdefault(split, []).append(file)
        if split != "train":
            logger.info("%s is in the %s split, going by its name.", file.name, split)
    return splits


def _file_splits(splits: dict[str, list[File]], columns: Columns) -> SplitReaders:
    def rows(files: list[File]) -> Rows:
        for file in files:
            yield from _read_file(file, columns)

    return {split: partial(rows, files) for split, files in splits.items()}


def _read_file(file: File, columns: Columns) -> Rows:
    suffix = format_of(file.name)
    if suffix in JSON:
        return read_json(file, columns)
    if suffix in WORKBOOKS:
        return read_workbook(file, columns)
    if suffix == ".parquet":
        return _numbered(_read_parquet(file), file.name)
    if suffix in PLAIN_TEXT and columns.kind == "text":
        return read_documents(file)
    if suffix in PLAIN_TEXT and columns.kind in ("prompt", "question"):
        return read_prompt_lines(file)
    if (
        suffix == ".txt"
        and columns.kind == "labelled"
        and not any("\t" in line for line in islice(read_lines(file), 9))
    ):
        return _read_class(file)
    if suffix in DELIMITED or suffix == ".txt":  # Excel saves "Unicode Text" as a tab-separated .txt
        return read_delimited(file, columns)
    known = " ".join(known for known in FORMATS if known not in PLAIN_TEXT or columns.kind in ("text", "prompt"))
    raise ValueError(f"{file.name}: {columns.kind} data is read from files that end in {known}")


def _read_class(file: File) -> Rows:
    """`good/1.txt` is one text of the class `good`, and `good.txt` has one on each line."""
    path = PurePosixPath(file.name)
    if path.parent.name.lower() not in ("", "train", *HELD_OUT_SPLITS):
        return ((origin, row | {"label": path.parent.name}) for origin, row in read_documents(file))
    label = path.name[: path.name.lower().rindex(".txt")]
    return ((origin, row | {"label": label}) for origin, row in read_prompt_lines(file))


def _read_parquet(file: File) -> Iterator[dict[str, Any]]:
    try:
        with file.open() as stream:
            for batch in pq.ParquetFile(stream, buffer_size=1 << 20).iter_batches(batch_size=256):
                yield from batch.to_pylist()
    except (pa.ArrowException, EOFError) as error:
        raise ValueError(f"{file.name} cannot be read as Parquet: {error}") from error


def _hub_splits(hub_id: str, data: DataArguments, columns: Columns) -> SplitReaders:
    try:
        builder = datasets.load_dataset_builder(hub_id, data.dataset_config)
        if _is_plain_csv(builder):  # `datasets` would read 007 as 7, and NA as nothing
            files = {
                str(split): [File(f"{hub_id}, {url.rpartition('/')[2]}", url, data.encoding) for url in urls]
                for split, urls in builder.config.data_files.items()
            }
            return _file_splits(files, columns)
        if data.dataset_streaming:
            return _dataset_splits(hub_id, builder.as_streaming_dataset())
        builder.download_and_prepare()
        return _dataset_splits(hub_id, builder.as_dataset())
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        cause = error.__cause__ if isinstance(error, datasets.exceptions.DatasetGenerationError) else error
        raise ValueError(
            f"{hub_id} is not a local path, and loading it from the Hub failed: {cause or error}"
        ) from error


def _is_plain_csv(builder: Any) -> bool:
    if builder.name != "csv" or builder.config.column_names or builder.config.names:
        return False
    return all(format_of(url) in DELIMITED for urls in builder.config.data_files.values() for url in urls)


def _dataset_splits(name: str, loaded: Any) -> SplitReaders:
    splits = loaded if isinstance(loaded, dict) else {"train": loaded}
    return {
        str(split): partial(_numbered, rows.with_format(None), f"{name}, {split}") for split, rows in splits.items()
    }


def _numbered(rows: Iterable[dict[str, Any]], name: str) -> Rows:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))
