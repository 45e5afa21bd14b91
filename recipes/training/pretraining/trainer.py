"""Next-token prediction on packed text, on the shared fast path."""

import functools
import logging
import math
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from datasets import Dataset
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from transformers import PreTrainedTokenizerBase, ProgressCallback, TrainerCallback

from inkgpt.modeling.inference import Engine
from inkgpt.modeling.kernels.hardware import synchronize
from inkgpt.recipes.training import checkpoint
from inkgpt.recipes.training.batches import Example
from inkgpt.recipes.training.dry_run import printable
from inkgpt.recipes.training.memory import Workload
from inkgpt.recipes.training.pretraining import spikes
from inkgpt.recipes.training.pretraining.arguments import PretrainConfig
from inkgpt.recipes.training.pretraining.budget import Budget
from inkgpt.recipes.training.pretraining.corpus import Corpus
from inkgpt.recipes.training.pretraining.first_weights import start_table
from inkgpt.recipes.training.pretraining.loss import compute_loss
from inkgpt.recipes.training.pretraining.mixture import Mixture, epoch_windows, get_mean_batch_fraction
from inkgpt.recipes.training.pretraining.muon import optimizer_for
from inkgpt.recipes.training.pretraining.operations import operations_per_token, peak_operations
from inkgpt.recipes.training.trainer import FastTrainer

logger = logging.getLogger(__name__)

PROMPT_TOKENS, SAMPLE_TOKENS = 8, 40
USUAL_SHARE_OF_PEAK = 0.4  # for a first forecast of the steps that fit in a time


class PretrainTrainer(FastTrainer):
    """Cross-entropy, averaged over all the tokens of the batch."""

    has_exact_logits = False

    def __init__(self, model: nn.Module, args: PretrainConfig, corpus: Corpus, tokenizer: PreTrainedTokenizerBase):
        super().__init__(model, args, corpus, tokenizer)
        if self.is_deepspeed_enabled and args.optimizer == "muon":
            raise ValueError("Muon needs whole matrices, which DeepSpeed does not keep: use FSDP2 or --optimizer adamw")
        if self.is_deepspeed_enabled and args.weight_averaging:
            raise ValueError("--weight_averaging needs the float32 weights, which DeepSpeed keeps itself: use FSDP2")
        self.corpus, self.opener = corpus, None if args.attend_across_documents else corpus.opener
        self.operations = operations_per_token(model, args.max_length)
        self.peak = sum(gather_object([peak_operations(args.device, args.compute_dtype)]))
        mean_batch_size = args.batch_size * get_mean_batch_fraction(args.batch_size_warmup)
        limits = (
            args.max_steps if args.max_steps > 0 else math.inf,
            (args.max_tokens or math.inf) / (mean_batch_size * args.max_length),
            args.max_epochs * epoch_windows(corpus) / mean_batch_size,
        )
        self.budget = Budget(float(np.ceil(min(limits))), 60 * (args.max_minutes or math.inf))
        self.carried.update({"steps": 0, "seconds": 0.0, "tokens": 0} | spent_so_far(Path(str(args.output_dir))))
        self.watched: dict[str, float] = {}
        self.clock, self.progress_before_step = time.monotonic(), 0.0
        self.callback_handler.callbacks.insert(0, EachStep(self))  # the others act on the last step that it sets

    def weight(self, example: Example) -> int:
        return example["tokens"]

    def objective(self, model: nn.Module, examples: list[Example]) -> dict[str, Tensor]:
        windows = [np.asarray(example["input_ids"]) for example in examples]
        return {"loss": compute_loss(model, windows, self.opener)}

    @property
    def total_tokens(self) -> int:
        return self.total_steps * self.args.batch_size * self.args.max_length

    @functools.cached_property
    def workload(self) -> Workload:
        lengths = [np.full(self.args.batch_size, self.args.max_length)]
        return Workload(lengths, lengths, self.args.world_size, self.runtime.is_padded)

    def progress(self) -> float:
        return self.budget.progress(self.carried["steps"], self.carried["seconds"])

    @property
    def total_steps(self) -> int:
        steps, seconds = self.carried["steps"], self.carried["seconds"]
        guess = self.operations * self.args.batch_size * self.args.max_length / (USUAL_SHARE_OF_PEAK * self.peak)
        return self.budget.last_step(steps, seconds, seconds / steps if steps else guess)

    def train(self, resume_from_checkpoint: str | Path | None = None, **kwargs: Any) -> Any:
        # Plain AdamW's one rate is too low to move a table of that scale.
        if not (resume_from_checkpoint or self.model.name_or_path) and self.args.optimizer == "muon":
            start_table(self.model, self.corpus.train, self.args.seed)
        return super().train(resume_from_checkpoint, **kwargs)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        """The budget ends a run, and no count of epochs does."""
        _, *sizes, _ = super().set_initial_training_values(args, dataloader)
        return sys.maxsize, *sizes, self.total_steps

    def get_train_dataloader(self) -> Any:
        args = self.args
        seed = args.seed if args.data_seed is None else args.data_seed
        return Mixture(self.corpus, args.batch_size, seed, self.carried, self.progress, args.batch_size_warmup)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        self.optimizer: Any = self.optimizer or self.runtime.wrap_optimizer(optimizer_for(self.model, self.args))
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> LambdaLR:
        rate = functools.partial(self.budget.rate, self.args.lr_scheduler_type.value, self.args.warmup_steps)
        self.lr_scheduler: Any = self.lr_scheduler or LambdaLR(
            optimizer or self.optimizer, lambda _: rate(self.carried["steps"], self.carried["seconds"])
        )
        return self.lr_scheduler

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        loss = super().training_step(model, inputs)
        tokens, now = sum(map(self.weight, inputs["examples"])), time.monotonic()
        seconds = now - self.clock
        if self.args.world_size > 1:  # all must agree on the learning rate and the last step
            seconds = self.accelerator.gather(torch.tensor([seconds], device=self.args.device)).max().item()
        self.clock, self.progress_before_step = now, self.progress()
        for name, amount in (("steps", 1), ("seconds", seconds), ("tokens", tokens)):
            self.carried[name] += amount
        self.unlogged[-1].update(step_seconds=seconds, step_tokens=tokens)
        return loss

    def require_finite(self, what: str, value: float, step: int | None = None) -> None:
        """A step's loss and gradient are judged together, before the update. DeepSpeed has made it by then."""
        if what in ("loss", "gradient") and not self.is_deepspeed_enabled:
            self.watched[what] = value
        else:
            super().require_finite(what, value, step)

    def skip_spike(self) -> None:
        synchronize(self.args.device)
        self.run_finite_checks()
        loss = self.watched.get("loss", 0.0) if math.isfinite(self.watched.get("gradient", 0.0)) else math.nan
        if spikes.is_spike(self.carried, loss, self.carried["steps"]):
            self.model.zero_grad()
            if self.carried["spikes_in_a_row"] > spikes.MOST_IN_A_ROW:
                super().require_finite("loss", loss)

    @torch.no_grad()
    def average_weights(self, is_last_step: bool) -> None:
        """Stochastic weight averaging (Izmailov et al., 2018). The mean is saved with the optimizer's state."""
        states = {weight: state for weight, state in self.optimizer.state.items() if state}
        is_averaged = self.progress() > 1 - self.args.weight_averaging
        count = self.carried["averaged_steps"] = self.carried.get("averaged_steps", 0) + 1 if is_averaged else 0
        for weight, state in states.items() if is_averaged else ():
            if count == 1 or "average" not in state:
                state["average"] = weight.detach().clone()
            state["average"].lerp_(weight, 1 / count)
            if is_last_step:
                weight.copy_(state["average"])

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and self.unlogged:
            speed = sum(step["step_tokens"] for step in self.unlogged) / sum(s["step_seconds"] for s in self.unlogged)
            logs |= {"tokens_per_second": speed, "share_of_peak": speed * self.operations / self.peak}
            logs["skipped_steps"] = self.carried.get("skipped_steps", 0)
            self.unlogged.clear()
        super().log(logs | {name: self.carried[name] for name in ("tokens", "seconds")}, start_time)

    def measure(self, dataset: Dataset) -> dict[str, float]:
        """With several sources, also each one's bits per byte, by its number."""
        sources, tokens, sizes = (np.array(dataset[column][:]) for column in ("source", "tokens", "bytes"))
        figures, total = {}, 0.0
        for source in np.unique(sources):
            own = sources == source
            nats = super().measure(dataset.select(np.flatnonzero(own)))["loss"] * tokens[own].sum()
            total += nats
            if not own.all():
                figures[f"bits_per_byte_{source + 1}"] = nats / math.log(2) / sizes[own].sum()
        if self.carried["steps"] and self.is_world_process_zero() and not self.is_sharded:
            self.show_samples(dataset)
        figures = {"loss": total / tokens.sum(), "bits_per_byte": total / math.log(2) / sizes.sum()} | figures
        return {name: float(value) for name, value in figures.items()}

    def show_samples(self, dataset: Dataset) -> None:
        rows = np.linspace(0, len(dataset) - 1, max(0, self.args.num_samples)).astype(int).tolist()
        prompts = [dataset[row]["input_ids"][:PROMPT_TOKENS] for row in rows]
        room = min(SAMPLE_TOKENS, self.args.max_length - PROMPT_TOKENS)
        if not prompts or room < 1:
            return
        options = {"max_new_tokens": room, "temperature": 0.8, "stop_ids": [self.corpus.opener], "seed": self.args.seed}
        replies = Engine(self.model, compile=False).generate_ids(prompts, **options)
        for pair in zip(prompts, replies, strict=True):
            texts = (" ".join(self.processing_class.decode(ids, skip_special_tokens=True).split()) for ids in pair)
            logger.info("Sample: [%s] %s", *map(printable, texts))


def spent_so_far(folder: Path) -> dict[str, Any]:
    """Needed before the run is resumed, because the time that is left decides its last step."""
    if last := checkpoint.latest(folder):
        checkpoint.require_whole(last)
        return checkpoint.read_json(last / checkpoint.CARRIED)["trainer"]
    if (folder / checkpoint.STATE).exists():  # finished, and no checkpoint was kept
        entry = checkpoint.read_json(folder / checkpoint.STATE)["log_history"][-1]
        return {"steps": entry["step"], "seconds": entry.get("seconds", 0.0)}
    return {}


class EachStep(TrainerCallback):
    def __init__(self, trainer: PretrainTrainer) -> None:
        self.trainer = trainer

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.trainer.clock = time.monotonic()

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self.trainer.skip_spike()

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        state.max_steps = self.trainer.total_steps
        if args.weight_averaging:
            self.trainer.average_weights(is_last_step=state.global_step >= state.max_steps)
        if args.max_minutes:
            self.follow_the_clock(args, state)
        for callback in self.trainer.callback_handler.callbacks:
            if isinstance(callback, ProgressCallback) and callback.training_bar is not None:
                callback.training_bar.total = state.max_steps

    def follow_the_clock(self, args: Any, state: Any) -> None:
        """Trainer turns a share of the run into steps once, by the first forecast, which can be far out."""
        for interval in ("logging_steps", "eval_steps", "save_steps"):
            if 0 < (share := getattr(args, interval)) < 1:
                is_due = int(self.trainer.progress() / share) > int(self.trainer.progress_before_step / share)
                setattr(state, interval, 1 if is_due else state.global_step + 1)
