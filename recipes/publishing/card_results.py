"""Evaluation results in a model card's metadata, where the Hub shows them. Only names and numbers go in."""

import logging
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import EvalResult, metadata_load, metadata_save
from huggingface_hub.repocard_data import eval_results_to_model_index, model_index_to_eval_results

from inkgpt.recipes.evaluation.estimates import Estimate
from inkgpt.recipes.publishing.model_card import MODEL_PLACEHOLDER
from inkgpt.recipes.publishing.redaction import redact_text

logger = logging.getLogger(__name__)


def cards_of(models: Mapping[str, str]) -> dict[str, Path]:
    """The card of each model that is a folder, checked now so that none fails after the work is done."""
    cards = {
        name: path / "README.md" for name, source in models.items() if (path := Path(source).expanduser()).is_dir()
    }
    if not cards:
        raise ValueError("--update_model_card writes into model folders, and these models are on the Hub")
    for name in models.keys() - cards.keys():
        logger.info("%s is on the Hub, and its card stays as it is.", name)
    for card in cards.values():
        read_metadata(card)
    return cards


def read_metadata(card: Path) -> dict[str, Any]:
    try:
        metadata = (metadata_load(card) if card.exists() else None) or {}
        model_index_to_eval_results(metadata.get("model-index") or [{"name": "", "results": []}])
    except (yaml.YAMLError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"the metadata at the top of {card} cannot be read: {error}") from error
    return metadata


def write_card_results(card: Path, figures: Mapping[str, Mapping[str, Estimate]], data: Mapping[str, str]) -> None:
    """They replace earlier results of the same task on the same data. All else in the card stays."""
    results = [
        EvalResult(
            task_type="text-generation",
            task_name=task,
            dataset_type=re.sub(r"[^\w.-]+", "-", task, flags=re.ASCII).strip("-.") or "custom",
            dataset_name=redact_text(data[task]),
            dataset_config=task,
            metric_type=metric,
            metric_value=float(f"{found.value:.5g}"),
            metric_args={"samples": found.samples},
        )
        for task, table in figures.items()
        for metric, found in table.items()
        if math.isfinite(found.value)
    ]
    metadata = read_metadata(card)
    (new,) = eval_results_to_model_index(MODEL_PLACEHOLDER, results)
    first, *others = metadata.get("model-index") or [new]
    datasets = [result["dataset"] for result in new["results"]]
    kept = [result for result in first["results"] if result["dataset"] not in datasets]
    metadata_save(card, metadata | {"model-index": [first | {"results": kept + new["results"]}, *others]})
