"""A tiny run that can be repeated, changed and disturbed."""

import os
import signal
import sys
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch

from inkgpt.recipes.training.trainer import FastTrainer
from support.recipes import run_recipe, saved_weights


@dataclass
class Job:
    recipe: str
    model: Path
    data: Path
    flags: dict = field(default_factory=dict)

    def __call__(self, folder, **changes):
        return run_recipe(self.recipe, self.model, self.data, folder, **self.flags | changes)


@contextmanager
def before_each_step(action=lambda trainer, step: None):
    """Calls `action`, and gives the list of the steps begun, counted from 1."""
    steps, training_step = [], FastTrainer.training_step

    def watched(trainer, *args):
        steps.append(trainer.state.global_step + 1)
        action(trainer, steps[-1])
        return training_step(trainer, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FastTrainer, "training_step", watched)
        yield steps


def stop_after(last_step, job, folder, number=signal.SIGTERM, **changes):
    with (
        before_each_step(lambda _, step: step == last_step and signal.raise_signal(number)),
        pytest.raises(SystemExit, match=f"^{128 + number}$"),
    ):
        job(folder, **changes)
    return folder


def run_until_killed(job, folder, event, ending, occurrence):
    """SIGKILL, just before a file operation: Python's audit `event` on a path with this `ending`."""
    seen = []

    def hook(name, arguments):
        if name == event and str(arguments[0]).endswith(ending):
            seen.append(name)
            if len(seen) == occurrence:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
    job(folder)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


def assert_same_weights(first, second):
    torch.testing.assert_close(saved_weights(first), saved_weights(second), rtol=0, atol=0)
