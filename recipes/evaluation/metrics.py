"""The metrics of generated text as `evaluate` modules, which need no download."""

from typing import Any

import evaluate
from datasets import Features, List, Value

from inkgpt.recipes.evaluation.text_metrics import METRICS


class TextMetric(evaluate.Metric):
    """Its `config_name` is the metric's name."""

    def _info(self) -> evaluate.MetricInfo:
        text = Value("string")
        return evaluate.MetricInfo(
            description=f"{self.config_name}, for text in any script",
            citation="",
            inputs_description="predictions: texts. references: a text or a list of texts for each.",
            features=[Features({"predictions": text, "references": kind}) for kind in (List(text), text)],
        )

    @property
    def name(self) -> str:
        return self.config_name  # `evaluate.combine` tells modules apart by it

    def _compute(self, *, predictions: Any = None, references: Any = None) -> dict[str, float]:
        return {name: estimate.value for name, estimate in METRICS[self.config_name](predictions, references).items()}


def load(name: str, **options: Any) -> TextMetric:
    """In place of `evaluate.load`."""
    if name not in METRICS:
        raise ValueError(f"there is no metric {name!r}, only {', '.join(METRICS)}")
    return TextMetric(name, **{"keep_in_memory": options.get("num_process", 1) == 1} | options)
