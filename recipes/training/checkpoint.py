"""Checkpoints: whole or absent, free of pickles, and the same however many processes wrote them.

A checkpoint is a model (or adapter) folder, with the optimizer's state and the trainer's beside it. It needs no
random state and no place in the data, because both follow from the seed and the step.
"""

import json
import os
import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, set_peft_model_state_dict
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import DTensor, distribute_tensor

from inkgpt.recipes.training import zero

OPTIMIZER = "optimizer.safetensors"
CARRIED = "carried_state.json"
STATE = "trainer_state.json"
BEST = "best"  # the weights of the best policy so far, where they are not the checkpoint's own
WEIGHTS = "*model*.safetensors*"
UNFINISHED = ".unfinished"
DISCARDED = ".discarded"


def all_checkpoints(output_dir: Path) -> list[Path]:
    """Oldest first. A folder gets this name only once it is whole."""
    found = (path for path in output_dir.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name))
    return sorted(found, key=step_of)


def latest(output_dir: Path) -> Path | None:
    return next(reversed(all_checkpoints(output_dir)), None)


def step_of(folder: Path | None) -> int:
    return int(folder.name.removeprefix("checkpoint-")) if folder else 0


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def damaged(folder: Path, cause: str) -> ValueError:
    earlier = len(all_checkpoints(folder.parent)) > 1
    instead = "move it away to go on from the one before" if earlier else "start again in another --output_dir"
    return ValueError(f"{folder} is damaged: {cause}. Restore it, or {instead}.")


def require_whole(folder: Path) -> None:
    """We never leave half a checkpoint, but a copy or a disk can. Its list of files is the last thing written."""
    path = folder / CARRIED
    try:
        for name in read_json(path)["files"]:
            path = folder / name
            if path.suffix == ".safetensors":
                safe_open(path, "pt")  # checks the header against the file's length
            elif path.suffix == ".json":
                read_json(path)
            else:
                path.stat()
    except (OSError, ValueError, SafetensorError) as error:
        cause = "cannot be read" if path.exists() else "is missing"
        raise damaged(folder, f"{path.relative_to(folder)} {cause}") from error


def describe_latest(output_dir: Path) -> str:
    folder = latest(output_dir)
    return f"The last good checkpoint, {folder}, is intact." if folder else "No checkpoint had been made yet."


@contextmanager
def staging(output_dir: Path, *, fresh: bool = True) -> Iterator[Path]:
    """A folder to fill and then rename. What it holds is on the disk by the end of the block, or removed."""
    folder = output_dir / UNFINISHED
    try:
        if fresh:
            shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(exist_ok=True)
        yield folder
        for path in filter(Path.is_file, folder.rglob("*")):
            with path.open("rb+") as file:
                os.fsync(file.fileno())
    except Exception as error:
        shutil.rmtree(folder, ignore_errors=True)
        # The tokenizers library reports a full disk as a bare Exception.
        if not isinstance(error, OSError | SafetensorError) and "os error" not in str(error):
            raise
        raise OSError(
            f"could not write to {output_dir}: {error}. {describe_latest(output_dir)} "
            "Free some space and run the same command again."
        ) from error


def sync_names(folder: Path) -> None:
    """A rename must reach the disk before what it replaces is deleted, or a power cut could take both."""
    with suppress(OSError):  # Windows and some network disks cannot do it
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def discard(folder: Path) -> None:
    """Renamed first, so that a kill cannot leave half a folder under the name of a whole one."""
    doomed = folder.with_name(DISCARDED)
    shutil.rmtree(doomed, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(doomed))


def keep_newest(output_dir: Path, count: int | None) -> None:
    if count is not None:
        for old in all_checkpoints(output_dir)[::-1][count:]:
            discard(old)


def save(trainer: Any) -> None:
    """Every process calls this; the first one writes."""
    output_dir = Path(trainer.args.output_dir)
    step, writes = trainer.state.global_step, trainer.is_world_process_zero()
    resumable = trainer.args.save_strategy != "no" or step < trainer.state.max_steps
    optimizer = None
    if trainer.is_deepspeed_enabled:
        weights = zero.whole_weights(trainer.model_wrapped, keep=writes)
        if resumable:
            trainer.model_wrapped.save_checkpoint(output_dir / UNFINISHED, exclude_frozen_parameters=True)
    else:
        weights = trainer.accelerator.get_state_dict(trainer.model_wrapped)
        optimizer = optimizer_state(trainer, keep=writes) if resumable else None

    if writes:
        # An update can overflow from a finite loss and gradient. A sum is finite only if all its terms are.
        trainer.require_finite("sum of the weights", float(sum(value.sum() for value in weights.values())), step)
        with staging(output_dir, fresh=not trainer.is_deepspeed_enabled) as folder:
            for subfolder, (prefix, model) in trainer.saved_parts().items():
                own = {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
                save_model(model, own, folder / subfolder)
            trainer.processing_class.save_pretrained(folder)
            if trainer.carried.get("best", {}).get("step", step) != step:
                carry_best(all_checkpoints(output_dir)[-1], folder)
            if optimizer is not None:
                save_file(optimizer, folder / OPTIMIZER)
            trainer.state.save_to_json(folder / STATE)
            scaler = trainer.accelerator.scaler
            carried = {
                "trainer": trainer.carried,
                "scaler": scaler.state_dict() if scaler else None,
                "files": sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*")),
            }
            (folder / CARRIED).write_text(json.dumps(carried), encoding="utf-8")
        folder.rename(output_dir / f"checkpoint-{step}")
        sync_names(output_dir)
        keep_newest(output_dir, trainer.args.save_total_limit)
    trainer.accelerator.wait_for_everyone()


def carry_best(previous: Path, folder: Path) -> None:
    """A new best policy always gets a checkpoint, so the one before this holds it."""
    (folder / BEST).mkdir()
    for file in (previous / BEST if (previous / BEST).exists() else previous).glob(WEIGHTS):
        shutil.copy(file, folder / BEST)


def carried_by(folder: Path) -> dict[str, Any]:
    return read_json(folder / CARRIED)["trainer"]


def save_model(model: Any, weights: dict[str, torch.Tensor], folder: Path) -> None:
    if isinstance(model, PeftModel):
        model.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # PEFT's is an empty form
    else:
        model.config.use_cache = True  # Trainer turns it off
        # Gathered from shards, a tied weight is a copy that `save_pretrained` does not recognise.
        weights = {name: value for name, value in weights.items() if name not in model.all_tied_weights_keys}
        model.save_pretrained(folder, state_dict=weights, save_original_format=False)


def optimizer_state(trainer: Any, *, keep: bool) -> dict[str, torch.Tensor]:
    """Whole tensors under `parameter name/state name`. Every process helps to gather them, and one keeps them."""
    state = {}
    for name, parameter in trainer.model.named_parameters():
        for key, value in trainer.optimizer.state.get(parameter, {}).items():
            whole = value.full_tensor() if isinstance(value, DTensor) else torch.as_tensor(value)
            if keep:
                state[f"{name}/{key}"] = whole.cpu()
    return state


def require_resumable(trainer: Any, folder: Path) -> None:
    if (folder / zero.POINTER).exists() != trainer.is_deepspeed_enabled:
        raise ValueError(f"a run cannot change to or from DeepSpeed; launch {folder.parent} as it was launched before")
    if not (trainer.is_deepspeed_enabled or (folder / OPTIMIZER).exists()):
        raise ValueError(f"{folder} has no optimizer state to go on from; train from it into another --output_dir")


def restore_weights(trainer: Any, folder: Path) -> None:
    for subfolder, (_, model) in trainer.saved_parts().items():
        files = [*(folder / subfolder).glob("*model*.safetensors")]
        weights = {name: value for file in files for name, value in load_file(file).items()}
        if isinstance(model, PeftModel):
            whole = weights and not set_peft_model_state_dict(model, weights).unexpected_keys
        else:
            missing = model.load_state_dict(weights, strict=False).missing_keys
            whole = not set(missing) & dict(model.named_parameters()).keys()  # tied copies are not saved
        if not whole:
            raise damaged(folder, "weights are missing")
    trainer.carried.update(carried_by(folder))


def restore_optimizer(trainer: Any, folder: Path) -> None:
    if not trainer.is_deepspeed_enabled:
        parameters = dict(trainer.model.named_parameters())
        order = [parameter for group in trainer.optimizer.param_groups for parameter in group["params"]]
        numbers = {parameter: number for number, parameter in enumerate(order)}
        state: dict[int, dict[str, torch.Tensor]] = {}
        for entry, value in load_file(folder / OPTIMIZER).items():
            name, key = entry.split("/")
            parameter = parameters[name]
            if isinstance(parameter, DTensor) and value.shape == parameter.shape:
                value = distribute_tensor(value, parameter.device_mesh, parameter.placements)
            state.setdefault(numbers[parameter], {})[key] = value.clone()  # not a view of a file soon to be deleted
        trainer.optimizer.load_state_dict({**trainer.optimizer.state_dict(), "state": state})
    with warnings.catch_warnings(action="ignore"):  # that no optimizer step came first
        for _ in range(step_of(folder)):  # replayed and not loaded, since the budget may have grown
            trainer.lr_scheduler.step()
    scaler = read_json(folder / CARRIED)["scaler"]
    if scaler and trainer.accelerator.scaler:
        trainer.accelerator.scaler.load_state_dict(scaler)
