"""What PPO and GRPO share. One Trainer step is one round: sample replies, judge them, and learn from them."""

import json
import logging
import math
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from datasets import Dataset
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainerCallback

from inkgpt.modeling import scoring
from inkgpt.modeling.inference import Engine
from inkgpt.modeling.inference.cache import count_kv_elements
from inkgpt.modeling.inference.cuda_graphs import GRAPHED_DEVICES
from inkgpt.modeling.kernels.placement import place_model
from inkgpt.recipes.data import Splits
from inkgpt.recipes.training import health, ppo_math
from inkgpt.recipes.training.batches import Example
from inkgpt.recipes.training.kl_control import KLControl
from inkgpt.recipes.training.memory import Workload
from inkgpt.recipes.training.online_arguments import OnlineConfig
from inkgpt.recipes.training.progress_page import write_progress_page
from inkgpt.recipes.training.reference import share_frozen_weights
from inkgpt.recipes.training.rewards import Rewards
from inkgpt.recipes.training.trainer import FastTrainer
from inkgpt.tokenizer import IGNORE_INDEX, stop_token_ids

logger = logging.getLogger(__name__)

SAMPLING, SHUFFLING = 1, 2  # independent random streams
SHOWN_REPLIES = 4
ROLLOUT_BATCH_SIZE = 64
KEPT_WITHIN = 1.25  # times the target KL: a policy further out has bought its reward too dearly to be the best


class OnlineTrainer(FastTrainer):
    """An episode is an example that holds a prompt, its sampled reply, and a tensor of each per-token quantity.

    A subclass gives `learn_from`.
    """

    def __init__(
        self,
        model: nn.Module,
        args: OnlineConfig,
        splits: Splits,
        tokenizer: PreTrainedTokenizerBase,
        *,
        reference: PreTrainedModel,
        rewards: Rewards,
        **options: Any,
    ) -> None:
        super().__init__(model, args, splits, tokenizer, **options)
        name = args.recipe.upper()
        if self.is_deepspeed_enabled:
            raise ValueError(f"{name} runs on several processes with DDP or FSDP2, but not with DeepSpeed")
        if self.is_fsdp_enabled and reference.config.model_type != "inkgpt":  # it would sample from sharded weights
            raise ValueError(f"{name} under FSDP2 needs a model that converts to InkGPT; use DDP for this one")
        self.reference, self.rewards = reference, rewards
        judges = [judge.model for judge in rewards.models]
        for judge in judges:
            place_model(judge, args.placement)
        share_frozen_weights(self.model, reference, *judges)
        self.stop_ids = stop_token_ids(self.processing_class, self.policy.generation_config)
        self.limits = health.Limits(args.max_kl or max(25.0, 3 * args.target_kl), rewards.are_checkable)
        self.add_callback(Watch(self))

    @property
    def policy(self) -> Any:
        return self.saved_parts()[""][1]

    @property
    def kl_control(self) -> KLControl:
        return KLControl(**self.carried.get("kl_control", {}))

    def learn_from(self, model: nn.Module, episodes: list[Example]) -> dict[str, float]:
        """Update the policy, leaving the last update to Trainer, and give each episode its `kl`. Returns figures."""
        raise NotImplementedError

    def get_references(self) -> list[nn.Module]:
        return [self.reference]

    def get_frozen_models(self) -> list[nn.Module]:
        return [self.reference, *(judge.model for judge in self.rewards.models)]

    def count_all_labels(self) -> np.ndarray:
        return np.full(len(self.sizes), self.args.max_completion_length)

    @cached_property
    def workload(self) -> Workload:
        args, workload, config = self.args, super().workload, self.reference.config.get_text_config()
        engine_elements = 0
        if config.model_type == "inkgpt":  # any other model samples from its own weights, and frees its KV cache
            row_count = min(math.ceil(args.batch_size * args.replies_per_prompt / args.world_size), ROLLOUT_BATCH_SIZE)
            cache_elements = (
                row_count * workload.longest_example * count_kv_elements(config) * (args.device.type in GRAPHED_DEVICES)
            )
            engine_elements = (
                self.reference.num_parameters() + cache_elements + 2 * config.vocab_size * config.hidden_size
            )
        lengths, labels = (
            [step.repeat(args.replies_per_prompt) for step in steps]
            for steps in (workload.lengths, workload.label_counts)
        )
        sampling_bytes = engine_elements * args.compute_dtype.itemsize
        return replace(workload, lengths=lengths, label_counts=labels, sampling_bytes=sampling_bytes)

    @cached_property
    def sizes(self) -> np.ndarray:
        return super().sizes + self.args.max_completion_length

    @cached_property
    def engine(self) -> Engine:
        return Engine(
            self.policy,
            tokenizer=self.processing_class,
            dtype=self.args.compute_dtype,
            compile=False,
            batch_size=ROLLOUT_BATCH_SIZE,
        )

    def weight(self, example: Example) -> int:
        return len(example["reply_ids"])

    def learn(self, model: nn.Module, examples: list[Example]) -> dict[str, float]:
        args = self.args
        prompts = [prompt for prompt in examples for _ in range(args.replies_per_prompt)]
        episodes = self.answer(prompts, self.step_seed(SAMPLING, args.process_index))
        figures = self.learn_from(model, episodes) | self.summary(episodes)
        figures["kl_coef"] = args.least_kl_coef + self.kl_control.weight
        if args.target_kl:
            self.carried["kl_control"] = asdict(self.kl_control.after(figures["kl"], args.target_kl))
        self.check_health(figures, episodes)
        return figures

    def learn_in_turn(self, model: nn.Module, batches: list[list[Example]]) -> dict[str, float]:
        """An update for each batch, of which Trainer makes the last. Returns the mean figures."""
        updates: list[dict[str, float]] = []
        for batch in batches:
            if updates:
                self.update_weights(model)
            updates.append({name: float(value) for name, value in super().learn(model, batch).items()})
        return health.mean_of(updates)

    def answer(self, prompts: list[Example], seed: int) -> list[Example]:
        """Each process answers and judges its share of the prompts, and all of them get every episode, in order."""
        args = self.args
        self.refresh_engine()
        own = [prompts[index] for index in np.array_split(range(len(prompts)), args.world_size)[args.process_index]]
        sampling = {"max_new_tokens": args.max_completion_length, "temperature": args.temperature}
        prompt_ids = [prompt["prompt_ids"] for prompt in own]
        replies = self.engine.generate_ids(prompt_ids, stop_ids=self.stop_ids, seed=seed, **sampling) if own else []
        return gather_object(self.judged(own, replies) if own else [])

    def refresh_engine(self) -> None:
        sharded = [module for module in self.model.modules() if isinstance(module, FSDPModule)]
        for module in sharded:
            module.unshard()
        self.engine.refresh()
        for module in sharded:
            module.reshard()

    def judged(self, prompts: list[Example], replies: list[list[int]]) -> list[Example]:
        records = [json.loads(prompt["record"]) for prompt in prompts]
        texts = [self.text_of(prompt, reply) for prompt, reply in zip(prompts, replies, strict=True)]
        with self.runtime.autocast():
            all_parts = self.rewards.parts(records, texts, replies, self.plan.max_tokens)
        episodes = []
        for prompt, record, reply, text, parts in zip(prompts, records, replies, texts, all_parts, strict=True):
            stopped, reward = reply[-1] in self.stop_ids, float(parts @ self.rewards.weights)
            should_have_stopped = not stopped and not isinstance(record["prompt"], str)
            ids = prompt["prompt_ids"] + reply
            episodes.append(
                {"input_ids": ids, "labels": [IGNORE_INDEX] * len(prompt["prompt_ids"]) + reply, "tokens": len(ids)}
                | {"prompt": record["prompt"], "text": text, "reply_ids": reply, "stopped": stopped, "parts": parts}
                | {"reward": reward, "score": reward - self.args.missing_eos_penalty * should_have_stopped}
            )
        return episodes

    def text_of(self, prompt: Example, reply: list[int]) -> str:
        """Decoded after the prompt, because SentencePiece drops the space that a text begins with."""
        said = reply[:-1] if reply[-1] in self.stop_ids else reply
        before, whole = self.processing_class.decode([prompt["prompt_ids"], prompt["prompt_ids"] + said])
        return whole[scoring.get_common_prefix_length([before, whole]) :]

    def record_as_sampled(self, episodes: list[Example]) -> list[Example]:
        for group, columns in self.over_micro_batches(self.as_sampled, episodes):
            share_out(columns, [episodes[index] for index in group])
        return episodes

    def as_sampled(self, episodes: list[Example]) -> dict[str, Tensor]:
        """From the training forward and not from the engine, so that the first ratio is 1."""
        inputs = self.inputs_of(episodes)
        return self.outputs_of(*inputs) | {
            "reference_log_probs": scoring.compute_log_probs(self.reference, *inputs).cpu()
        }

    def outputs_of(self, *inputs: Any) -> dict[str, Tensor]:
        return {"log_probs": scoring.compute_log_probs(self.model_wrapped, *inputs).cpu()}

    def inputs_of(self, episodes: list[Example]) -> tuple[list[list[int]], list[list[int]], float]:
        return [e["input_ids"] for e in episodes], [e["labels"] for e in episodes], self.args.temperature

    def summary(self, episodes: list[Example]) -> dict[str, float]:
        """Means for each reply: the KL is in nats a reply, at the sampling temperature."""
        rows = [
            {name: episode[name] for name in ("reward", "kl")}
            | {"length": len(episode["reply_ids"]), "stop_rate": episode["stopped"]}
            | {"empty_rate": not episode["text"].strip()}
            for episode in episodes
        ]
        parts = np.mean([episode["parts"] for episode in episodes], axis=0).tolist()
        named = {f"reward_{name}": part for name, part in zip(self.rewards.names, parts, strict=True) if len(parts) > 1}
        diversity = ppo_math.distinct_bigrams([episode["reply_ids"] for episode in episodes])
        return health.mean_of(rows) | {"diversity": diversity} | named

    def measure(self, dataset: Dataset) -> dict[str, float]:
        """The same prompts and seeds every time, so that a change in the figures comes from the policy."""
        args, episodes = self.args, []
        if len(dataset) > args.max_eval_prompts:
            dataset = dataset.select(np.linspace(0, len(dataset) - 1, args.max_eval_prompts).astype(int))
        for number, prompts in enumerate(self.evaluation_batches(dataset)):
            seed = args.seed + number * args.world_size + args.process_index
            episodes += self.record_as_sampled(self.answer(prompts, seed))
        figures = self.summary(episodes)
        self.remember(figures | {"score": float(np.mean([episode["score"] for episode in episodes]))}, episodes)
        return figures | {"examples": len(dataset)}

    def remember(self, figures: dict[str, float], episodes: list[Example]) -> None:
        """Note some held-out replies, and whether this is the best policy yet."""
        args, step = self.args, self.state.global_step
        shown = [{name: e[name] for name in ("prompt", "text", "reward")} for e in episodes[:SHOWN_REPLIES]]
        self.carried.setdefault("replies", {})[str(step)] = shown
        start = self.carried.setdefault("first_evaluation", figures | {"step": step})
        is_near = not args.target_kl or figures["kl"] <= KEPT_WITHIN * args.target_kl
        is_sound = not args.stop_on_collapse or not self.limits.broken_by(figures, start)
        merit = [is_near, figures["score"]]
        if not args.keep_best:
            self.carried.pop("best", None)  # a resumed run may have had one
        elif step and is_sound and merit >= self.carried.get("best", {}).get("merit", merit):
            is_no_gain = not start.get("step") and figures["score"] <= start["score"]
            self.carried["best"] = {"step": step, "merit": merit, "is_no_gain": is_no_gain}
            self.control.should_save = True

    def check_health(self, figures: dict[str, float], episodes: list[Example]) -> None:
        step, rounds = self.state.global_step + 1, self.carried.setdefault("rounds", [])
        full = min(self.args.batch_size, len(self.train_dataset)) * self.args.replies_per_prompt
        if len(episodes) == full or not rounds:  # an epoch's short last round would seem more diverse
            rounds.append(figures)
            del rounds[health.WINDOW : -health.WINDOW]
        signs = health.warnings_for(rounds[-1], rounds[0])
        if len(episodes) > 1 and np.ptp([episode["score"] for episode in episodes]) < 1e-3:
            signs.append("every reply got the same reward, which teaches nothing")
        warned = self.carried.setdefault("warned", [])
        for sign in (sign for sign in signs if sign not in warned):
            warned.append(sign)
            logger.warning("Round %d: %s. Read some replies before you trust the reward.", step, sign)
        broken = self.limits.broken_by(health.mean_of(rounds[-health.WINDOW :]), rounds[0])
        self.carried["stopped"] = broken and self.args.stop_on_collapse and f"stopped at round {step}, because {broken}"


class Watch(TrainerCallback):
    def __init__(self, trainer: OnlineTrainer) -> None:
        self.trainer = trainer

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.eval_strategy == "epoch" and state.epoch % 1 == 0 and not self.trainer.interruptions.signal:
            control.should_evaluate = True  # now, because a step's checkpoint must know whether its policy is the best
        if self.trainer.carried["stopped"]:
            control.should_log = control.should_save = control.should_training_stop = True
            control.should_evaluate = args.do_eval

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_evaluate = False

    def on_save(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if args.process_index == 0:
            write_progress_page(Path(args.output_dir), args.recipe, state.log_history, self.trainer.carried)


def joined(episodes: list[Example], name: str) -> Tensor:
    return torch.cat([episode[name] for episode in episodes])


def share_out(columns: dict[str, Tensor], episodes: list[Example]) -> None:
    """Give each episode its part of every per-token column, and the KL that follows from them."""
    lengths = [len(episode["reply_ids"]) for episode in episodes]
    for name, column in columns.items():
        for episode, part in zip(episodes, column.detach().cpu().split(lengths), strict=True):
            episode[name] = part
    for episode in episodes:
        episode["kl"] = float((episode["log_probs"] - episode["reference_log_probs"]).sum())
