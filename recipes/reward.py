"""Teach a model to judge: a reward model from pairs of a better and a worse reply."""

from collections.abc import Sequence

from inkgpt.modeling.loading import DEFAULT_CHAT_MODEL
from inkgpt.recipes.command_line import command, parse_arguments
from inkgpt.recipes.data import DataArguments, load_splits
from inkgpt.recipes.training import examples
from inkgpt.recipes.training.arguments import ModelArguments
from inkgpt.recipes.training.base_model import BaseModel
from inkgpt.recipes.training.reward_trainer import RewardConfig, RewardTrainer
from inkgpt.recipes.training.run import open_run


@command
def main(argv: Sequence[str] | None = None) -> None:
    data, model_args, args = parse_arguments(DataArguments, ModelArguments, RewardConfig, argv=argv)
    with open_run(args) as run:
        splits = load_splits(data, "preference", hold_out=args.do_eval)
        base = BaseModel.of(model_args, "reward", args.seed, default=DEFAULT_CHAT_MODEL)
        form = base.config_changes["reward_input_form"] = base.use_form(examples.form_of(splits.train, base.tokenizer))
        model = base.build(args)

        encoder = examples.pairs(base.tokenizer, form, examples.context_limit(model, args.max_length))
        splits = examples.encode_splits(splits, encoder, data.max_skipped_fraction)
        run.train(RewardTrainer(model, args, splits, base.tokenizer), base, splits)


if __name__ == "__main__":
    main()
