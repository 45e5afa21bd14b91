"""Local files in place of a benchmark's Hub dataset, in the form that its authors published or that the Hub has."""

import glob
import re
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset

from inkgpt.recipes.data.columns import fold
from inkgpt.recipes.data.sources import FORMATS, PLAIN_TEXT, open_source
from inkgpt.recipes.data.text_files import format_of
from inkgpt.recipes.evaluation.arguments import EvalArguments
from inkgpt.recipes.evaluation.task_data import TaskColumns, data_arguments, split_of

Row = dict[str, Any]
COLUMN_NAME = re.compile(r"[A-Za-z_][\w.-]*", re.ASCII)
WRAPPER_KEYS = {"data", "version", "rows", "records", "examples"}  # of a JSON object that only holds the rows


class AnyColumns(TaskColumns):
    """Only a task's templates know its columns. A table's header is its row with the most names in it."""

    def __init__(self) -> None:
        super().__init__({}, [], None)

    def layout(self, names: Iterable[str]) -> dict[str, list[str]]:
        return {name: [name] for name in names if COLUMN_NAME.fullmatch(name.strip())}

    def describe_unknown(self, names: Iterable[str]) -> str:
        return "the first row must name the benchmark's columns"

    def _is_enough(self, layout: dict[str, list[str]]) -> bool:
        return bool(layout.keys() - WRAPPER_KEYS)


@dataclass
class LocalData:
    description: str
    rows: Dataset
    origins: list[str]
    examples: Dataset | None  # for few-shot prompts
    gaps: dict[str, str]  # columns that were left out, and the first row that has no value for each


def read_local(data: list[str], subset: str | None, args: EvalArguments) -> LocalData:
    """Beside other files, those named `train` are the few-shot examples, or else those named `dev` beside `test`.

    For one `subset` of a group, only the files with its name are read, as in CMMLU's test/anatomy.csv.
    """
    words = {path: found for name in data for path, found in files_of(name).items()}
    if subset is not None:
        words = {path: found for path, found in words.items() if subset in (path.name.split(".")[0], path.parent.name)}
        if not words:
            raise FileNotFoundError(
                f"{', '.join(data)}: a group needs a folder with a file for each part, such as {subset}.csv"
            )

    def named(*splits: str) -> list[Path]:
        return [path for path in words if words[path].intersection(splits)]

    examples = named("train") or (named("dev") if named("test") else [])
    others = [path for path in words if path not in examples]
    validation, test = named("val", "valid", "validation"), named("test")
    if args.dataset_split:
        if not (questions := named(args.dataset_split.lower())):
            raise ValueError(f"{', '.join(data)} has no file named after --dataset_split {args.dataset_split}")
    else:
        has_splits = examples or (validation and test)
        questions = ((validation or test) if has_splits else others) or others or examples
    examples = [path for path in examples if path not in questions]
    origins, rows = zip(*located_rows(questions, args), strict=True)
    gaps = {
        name: origin
        for name in dict.fromkeys(name for row in rows for name in row)
        if (origin := next((at for at, row in zip(origins, rows, strict=True) if row.get(name) is None), None))
    }
    description = ", ".join(Path(name).name for name in data)
    shots = as_dataset([row for _, row in located_rows(examples, args)], gaps, description) if examples else None
    return LocalData(description, as_dataset(rows, gaps, description), list(origins), shots, gaps)


def files_of(name: str) -> dict[Path, set[str]]:
    """Each file, with the words of its path below what was named."""
    path = Path(name).expanduser()
    if path.is_file():
        return {path: set(re.findall("[a-z]+", path.name.lower()))}
    pattern = f"{glob.escape(str(path))}/**" if path.is_dir() else str(path)
    found = [Path(match) for match in sorted(glob.glob(pattern, recursive=True))]  # noqa: PTH207
    files = [file for file in found if file.is_file() and format_of(file.name) in set(FORMATS) - set(PLAIN_TEXT)]
    if not files:
        raise FileNotFoundError(f"{name}: no such data file, or folder of them")
    depth = len(path.parts) - (not path.is_dir())
    return {file: set(re.findall("[a-z]+", "/".join(file.parts[depth:]).lower())) for file in files}


def located_rows(files: list[Path], args: EvalArguments) -> list[tuple[str, Row]]:
    renamed = {fold(column): field.strip() for field, _, column in (pair.partition("=") for pair in args.columns or ())}
    rows = []
    for path in files:
        source = open_source(str(path), data_arguments(args), AnyColumns())
        for origin, row in source.split(split_of(source, None)):
            if missing := renamed.keys() - set(map(fold, row)):
                raise ValueError(f"{origin}: --columns names {min(missing)!r}, which this row lacks")
            kept = {name: value for name, value in row.items() if name.strip() not in renamed.values()}
            kept |= {name: value for name, value in row.items() if fold(name) in renamed}
            named = {renamed.get(fold(name), name.strip()): value for name, value in kept.items() if name.strip()}
            rows.append((origin, {name: as_on_the_hub(name, value) for name, value in named.items()}))
    if not rows:
        raise ValueError(f"{', '.join(path.name for path in files)} has no rows")
    return rows


def as_on_the_hub(column: str, value: Any) -> Any:
    if column == "label" and re.fullmatch(r"-?\d{1,9}(\.0+)?|true|false", text := str(value).strip().lower()):
        return int(float(text.replace("true", "1").replace("false", "0")))
    if column in ("mc1_targets", "mc2_targets") and isinstance(value, dict) and "choices" not in value:
        choices = sorted(value, key=lambda choice: not value[choice])  # TruthfulQA's tasks expect the truth first
        return {"choices": choices, "labels": [int(value[choice]) for choice in choices]}
    return str(value) if isinstance(value, Decimal) else value


def as_dataset(rows: Iterable[Row], gaps: dict[str, str], description: str) -> Dataset:
    """Without the columns that have gaps, where a template would write "None"."""
    try:
        return Dataset.from_list([{name: value for name, value in row.items() if name not in gaps} for row in rows])
    except (pa.ArrowException, OverflowError) as error:
        raise ValueError(f"{description}: a column holds values of different types: {error}") from error
