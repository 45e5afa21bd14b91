"""The last checkpoint becomes the output folder's model."""

import json
import shutil
from pathlib import Path
from typing import Any

from peft import PeftModel

from inkgpt.recipes.publishing import write_model_card
from inkgpt.recipes.training import checkpoint, zero
from inkgpt.recipes.training.base_model import BaseModel
from inkgpt.recipes.training.merge import save_merged_model

TRAINING_ONLY = (checkpoint.OPTIMIZER, checkpoint.CARRIED, checkpoint.BEST, "critic", *zero.FILES)


def name_adapter_base(base: BaseModel, model: Any, output_dir: Path, *, write: bool) -> None:
    """Point the adapter at a base on which it gives the right outputs, saving one in base/ if there is none."""
    name = base.adapter_base(model)
    if name is None:
        folder = output_dir / "base"
        name = str(folder.resolve())
        model.active_peft_config.revision = None
        if write and not folder.exists():
            with checkpoint.staging(output_dir) as staged:
                save_merged_model(base.load(), staged)
                base.tokenizer.save_pretrained(staged)
            staged.rename(folder)
    model.active_peft_config.base_model_name_or_path = name


def results_of(last: Path) -> dict[str, float]:
    """The latest of each figure, up to the policy that is kept, and the held-out ones from before training."""
    history = checkpoint.read_json(last / checkpoint.STATE)["log_history"]
    if best := checkpoint.carried_by(last).get("best"):
        history = [entry for entry in history if entry["step"] <= best["step"]]
    start = {f"start_{name}": value for entry in history if not entry["step"] for name, value in entry.items()}
    latest = {
        name if name.startswith("eval_") else f"train_{name}": v for entry in history for name, v in entry.items()
    }
    return latest | {name: value for name, value in start.items() if name.startswith("start_eval_")}


def write_final_model(last: Path, base: BaseModel, card: dict[str, Any]) -> dict[str, float]:
    """Nothing in the output folder is replaced until all of the new model is on the disk."""
    output_dir, results = last.parent, results_of(last)
    with checkpoint.staging(output_dir) as staged:
        shutil.copytree(last, staged, ignore=shutil.ignore_patterns(*TRAINING_ONLY), dirs_exist_ok=True)
        for file in (last / checkpoint.BEST).glob("*"):
            shutil.copy(file, staged)
        if adapter_files := [*staged.glob("adapter_*")]:
            (staged / "adapter").mkdir()
            for file in adapter_files:
                file.rename(staged / "adapter" / file.name)
            merge(staged, base, checkpoint.carried_by(last), output_dir)
        (staged / "all_results.json").write_text(json.dumps(results, indent=2), encoding="utf-8")
        write_model_card(staged, base_model=base.name, results=results, **card)
    keep_model_card(output_dir, checkpoint.step_of(last))
    # config.json goes first and comes last, so that a mixture of old and new files never loads.
    for old in (output_dir / "config.json", *output_dir.glob("model*.safetensors*")):
        old.unlink(missing_ok=True)
    checkpoint.discard(output_dir / "adapter")
    for path in sorted(staged.iterdir(), key=lambda path: path.name == "config.json"):
        path.replace(output_dir / path.name)
    staged.rmdir()
    checkpoint.sync_names(output_dir)
    return results


def keep_model_card(output_dir: Path, step: int) -> None:
    """People write in their model's card, and a run that is extended gets a new one."""
    card, kept = output_dir / "README.md", output_dir / f"README.before-step-{step}.md"
    if card.exists() and not kept.exists():
        card.rename(kept)


def holds_model(output_dir: Path, step: int) -> bool:
    """Whether the folder's model is whole, and is the one from `step`."""
    state = output_dir / checkpoint.STATE
    present = (output_dir / "config.json").exists() and any(output_dir.glob("model*.safetensors")) and state.exists()
    return present and checkpoint.read_json(state)["global_step"] == step


def merge(folder: Path, base: BaseModel, carried: dict[str, Any], output_dir: Path) -> None:
    """Into the checkpoint's own weights: training rounded or quantized its frozen copy of them."""
    model = base.load()
    model.config.update(carried.get("config", {}))
    save_merged_model(PeftModel.from_pretrained(model, folder / "adapter", torch_device="cpu"), folder)
    if "config" in carried and (output_dir / "base").exists():  # so that the adapter's scores are centred too
        model.config.save_pretrained(output_dir / "base")
