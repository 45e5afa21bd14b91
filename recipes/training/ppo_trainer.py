"""PPO with a learned critic.

It is built on transformers' Trainer and not on TRL's GRPOTrainer, which pads, puts the KL term in the loss, knows
no critic, and can be taught one only through private methods.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from inkgpt.modeling import scoring
from inkgpt.recipes.command_line import flag
from inkgpt.recipes.training import ppo_math
from inkgpt.recipes.training.actor_critic import ActorCritic
from inkgpt.recipes.training.batches import Example
from inkgpt.recipes.training.online_arguments import ONLINE_SETTINGS, OnlineConfig
from inkgpt.recipes.training.online_trainer import SHUFFLING, OnlineTrainer, joined, share_out


@dataclass
class PPOConfig(OnlineConfig):
    recipe = "ppo"
    learning_rates = (3e-5, 3e-4)
    recipe_settings = (
        *ONLINE_SETTINGS,
        *("kl_coef", "num_ppo_epochs", "num_mini_batches", "critic_warmup_steps"),
        *("gamma", "lam", "cliprange", "cliprange_value", "vf_coef"),
    )

    per_device_train_batch_size: int = flag(16, "prompts answered in each round, by each process")
    kl_coef: float = flag(0.05, "the weight of the KL penalty in the reward; --target_kl adds to it")
    num_ppo_epochs: int = flag(1, "passes over each round's replies")
    num_mini_batches: int = flag(1, "updates in each pass")
    critic_warmup_steps: int = flag(0, "rounds at the start in which only the critic learns")
    gamma: float = flag(1.0, "the discount")
    lam: float = flag(0.95, "GAE's lambda")
    cliprange: float = flag(0.2, "how far a probability ratio may move from 1")
    cliprange_value: float = flag(0.2, "how far a value may move in one round")
    vf_coef: float = flag(0.1, "the weight of the critic's loss")

    def problems(self) -> list[str]:
        problems = self.not_positive("cliprange", "cliprange_value", "num_ppo_epochs", "num_mini_batches")
        problems += [f"--{name} must be from 0 to 1" for name in ("gamma", "lam") if not 0 <= getattr(self, name) <= 1]
        if 0 < self.max_steps <= self.critic_warmup_steps:
            problems.append("--critic_warmup_steps leaves the policy no round of --max_steps to learn in")
        return super().problems() + problems + ["--kl_coef cannot be negative"] * (self.kl_coef < 0)

    @property
    def least_kl_coef(self) -> float:
        return self.kl_coef


class PPOTrainer(OnlineTrainer):
    model: ActorCritic

    def saved_parts(self) -> dict[str, tuple[str, nn.Module]]:
        return {"": ("policy.", self.model.policy), "critic": ("critic.", self.model.critic)}

    @property
    def total_tokens(self) -> int:
        return super().total_tokens * self.args.num_ppo_epochs

    def outputs_of(self, *inputs: Any) -> dict[str, Tensor]:
        log_probs, values = self.model_wrapped(*inputs)
        return {"log_probs": log_probs.cpu(), "values": values.cpu()}

    def learn_from(self, model: nn.Module, episodes: list[Example]) -> dict[str, float]:
        args, shuffler = self.args, np.random.default_rng(self.step_seed(SHUFFLING))
        if args.num_mini_batches > 1:
            self.estimate_advantages(self.record_as_sampled(episodes))
        batches = [
            [episodes[index] for index in sorted(chosen)]
            for _ in range(args.num_ppo_epochs)
            for chosen in np.array_split(shuffler.permutation(len(episodes)), min(args.num_mini_batches, len(episodes)))
        ]
        figures = self.learn_in_turn(model, batches)
        foreseen = ppo_math.explained_variance(joined(episodes, "values"), joined(episodes, "returns"))
        return figures | {"explained_variance": foreseen}

    def prepare_examples(self, examples: list[Example], micro_batch_count: int) -> None:
        """Whitening needs the whole round. Where that is one micro-batch, the first update's forward pass serves."""
        if micro_batch_count > 1 and "advantages" not in examples[0]:
            self.estimate_advantages(self.record_as_sampled(examples))

    def estimate_advantages(self, episodes: list[Example]) -> None:
        """Give each episode its returns and whitened advantages."""
        for episode in episodes:
            sampled = (episode["log_probs"], episode["reference_log_probs"], episode["score"])
            rewards = ppo_math.token_rewards(*sampled, self.args.kl_coef)
            episode["advantages"], episode["returns"] = ppo_math.advantages_and_returns(
                rewards, episode["values"], self.args.gamma, self.args.lam
            )
        whitened = ppo_math.whiten(joined(episodes, "advantages")).split([*map(self.weight, episodes)])
        for episode, advantages in zip(episodes, whitened, strict=True):
            episode["advantages"] = advantages

    def objective(self, model: nn.Module, examples: list[Example]) -> dict[str, Tensor]:
        args, inputs = self.args, self.inputs_of(examples)
        log_probs, values = model(*inputs)
        if "advantages" not in examples[0]:
            with torch.no_grad():
                reference = scoring.compute_log_probs(self.reference, *inputs)
            share_out({"log_probs": log_probs, "values": values, "reference_log_probs": reference}, examples)
            self.estimate_advantages(examples)
        names = ("log_probs", "reference_log_probs", "values", "advantages", "returns")
        old_log_probs, reference, old_values, advantages, returns = (joined(examples, n).to(args.device) for n in names)
        policy_loss, clipped = ppo_math.policy_loss(log_probs, old_log_probs, advantages, args.cliprange)
        if weight := self.kl_control.weight:
            policy_loss = policy_loss + weight * ppo_math.token_kl(log_probs, old_log_probs, reference)
        value_loss = ppo_math.value_loss(values, old_values, returns, args.cliprange_value).sum()
        is_warm = self.state.global_step >= args.critic_warmup_steps
        return {
            "loss": is_warm * policy_loss.sum() + args.vf_coef * value_loss,
            "value_loss": value_loss,
            "ratio": (log_probs - old_log_probs).exp().sum(),
            "clip_fraction": clipped.sum(),
        }
