"""TRL's GRPOTrainer on the fast path, with rollouts from the engine."""

import os
from dataclasses import dataclass
from typing import Any

import torch
import trl
from accelerate.utils import gather_object
from torch import Tensor, nn

from inkgpt.modeling import scoring
from inkgpt.recipes.command_line import flag
from inkgpt.recipes.training import ppo_math
from inkgpt.recipes.training.batches import Example
from inkgpt.recipes.training.online_arguments import ONLINE_SETTINGS, OnlineConfig
from inkgpt.recipes.training.online_trainer import OnlineTrainer, joined, share_out

LOSS_SETTINGS = ("num_generations", "num_iterations", "beta", "epsilon", "epsilon_high", "scale_rewards", "loss_type")


@dataclass
class GRPOConfig(OnlineConfig, trl.GRPOConfig):
    recipe = "grpo"
    learning_rates = (3e-5, 3e-4)
    recipe_settings = (*ONLINE_SETTINGS, *LOSS_SETTINGS)

    per_device_train_batch_size: int = flag(32, "replies in each round, by each process")
    num_generations: int = flag(4, "replies to each prompt, which are compared with each other")
    beta: float = flag(0.04, "the least weight of the KL term")
    loss_type: str = flag("dapo", "how tokens are averaged", choices=["dapo", "grpo", "dr_grpo"])
    scale_rewards: str = flag("group", "whose spread divides the advantages", choices=["group", "batch", "none"])

    def __post_init__(self) -> None:
        self.per_device_eval_batch_size = self.num_generations  # unused here, but TRL checks it
        super().__post_init__()

    def problems(self) -> list[str]:
        problems = super().problems() + self.not_positive("num_iterations", "epsilon", "epsilon_high")
        problems += ["--beta cannot be negative"] * (self.beta < 0)
        replies = self.per_device_train_batch_size * self.gradient_accumulation_steps
        if self.num_generations < 2 or replies * int(os.environ.get("WORLD_SIZE", 1)) % self.num_generations:
            problems.append("--num_generations must be at least 2, and divide --per_device_train_batch_size")
        return problems + self.unimplemented(trl.GRPOConfig, "reward_weights")

    @property
    def least_kl_coef(self) -> float:
        return self.beta

    @property
    def replies_per_prompt(self) -> int:
        return self.num_generations

    @property
    def batch_size(self) -> int:
        """Prompts in a round. As in TRL, the flag counts replies."""
        return super().batch_size // self.num_generations


class GRPOTrainer(OnlineTrainer, trl.GRPOTrainer):
    """It learns from families: replies to one prompt, which is computed once for them all."""

    def __init__(self, model: nn.Module, args: GRPOConfig, *rest: Any, **options: Any) -> None:
        # With a KL term TRL would load a reference of its own, from the path of a checkpoint that we may have changed.
        beta, args.beta = args.beta, 0.0
        super().__init__(model, args, *rest, reward_funcs=options["rewards"].parts, **options)
        args.beta = beta

    @property
    def total_tokens(self) -> int:
        return super().total_tokens * self.args.num_generations * self.args.num_iterations

    def weight(self, example: Example) -> int:
        if self.args.loss_type == "dapo":
            return sum(len(episode["reply_ids"]) for episode in example["episodes"])
        return len(example["episodes"]) * (self.args.max_completion_length if self.args.loss_type == "dr_grpo" else 1)

    def learn_from(self, model: nn.Module, episodes: list[Example]) -> dict[str, float]:
        args = self.args
        scores = torch.tensor([episode["score"] for episode in episodes], dtype=torch.float64)
        advantages = ppo_math.group_advantages(scores.view(-1, args.num_generations), args.scale_rewards)
        for episode, advantage in zip(episodes, advantages.flatten().tolist(), strict=True):
            episode["advantages"] = torch.full((len(episode["reply_ids"]),), advantage)
        figures = self.learn_in_turn(model, [self.families(episodes)] * args.num_iterations)
        own = [(index, episode["kl"]) for index, episode in enumerate(episodes) if "kl" in episode]
        for index, kl in gather_object(own):
            episodes[index]["kl"] = kl
        return figures | {"tied_groups": float((advantages == 0).all(1).float().mean())}

    def families(self, episodes: list[Example]) -> list[Example]:
        """Each prompt's episodes, in as few parts as fit a micro-batch."""
        families: list[Example] = []
        for index, episode in enumerate(episodes):
            size = len(episode["reply_ids"])
            shares_prompt = index % self.args.num_generations and not self.runtime.is_padded
            if shares_prompt and families[-1]["tokens"] + size <= self.plan.max_tokens:
                families[-1]["episodes"].append(episode)
                families[-1]["tokens"] += size
            else:
                families.append({"episodes": [episode], "tokens": episode["tokens"]})
        return families

    def objective(self, model: nn.Module, examples: list[Example]) -> dict[str, Tensor]:
        args, episodes = self.args, [episode for family in examples for episode in family["episodes"]]
        lengths = [len(episode["reply_ids"]) for episode in episodes]
        batch = scoring.build_batch([[e["input_ids"] for e in family["episodes"]] for family in examples], model)
        asked = (batch, *batch.locate_labels([episode["labels"] for episode in episodes]), args.temperature)
        log_probs = scoring.compute_log_probs_at(model, *asked)
        if not all("log_probs" in episode for episode in episodes):  # the policy is still the one that sampled
            with torch.no_grad():
                reference = scoring.compute_log_probs_at(self.reference, *asked)
            share_out({"log_probs": log_probs, "reference_log_probs": reference}, episodes)

        old, reference, advantages = (
            joined(episodes, name).to(args.device) for name in ("log_probs", "reference_log_probs", "advantages")
        )
        losses, clipped = ppo_math.policy_loss(log_probs, old, advantages, args.epsilon, args.epsilon_high)
        losses = losses + (args.beta + self.kl_control.weight) * ppo_math.token_kl(log_probs, old, reference)
        shares = torch.cat([torch.full((n,), 1 / n if args.loss_type == "grpo" else 1.0) for n in lengths]).to(losses)
        return {"loss": (losses * shares).sum(), "clip_fraction": (clipped * shares).sum()}
