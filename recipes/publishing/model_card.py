"""The README.md of a model folder."""

import json
import re
from collections.abc import Iterator, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData
from jinja2 import Environment, StrictUndefined

from inkgpt import __version__
from inkgpt.recipes.publishing.origin import Origin, could_be_hub_id, find_origin, listed
from inkgpt.recipes.publishing.redaction import SECRET_KEYS, redact_text

MODEL_PLACEHOLDER = "FOLDER_OR_HUB_ID"  # a push fills in the repo id
RECIPES = {
    "convert": "converted to InkGPT's classes, without training",
    "export": "exported to a stock transformers class, without further training",
    "pretrain": "trained to predict the next token of plain text",
    "sft": "fine-tuned to answer, on example conversations",
    "reward": "trained to score answers, on pairs of a preferred and a rejected one",
    "ppo": "trained against a reward with PPO",
    "grpo": "trained against a reward with GRPO",
    "dpo": "trained with DPO, on pairs of a preferred and a rejected answer",
    "classify": "fine-tuned to label texts",
}
PIPELINES = {"ForSequenceClassification": "text-classification", "ForTokenClassification": "token-classification"}
MARKUP = re.compile(r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])")  # an underscore inside a word is not markup


def write_model_card(
    folder: str | Path,
    *,
    recipe: str,
    base_model: str,
    data: str,
    dataset_ids: list[str],
    settings: Mapping[str, Any],
    results: Mapping[str, Any],
) -> None:
    """Describe the model and tokenizer already saved in `folder`. `data` is prose; `dataset_ids` are Hub ids."""
    folder = Path(folder)
    config = json.loads((folder / "config.json").read_bytes())
    architecture = next(iter(config.get("architectures") or []), "")
    task = next((task for head, task in PIPELINES.items() if architecture.endswith(head)), "text-generation")
    origin = find_origin(str(base_model)) if base_model else Origin()
    datasets = [name for name in dict.fromkeys([*origin.dataset_ids, *dataset_ids]) if could_be_hub_id(name)]
    metadata = ModelCardData(
        library_name="transformers",
        pipeline_tag=task,
        base_model=origin.hub_id if "/" in (origin.hub_id or "") else None,
        datasets=datasets or None,
        tags=["inkgpt", recipe],
        **origin.licence,
    )

    environment = Environment(trim_blocks=True, keep_trailing_newline=True, undefined=StrictUndefined)
    environment.filters["text"] = as_text
    template = environment.from_string(files(__package__).joinpath("model_card.jinja").read_text(encoding="utf-8"))
    card = template.render(
        metadata=metadata.to_yaml(),
        recipe=recipe,
        summary=RECIPES[recipe],
        version=__version__,
        architecture=architecture,
        task=task,
        model_id=MODEL_PLACEHOLDER,
        remote_code=bool(config.get("auto_map")),
        is_classifier=(is_classifier := task == "text-classification" and len(config.get("id2label", "")) > 1),
        is_chat=(folder / "chat_template.jinja").exists()
        and not is_classifier
        and config.get("reward_input_form") != "text",
        # InkGPT's own class subtracts the offset; a stock class only carries it.
        has_offset=bool(config.get("score_offset")) and config.get("model_type") != "inkgpt",
        origin=origin,
        has_base=bool(base_model),
        licences=listed(origin.licence.get("license_name") or origin.licence.get("license")),
        data=data,
        datasets=datasets,
        tables={"Settings": list(rows(settings)), "Results": list(rows(results))},
    )
    (folder / "README.md").write_text(card, encoding="utf-8")


def rows(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from rows(value, f"{prefix}{name}.")
        elif value is not None and name not in SECRET_KEYS:
            yield f"{prefix}{name}", value


def as_text(value: Any) -> str:
    """One line that Markdown shows as it was typed, less local paths and tokens."""
    if isinstance(value, list | tuple | set):
        return ", ".join(map(as_text, value))
    text = f"{value:.5g}" if isinstance(value, float) else str(value)
    return MARKUP.sub(r"\\\g<0>", " ".join(redact_text(text).split()))
