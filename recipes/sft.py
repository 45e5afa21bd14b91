"""Teach a model to answer: supervised fine-tuning on conversations."""

from collections.abc import Sequence

from inkgpt.recipes.command_line import command, parse_arguments
from inkgpt.recipes.data import DataArguments, load_splits
from inkgpt.recipes.training import examples
from inkgpt.recipes.training.arguments import ModelArguments
from inkgpt.recipes.training.base_model import BaseModel
from inkgpt.recipes.training.run import open_run
from inkgpt.recipes.training.sft_trainer import SFTConfig, SFTTrainer


@command
def main(argv: Sequence[str] | None = None) -> None:
    data, model_args, args = parse_arguments(DataArguments, ModelArguments, SFTConfig, argv=argv)
    with open_run(args) as run:
        splits = load_splits(data, "chat", hold_out=args.do_eval)
        base = BaseModel.of(model_args, "causal_lm", args.seed)
        base.use_chat()
        base.use_soft_prompt()
        model = base.build(args)

        encoder = examples.conversations(base.tokenizer, examples.context_limit(model, args.max_length))
        splits = examples.encode_splits(splits, encoder, data.max_skipped_fraction)
        run.train(SFTTrainer(model, args, splits, base.tokenizer), base, splits)


if __name__ == "__main__":
    main()
