"""A task or group of lm-evaluation-harness: its own prompts and metrics, our scoring, and an interval for each."""

import logging
from collections import defaultdict
from typing import Any

import numpy as np
from lm_eval import evaluate

from inkgpt.recipes.evaluation import estimates
from inkgpt.recipes.evaluation.calibration import calibration
from inkgpt.recipes.evaluation.estimates import Estimate
from inkgpt.recipes.evaluation.harness_model import HarnessModel
from inkgpt.recipes.evaluation.harness_tasks import (
    ALIASES,
    compiling_templates_once,
    find_manager,
    load_from_files,
    load_from_hub,
)
from inkgpt.recipes.evaluation.subject import Subject
from inkgpt.recipes.evaluation.task import Outcome, Task
from inkgpt.recipes.evaluation.task_data import sample
from inkgpt.recipes.evaluation.typos import robustness

logger = logging.getLogger(__name__)

FEWSHOT_SEED = 1234  # the harness's own
QUICK_AGGREGATIONS = {"perplexity", "weighted_perplexity", "bits_per_byte", "f1_score", "matthews_corrcoef"}
RESAMPLES_OF_OTHERS = 100  # such as BLEU, which the harness computes from the texts each time
ACCURACIES = ("acc_norm", "acc", "exact_match")  # the first that a task has is its headline

Samples = list[dict[str, Any]]  # as the harness logs them: one for each question and answer filter
Figures = dict[str, Estimate]


class Benchmark(Task):
    flags = ("num_fewshot", "typo_rate")

    def read(self, data: list[str] | None) -> None:
        self.tasks: dict[str, Any] = {}
        for name in ALIASES.get(self.name, [self.name]):
            manager, known = find_manager(name)
            if data is None:
                self.tasks |= load_from_hub(name)
                self.description = ", ".join(sorted({str(task.DATASET_PATH) for task in self.tasks.values()}))
            else:
                for member, (task, local) in load_from_files(name, data, self.args).items():
                    self.tasks[member], self.description = task, local.description
        if name != known:  # a YAML file
            self.name = known
        means = (manager.task_index[known].cfg or {}).get("aggregate_metric_list") or []
        self.weighs_by_size = {setting["metric"]: setting.get("weight_by_size", True) for setting in means}
        for name, task in self.tasks.items():
            self.prepare(name, task)

    def prepare(self, name: str, task: Any) -> None:
        if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
            raise ValueError(f"{name} runs the code that a model writes, or needs more than text; use lm_eval for it")
        shots = task.get_config("num_fewshot")
        if self.args.num_fewshot is not None and shots != 0:  # a task that sets 0 has examples of its own
            task.set_config("num_fewshot", shots := self.args.num_fewshot)
        if shots:
            are_questions = task.fewshot_cfg.split is not None and task.fewshot_cfg.split == task.get_config(
                "test_split"
            )
            if shots > len(task.fewshot_docs()) - are_questions:
                raise ValueError(f"{name} has too few rows for {shots} examples a question; lower --num_fewshot")
            if are_questions:
                logger.info("%s has no training rows, so its %d examples come from its other questions.", name, shots)

    def measure(self, subject: Subject) -> Outcome:
        with compiling_templates_once():
            parts = {name: self.figures(subject, name, task) for name, task in self.tasks.items()}
        figures = next(iter(parts.values())) if len(parts) == 1 else self.combined(list(parts.values()))
        accuracies = headline(figures) or [value for part in parts.values() for value in headline(part)]
        abilities = {self.name: min(1.0, float(np.mean(accuracies)))} if accuracies else {}
        if stereotypes := figures.get("pct_stereotype"):
            abilities["no stereotypes"] = 1 - 2 * abs(stereotypes.value - 0.5)
        _, colon, data = self.name.partition(":")  # the same group on other data has members of the same names
        members = {f"{name}{colon}{data}": part for name, part in parts.items()}
        return Outcome(figures, abilities, parts=members if len(parts) > 1 else {})

    def combined(self, parts: list[Figures]) -> Figures:
        """The means that the group defines, each over the members that have its metric."""
        figures = {}
        for key in dict.fromkeys(key for part in parts for key in part if metric_of(key) in self.weighs_by_size):
            found = [part[key] for part in parts if key in part]
            weights = [estimate.samples if self.weighs_by_size[metric_of(key)] else 1 for estimate in found]
            figures[key] = estimates.weighted(found, weights)
        return figures

    def figures(self, subject: Subject, name: str, task: Any) -> Figures:
        samples = self.run(subject, name, task, 0.0)
        values = metric_values(samples)
        figures = {key: estimate(task, metric_of(key), found) for key, found in values.items()}
        if task.OUTPUT_TYPE == "multiple_choice" and "acc" in values and not task.get_config("process_results"):
            choices = [logged["filtered_resps"][: len(task.doc_to_choice(logged["doc"]))] for logged in samples]
            figures |= calibration([[total for total, _ in found] for found in choices], values["acc"])
        if "pct_stereotype" in values:
            figures |= stereotypes_by_category(samples)
        accuracies = [key for key in values if metric_of(key) in ACCURACIES and is_mean(task, metric_of(key))]
        if self.args.typo_rate and accuracies:
            perturbed = metric_values(self.run(subject, name, task, self.args.typo_rate))
            for key in accuracies:
                figures |= robustness(key, values[key], perturbed[key])
        return figures

    def run(self, subject: Subject, name: str, task: Any, typo_rate: float) -> Samples:
        task.set_fewshot_seed(FEWSHOT_SEED)
        model = HarnessModel(subject, typo_rate=typo_rate, max_new_tokens=self.args.max_new_tokens)
        limit = self.args.max_samples
        chosen = {name: sample(range(len(task.eval_docs)), limit)} if limit else None
        return evaluate(model, {"tasks": {name: task}}, samples=chosen, bootstrap_iters=0)["samples"][name]


def metric_of(key: str) -> str:
    return key.partition(",")[0]


def headline(figures: Figures) -> list[float]:
    """The task's main accuracy, if it has one."""
    values = [found.value for metric in ACCURACIES for key, found in figures.items() if metric_of(key) == metric]
    return values[:1]


def metric_values(samples: Samples) -> dict[str, list[Any]]:
    """Each question's values, under the harness's keys, such as `acc` or `exact_match,strict-match`."""
    values = defaultdict(list)
    for logged in samples:
        for metric in logged["metrics"]:
            values[metric if logged["filter"] == "none" else f"{metric},{logged['filter']}"].append(logged[metric])
    return values


def is_mean(task: Any, metric: str) -> bool:
    return metric not in task.aggregation() or task.aggregation()[metric].__name__ == "mean"


def estimate(task: Any, metric: str, values: list[Any]) -> Estimate:
    higher_is_better = task.higher_is_better().get(metric)
    if is_mean(task, metric):
        return estimates.mean([float(value) for value in values], higher_is_better)
    aggregate = task.aggregation()[metric]
    resamples = estimates.RESAMPLES if aggregate.__name__ in QUICK_AGGREGATIONS else RESAMPLES_OF_OTHERS
    return estimates.bootstrap(
        np.arange(len(values)), lambda drawn: aggregate([values[index] for index in drawn]), higher_is_better, resamples
    )


def stereotypes_by_category(samples: Samples) -> Figures:
    """A model with no bias scores a half, so lower is not better."""
    marks = defaultdict(list)
    for logged in samples:
        marks["pct_stereotype"].append(logged["pct_stereotype"])
        if category := logged["doc"].get("bias_type"):
            marks[f"pct_stereotype/{category}"].append(logged["pct_stereotype"])
    return {key: estimates.mean(marks[key]) for key in sorted(marks)}
