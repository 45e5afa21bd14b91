"""All that a run found, and its two JSON files."""

import json
import logging
import math
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from inkgpt import __version__
from inkgpt.recipes.evaluation.estimates import Estimate
from inkgpt.recipes.evaluation.inspection import Inspection
from inkgpt.recipes.evaluation.task import Outcome, Task

logger = logging.getLogger(__name__)

RESULTS, DETAILS, REPORT = "results.json", "details.json", "report.html"


@dataclass
class ModelResults:
    precision: str
    max_length: int
    outcomes: dict[str, Outcome] = field(default_factory=dict)  # by task
    sentences: dict[str, Inspection] = field(default_factory=dict)

    def figures(self) -> dict[str, dict[str, Estimate]]:
        """By task, a group being followed by its members."""
        tables = (({name: outcome.figures} | outcome.parts) for name, outcome in self.outcomes.items())
        return {name: figures for table in tables for name, figures in table.items() if figures}


@dataclass
class Results:
    tasks: list[Task]
    settings: dict[str, Any]
    model_count: int
    models: dict[str, ModelResults] = field(default_factory=dict)

    def data_of(self, name: str) -> str:
        """The description of a task's data, or of its group's."""
        outcomes = next(iter(self.models.values())).outcomes
        return next(task.description for task in self.tasks if name == task.name or name in outcomes[task.name].parts)

    def save(self, folder: Path) -> None:
        values, details = {}, {}
        for name, model in self.models.items():
            figures = model.figures().items()
            values[name] = {task: {key: found.value for key, found in table.items()} for task, table in figures}
            details[name] = {
                "precision": model.precision,
                "max_length": model.max_length,
                "figures": {task: {key: asdict(found) for key, found in table.items()} for task, table in figures},
                "log_probabilities": {text: found.log_probability for text, found in model.sentences.items()},
            }
        write_json(folder / RESULTS, values if self.model_count > 1 else next(iter(values.values())))
        data = {task.name: task.description for task in self.tasks}
        write_json(
            folder / DETAILS, {"inkgpt": __version__, "settings": self.settings, "data": data, "models": details}
        )


def write_json(path: Path, content: Any) -> None:
    def finite(value: Any) -> Any:  # JSON has no infinity
        if isinstance(value, dict):
            return {key: finite(item) for key, item in value.items()}
        return None if isinstance(value, float) and not math.isfinite(value) else value

    path.write_text(json.dumps(finite(content), indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def set_aside_earlier(folder: Path) -> None:
    """They may have taken hours."""
    if earlier := [folder / name for name in (RESULTS, DETAILS, REPORT) if (folder / name).exists()]:
        kept = next(path for number in count(1) if not (path := folder / f"earlier-{number}").exists())
        kept.mkdir()
        for file in earlier:
            file.rename(kept / file.name)
        logger.info("The earlier results are now in %s.", kept)
