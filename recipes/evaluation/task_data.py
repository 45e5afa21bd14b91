"""A task's rows, read by the same code as training data."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from random import Random
from typing import Any, TypeVar

import numpy as np
from datasets import Dataset

from inkgpt.recipes.data import DataArguments, Kind, report_skipped
from inkgpt.recipes.data.columns import Columns, Fields, fold
from inkgpt.recipes.data.messages import UnusableRow
from inkgpt.recipes.data.reader import Reader
from inkgpt.recipes.data.sources import Source, open_source
from inkgpt.recipes.evaluation.arguments import EvalArguments

logger = logging.getLogger(__name__)

Item = TypeVar("Item")


class TaskColumns(Columns):
    """The columns of a layout that training has no use for. `names` gives each field's usual column names."""

    def __init__(
        self, names: Mapping[str, str], needs: Sequence[set[str]], pairs: Sequence[str] | None, kind: Any = "task"
    ) -> None:
        super().__init__("prompt")
        self.kind, self.needs = kind, needs
        self.usual = {fold(name): field for field, usual in names.items() for name in [field, *usual.split()]}
        self.named: dict[str, str] = {}
        for pair in pairs or ():
            field, _, column = map(fold, pair.partition("="))
            if field not in self.usual or not column:
                raise ValueError(f"--columns {pair}: write FIELD=COLUMN, with a field of {', '.join(names)}")
            self.named[column] = self.usual[field]
        self._unseen = set(self.named)

    def layout(self, names: Iterable[str]) -> dict[str, list[str]]:
        usual: dict[str, list[str]] = {}
        named: dict[str, list[str]] = {}
        for name in names:
            if (folded := fold(name)) in self.named:
                named.setdefault(self.named[folded], []).append(name)
            elif folded in self.usual:
                usual.setdefault(self.usual[folded], []).append(name)
        return usual | named

    def describe_unknown(self, names: Iterable[str]) -> str:
        found = ", ".join(repr(name[:40]) for name in list(names)[:30]) or "none"
        wanted = "; or ".join(", ".join(sorted(fields)) for fields in self.needs)
        return f"the task needs the columns {wanted}; found {found}. Say which is which with --columns FIELD=COLUMN"

    def _is_enough(self, layout: dict[str, list[str]]) -> bool:
        return any(needed <= layout.keys() for needed in self.needs)


def data_arguments(args: EvalArguments, **more: Any) -> DataArguments:
    shared = {name: getattr(args, name) for name in ("dataset_config", "encoding", "max_skipped_fraction")}
    return DataArguments(**shared, **more)


def split_of(source: Source, wanted: str | None) -> str:
    split = source.test_split(wanted) or source.train_split("train")
    if split not in source.splits:
        raise ValueError(f"{source.description} has the splits {', '.join(source.splits)}; choose a --dataset_split")
    return split


def read_records(data: list[str] | None, kind: Kind, args: EvalArguments) -> tuple[Dataset, str]:
    """As `load_records`, from the held-out split where there is one, and with a description."""
    with closing(Reader(data_arguments(args, columns=args.columns), kind)) as reader:
        sources = reader.open(data)
        rows = np.concatenate([reader.read(source, split_of(source, args.dataset_split)) for source in sources])
        reader.columns.check_all_found()
        records = reader.spool.to_dataset(reader.sample(rows, args.max_samples), with_origin=False)
        return records, ", ".join(source.description for source in sources)


def read_rows(
    data: list[str], columns: TaskColumns, parse: Callable[[Fields], Item], args: EvalArguments
) -> tuple[dict[str, Item], str]:
    """What `parse` makes of every row, by the row's origin, and a description of the data."""
    settings = data_arguments(args)
    sources = [open_source(name, settings, columns) for name in data]
    items: dict[str, Item] = {}
    skipped = []
    for source in sources:
        for origin, row in source.split(split_of(source, args.dataset_split)):
            try:
                item = parse(columns.fields(row))
            except UnusableRow as cause:
                skipped.append(f"{origin}: {cause}")
            except ValueError as error:
                raise ValueError(f"{origin}: {error}") from error
            else:  # a list of records on one line gives them all one origin
                items[f"{origin} (record {len(items) + 1})" if origin in items else origin] = item
    description = ", ".join(source.description for source in sources)
    if not items and not skipped:
        raise ValueError(f"{description} has no rows")
    report_skipped(skipped, len(items) + len(skipped), args.max_skipped_fraction)
    columns.check_all_found()
    return items, description


def sample(items: Sequence[Item], count: int | None) -> list[Item]:
    """The same rows for every model and in every run, in their own order."""
    chosen = Random(0).sample(range(len(items)), min(count or len(items), len(items)))
    return [items[index] for index in sorted(chosen)]


def require_data(task: str, data: list[str] | None) -> list[str]:
    if data is None:
        raise ValueError(f"{task} needs data: --tasks {task}=FILE")
    return data
