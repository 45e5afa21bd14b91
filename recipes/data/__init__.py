"""People's files and Hub datasets, read as they are into TRL's columns."""

from inkgpt.recipes.data.arguments import DataArguments
from inkgpt.recipes.data.columns import Kind
from inkgpt.recipes.data.reader import load_records, report_skipped
from inkgpt.recipes.data.splits import Splits, load_splits

__all__ = ["DataArguments", "Kind", "Splits", "load_records", "load_splits", "report_skipped"]
