"""--dry_run: what the model would see, and what the run would cost."""

import time
from collections.abc import Iterator
from datetime import timedelta
from itertools import groupby
from typing import Any

import numpy as np

from inkgpt.modeling.kernels.hardware import get_peak_memory
from inkgpt.recipes.data import Splits
from inkgpt.recipes.training.batches import Example
from inkgpt.recipes.training.trainer import FastTrainer
from inkgpt.tokenizer import IGNORE_INDEX

SHOWN = 3
MOST_LISTED = 20


def preview(trainer: FastTrainer, splits: Splits) -> None:
    """Line by line, so that the data is shown even if the trial steps run out of memory."""
    trainer.args.compile_blocks = False
    for section in (examples(splits, trainer.processing_class), lengths(splits), costs(trainer)):
        for line in section:
            if trainer.is_world_process_zero():
                print(printable(line), flush=True)


def printable(text: str) -> str:
    """Escape codes in the data must not reach the terminal."""
    return "".join(char if char.isprintable() or char in "\n\u3000" else ascii(char)[1:-1] for char in text)


def examples(splits: Splits, tokenizer: Any) -> Iterator[str]:
    for example in splits.train.take(min(SHOWN, len(splits.train))):
        yield from (f"{example['origin']}:", *as_seen(example, tokenizer), "")


def as_seen(example: Example, tokenizer: Any) -> list[str]:
    if "labels" not in example:
        sides = (name for name in example if name.endswith("_ids"))
        shown = [f"[{name.removesuffix('_ids')}] {tokenizer.decode(example[name])}" for name in sides]
        return [*shown, f"[label] {example['class']}"] if "class" in example else shown
    runs = groupby(zip(example["input_ids"], example["labels"], strict=True), key=lambda pair: pair[1] != IGNORE_INDEX)
    texts = ((trained, tokenizer.decode([token for token, _ in run])) for trained, run in runs)
    return ["".join(f"⟦{text}⟧" if trained else text for trained, text in texts), "(⟦ ⟧ marks what is trained)"]


def lengths(splits: Splits) -> Iterator[str]:
    sizes, uncut = (np.asarray(splits.train.with_format("numpy")[column][:]) for column in ("tokens", "uncut"))
    marks = {"shortest": 0, "median": 50, "90%": 90, "99%": 99, "longest": 100}
    spread = ", ".join(f"{name} {np.percentile(sizes, share):.0f}" for name, share in marks.items())
    yield f"{len(sizes):,} examples, {sizes.sum():,} tokens: {spread}"
    counts, edges = np.histogram(sizes, bins=min(8, len(np.unique(sizes))))
    for count, low, high in zip(counts, edges, edges[1:], strict=False):
        yield f"{low:7.0f} to {high:<6.0f} {count:8,} {'#' * round(40 * count / counts.max())}"

    cut = np.flatnonzero(uncut > sizes)
    yield f"\nCut: {len(cut):,} rows, by {(uncut - sizes)[cut].sum():,} tokens."
    yield from (f"  {splits.train[int(n)]['origin']}: {uncut[n]} → {sizes[n]} tokens" for n in cut[:MOST_LISTED])
    yield f"Skipped: {len(splits.skipped):,} rows."
    yield from (f"  {note}" for note in splits.skipped[:MOST_LISTED])


def costs(trainer: FastTrainer) -> Iterator[str]:
    yield f"\nEstimated memory: {trainer.plan.peak_bytes / 1e9:.2f} GB a process, for tensors."
    if trainer.is_sharded:  # a trial would need the whole model on each device
        yield f"{trainer.total_steps:,} steps. A sharded run is not timed: start it, and read its progress bar."
        return
    duration = timedelta(seconds=round(seconds_a_step(trainer) * trainer.total_steps))
    used = get_peak_memory(trainer.args.device)
    yield f"Two trial steps took {used / 1e9:.2f} GB in all."
    yield f"Estimated time: {duration} for {trainer.total_steps:,} steps, without evaluation."


def seconds_a_step(trainer: FastTrainer) -> float:
    """Time the first batch after a pass to warm up, and scale that to the tokens of an average batch."""
    trainer.apply_plan()
    trainer.create_optimizer()
    batches = trainer.get_train_dataloader()
    batch = next(iter(batches))
    for _ in range(2):
        started = time.perf_counter()
        trainer.training_step(trainer.model, batch)
        trainer.update_weights(trainer.model)
        trainer.end_step(waits=True)
        seconds = time.perf_counter() - started
    stored = np.asarray(trainer.train_dataset.with_format("numpy")["tokens"][:])
    growth = trainer.sizes.mean() - stored.mean()  # PPO adds a reply to each prompt
    return seconds * trainer.sizes.sum() / len(batches) / sum(e["tokens"] + growth for e in batch["examples"])
