"""The data flags that every recipe takes."""

import math
from dataclasses import dataclass, field

MAX_SKIPPED_FRACTION = 0.2


@dataclass
class DataArguments:
    dataset_name: list[str] | None = field(
        default=None,
        metadata={"help": "Files, folders, globs, saved datasets or Hub ids. Left out: the bundled samples."},
    )
    dataset_config: str | None = field(default=None, metadata={"help": "The configuration of a Hub dataset."})
    dataset_train_split: str = field(default="train", metadata={"help": "The split to train on."})
    dataset_test_split: str | None = field(
        default=None,
        metadata={"help": "The split to evaluate on. Left out: `validation` or `test`, or else held-out prompts."},
    )
    dataset_streaming: bool = field(
        default=False,
        metadata={"help": "Read only the first --max_samples rows of each source, without downloading the rest."},
    )
    dataset_weights: list[float] | None = field(
        default=None,
        metadata={"help": "Each source's share of the training rows. A source that is too small is repeated."},
    )
    eval_dataset_name: list[str] | None = field(
        default=None, metadata={"help": "Data to evaluate on, in place of a split of --dataset_name."}
    )
    columns: list[str] | None = field(
        default=None,
        metadata={"help": "FIELD=COLUMN for columns with other names, such as: question=Frage answer=Antwort."},
    )
    encoding: str = field(
        default="utf-8", metadata={"help": "The encoding of text files that have no byte-order mark, such as gbk."}
    )
    max_samples: int | None = field(
        default=None, metadata={"help": "Train on at most this many rows: a fixed sample from all over the data."}
    )
    eval_fraction: float = field(
        default=0.1, metadata={"help": "The share of prompts to hold out (500 at most) when there is no test split."}
    )
    max_skipped_fraction: float = field(
        default=MAX_SKIPPED_FRACTION, metadata={"help": "Stop if a larger share of the rows than this is unusable."}
    )

    def __post_init__(self) -> None:
        self.dataset_name = _as_list(self.dataset_name)
        self.eval_dataset_name = _as_list(self.eval_dataset_name)
        self.columns = _as_list(self.columns)
        if problems := self._problems():
            raise ValueError("; ".join(problems))

    def _problems(self) -> list[str]:
        weights, problems = self.dataset_weights, []
        if weights is not None and len(weights) != len(self.dataset_name or []):
            problems.append("--dataset_weights needs one weight for each --dataset_name")
        problems += self._weight_problems()
        if self.max_samples is not None and self.max_samples < 1:
            problems.append("--max_samples must be at least 1")
        if self.dataset_streaming and self.max_samples is None:
            problems.append("--dataset_streaming needs --max_samples, the number of rows to read")
        if not 0 <= self.eval_fraction <= 0.5:
            problems.append("--eval_fraction must be between 0 and 0.5")
        if not 0 <= self.max_skipped_fraction <= 1:
            problems.append("--max_skipped_fraction must be between 0 and 1")
        return problems

    def _weight_problems(self) -> list[str]:
        are_positive = all(0 < weight < math.inf for weight in self.dataset_weights or [])
        return [] if are_positive else ["--dataset_weights must be positive"]


def _as_list(value: object) -> list[str] | None:
    """What the command line would have given, from the forms that come naturally in YAML and Python."""
    if value is None:
        return None
    if isinstance(value, dict):
        return [f"{key}={item}" for key, item in value.items()]
    return [str(item) for item in (value if isinstance(value, list | tuple) else [value])]
