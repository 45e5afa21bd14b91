"""Teach a model what people prefer: PPO against reward models or Python functions."""

from collections.abc import Sequence

from inkgpt.modeling.loading import DEFAULT_CHAT_MODEL
from inkgpt.recipes.command_line import command, parse_arguments
from inkgpt.recipes.data import DataArguments, load_splits
from inkgpt.recipes.training import examples
from inkgpt.recipes.training.actor_critic import ActorCritic, load_critic
from inkgpt.recipes.training.arguments import ModelArguments
from inkgpt.recipes.training.base_model import BaseModel
from inkgpt.recipes.training.ppo_trainer import PPOConfig, PPOTrainer
from inkgpt.recipes.training.reference import load_policy
from inkgpt.recipes.training.rewards import RewardArguments, Rewards
from inkgpt.recipes.training.run import open_run


@command
def main(argv: Sequence[str] | None = None) -> None:
    data, model_args, judges, args = parse_arguments(
        DataArguments, ModelArguments, RewardArguments, PPOConfig, argv=argv
    )
    with open_run(args) as run:
        splits = load_splits(data, judges.kind, hold_out=args.do_eval)
        rewards = Rewards.load(judges, splits, model_args.trust_remote_code)
        base = BaseModel.of(model_args, "causal_lm", args.seed, default=DEFAULT_CHAT_MODEL)
        form = base.use_form(rewards.form_for(splits.train, base.tokenizer))
        policy, reference = load_policy(base, args)
        model = ActorCritic(policy, load_critic(base, rewards, reference.config, args))

        encoder = examples.prompts(base.tokenizer, form, args.prompt_limit(model.policy, model.critic))
        splits = examples.encode_splits(splits, encoder, data.max_skipped_fraction)
        trainer = PPOTrainer(model, args, splits, base.tokenizer, reference=reference, rewards=rewards)
        run.train(trainer, base, splits, reward_model=rewards.fingerprint)


if __name__ == "__main__":
    main()
