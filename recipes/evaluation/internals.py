"""The private names of libraries that evaluation needs. tests/recipes/evaluation/test_internals.py pins them."""

from collections.abc import Sequence
from typing import Any


def sacrebleu_counts(metric: Any, predictions: Sequence[str], streams: Sequence[Sequence[str | None]]) -> Any:
    """A row for each prediction. Resampling these is far quicker than scoring the texts again."""
    return metric._extract_corpus_statistics(predictions, streams)


def sacrebleu_score(metric: Any, totals: list[int]) -> float:
    return metric._compute_score_from_stats(totals).score


def attention_implementation(model: Any) -> str:
    return model.config._attn_implementation
