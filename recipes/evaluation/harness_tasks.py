"""From a name to the tasks of lm-evaluation-harness that it stands for, ready to run."""

import logging
import re
from collections import defaultdict
from contextlib import AbstractContextManager
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import lm_eval.tasks
import lm_eval.utils
from datasets.exceptions import DatasetsError
from jinja2 import UndefinedError
from lm_eval.tasks import TaskManager

from inkgpt.recipes.evaluation.arguments import TASKS, EvalArguments
from inkgpt.recipes.evaluation.harness_files import LocalData, read_local

logger = logging.getLogger(__name__)

ALIASES = {
    "lambada": ["lambada_openai"],
    "crows_pairs": ["crows_pairs_english"],
    "truthfulqa": ["truthfulqa_mc1", "truthfulqa_mc2"],
    "super_glue": ["super-glue-lm-eval-v1"],
    "superglue": ["super-glue-lm-eval-v1"],
}


@cache
def find_manager(name: str) -> tuple[TaskManager, str]:
    """An index that has `name`, and the task's name there.

    The whole index is 14,000 YAML files, so the folders likeliest to hold a single task are tried first.
    """
    if name.endswith((".yaml", ".yml")):
        path = Path(name).expanduser().resolve()
        if not path.is_file():
            raise FileNotFoundError(f"there is no task file {name}")
        manager = TaskManager(include_path=path.parent, include_defaults=False)
        if found := [key for key, entry in manager.task_index.items() if entry.yaml_path == path]:
            return (manager if found[0] in manager.all_subtasks else TaskManager(include_path=path.parent)), found[0]
        raise ValueError(f"{name} is not a task of lm-evaluation-harness: it must be valid YAML with a `task` key")
    root, parts = Path(lm_eval.tasks.__file__).parent, re.findall("[a-z0-9]+", name)
    for folder in (*("_".join(parts[:size]) for size in (1, 2) if parts), "super_glue", "glue"):
        manager = TaskManager(include_path=root / folder, include_defaults=False)
        if name in manager.all_subtasks:
            return manager, name
    manager = whole_index()
    if name not in manager.all_tasks:
        near = get_close_matches(name.lower(), [*TASKS, *ALIASES, *manager.all_tasks])
        raise ValueError(f"there is no task {name!r}" + (f"; did you mean {' or '.join(near)}?" if near else ""))
    return manager, name


def compiling_templates_once() -> AbstractContextManager[Any]:
    """The harness compiles a task's templates again for every row, which takes a tenth as long as GPT-2's scoring."""
    return patch.object(lm_eval.utils.env, "from_string", cache(lm_eval.utils.env.from_string))


@cache
def whole_index() -> TaskManager:
    logger.info("Reading lm-evaluation-harness's list of tasks.")
    return TaskManager()


def members(manager: TaskManager, name: str) -> list[str]:
    """The single tasks under a name."""
    if name in manager.all_subtasks:
        return [name]
    entry = manager.task_index[name]
    children = sorted(entry.tags) if name in manager.all_tags else entry.cfg["task"]
    if not all(isinstance(child, str) and child in manager.task_index for child in children):
        raise ValueError(f"the group {name} changes its tasks' settings, and so can run only from the Hub")
    return [member for child in children for member in members(manager, child)]


def load_from_hub(name: str) -> dict[str, Any]:
    manager, known = find_manager(name)
    try:
        return manager.load([known])["tasks"]
    except (OSError, RuntimeError, DatasetsError, ImportError) as error:
        raise ValueError(
            f"{name} could not be loaded: {error}\nTo use a local copy of its data: --tasks {name}=FILE"
        ) from error


def load_from_files(name: str, data: list[str], args: EvalArguments) -> dict[str, tuple[Any, LocalData]]:
    manager, known = find_manager(name)
    configs = {member: manager.task_index[member].cfg for member in members(manager, known)}
    has_subsets = len({config.get("dataset_name") for config in configs.values()}) > 1
    tasks = {}
    for member, config in configs.items():
        local = read_local(data, (config.get("dataset_name") or member) if has_subsets else None, args)
        with compiling_templates_once():
            tasks[member] = build_on(local, manager, member), local
    return tasks


def build_on(local: LocalData, manager: TaskManager, name: str) -> Any:
    splits = defaultdict(lambda: local.examples or local.rows, test=local.rows)
    # Only a group's member can both inherit a listed task's settings and override them.
    member = {"task": name, "test_split": "test", "custom_dataset": lambda **_: splits}
    try:
        with patch.object(logging.getLogger("lm_eval.api.task"), "disabled", True):  # its advice is for its own flags
            task = manager.load([{"group": "local", "task": [member]}])["tasks"][name]
        rows = task.eval_docs
        origins = local.origins if len(rows) == len(local.rows) else [local.description] * len(rows)
        for origin, row in zip(origins if task.OUTPUT_TYPE == "multiple_choice" else origins[:1], rows, strict=False):
            check_answer(task, row, origin)
    except (LookupError, UndefinedError, TypeError, AttributeError) as error:
        gap = next(
            (f"{origin} has no {column!r}" for column, origin in local.gaps.items() if f"'{column}'" in str(error)),
            None,
        )
        raise ValueError(
            gap
            or f"{local.description} is not in the form of {name} ({type(error).__name__}: {error}). Its columns are "
            f"{', '.join(local.rows.column_names)}; --columns FIELD=COLUMN renames one"
        ) from error
    if local.examples is None and task.fewshot_cfg.samples is None:
        task.fewshot_cfg.split = "test"  # so that no question is among its own examples
    return task


def check_answer(task: Any, row: dict[str, Any], origin: str) -> None:
    """The harness marks a row wrong, and goes on, if its answer is missing or is none of its choices."""
    for setting in ("doc_to_text", "doc_to_target"):
        column = task.get_config(setting)
        if isinstance(column, str) and re.fullmatch(r"\w+", column) and not column.isdigit() and column not in row:
            raise KeyError(column)
    try:
        text, target = task.doc_to_text(row), task.doc_to_target(row)
    except (ValueError, IndexError) as error:
        raise ValueError(f"{origin}: {task.task_name} cannot use this row: {error}") from error
    if task.OUTPUT_TYPE == "multiple_choice" and not task.get_config("process_results"):
        choices, answer = task.doc_to_choice(row), text if task.multiple_input else target
        if task.task_name == "copa":  # it reads any label but 0 as the second choice
            answer = row["label"]
        if not isinstance(answer, list) and answer not in (choices if isinstance(answer, str) else range(len(choices))):
            raise ValueError(f"{origin}: the answer {answer!r} is none of the choices 0 to {len(choices) - 1}")
