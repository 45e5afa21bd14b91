"""PPO's two learners: the policy, and the critic that foresees its reward."""

import logging
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING

from inkgpt.modeling import scoring
from inkgpt.recipes.training.arguments import RunConfig
from inkgpt.recipes.training.base_model import BaseModel
from inkgpt.recipes.training.reward_model import RewardModel
from inkgpt.recipes.training.rewards import Rewards

logger = logging.getLogger(__name__)


class ActorCritic(nn.Module):
    """One module, so that one optimizer, one clip, one checkpoint and one distributed wrapper cover both."""

    def __init__(self, policy: Any, critic: Any) -> None:
        super().__init__()
        self.policy, self.critic = policy, critic
        self.config = policy.config
        self._no_split_modules = {*policy._no_split_modules, *critic._no_split_modules}

    def forward(self, sequences: list[list[int]], labels: list[list[int]], temperature: float) -> tuple[Tensor, Tensor]:
        """The log-probability of each labelled token, and the value of the state before it."""
        log_probs = scoring.compute_log_probs(self.policy, sequences, labels, temperature)
        return log_probs, scoring.compute_values(self.critic, sequences, labels)


def load_critic(base: BaseModel, rewards: Rewards, policy_config: Any, args: RunConfig) -> nn.Module:
    """From the reward model if it reads the policy's ids, since it already knows what is good; else from the policy."""
    weighted = zip(rewards.models, rewards.weights, strict=False)
    judge, weight = next(((judge, weight) for judge, weight in weighted if can_be_critic(judge, base)), (None, 0.0))
    logger.info("The critic starts from the %s.", "reward model" if judge else "policy")
    if not judge and type(policy_config) not in MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING:
        return language_model_as_critic(base, args)
    source = replace(base, head="value")
    if judge:
        options = replace(base.arguments, model_revision=None)
        source = replace(source, name=judge.model.name_or_path, arguments=options, chat_tokens=())
    critic = source.load()
    head = critic.score if hasattr(critic, "score") else critic.classifier
    with torch.no_grad():
        head.weight.copy_(weight * judge.model.score.weight if judge else 0.0)
        head.bias.fill_(-weight * getattr(judge.model.config, "score_offset", 0.0) if judge else 0.0)
    return source.adapt(source.place(critic, args))


def can_be_critic(judge: RewardModel, base: BaseModel) -> bool:
    has_token_head = (
        hasattr(judge.model, "score") and type(judge.model.config) in MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING
    )
    return has_token_head and not judge.wanted and judge.tokenizer.get_vocab() == base.tokenizer.get_vocab()


def language_model_as_critic(base: BaseModel, args: RunConfig) -> nn.Module:
    """Most stock families have no class with a head on every token, so project to one output in place of words."""
    critic = base.load()
    head = nn.Linear(critic.get_output_embeddings().in_features, 1, bias=False)
    nn.init.zeros_(head.weight)
    critic.set_output_embeddings(head)
    critic.config.tie_word_embeddings, critic.all_tied_weights_keys = False, {}
    return base.adapt(base.place(critic, args), also_train=head)
