"""Teach a model to label: fine-tuning on labelled texts or pairs of texts."""

from collections.abc import Sequence

from inkgpt.recipes.command_line import command, parse_arguments
from inkgpt.recipes.data import DataArguments, load_splits
from inkgpt.recipes.training import classes, examples
from inkgpt.recipes.training.arguments import ModelArguments
from inkgpt.recipes.training.base_model import BaseModel
from inkgpt.recipes.training.classifier_trainer import ClassifierConfig, ClassifierTrainer
from inkgpt.recipes.training.run import open_run


@command
def main(argv: Sequence[str] | None = None) -> None:
    data, model_args, args = parse_arguments(DataArguments, ModelArguments, ClassifierConfig, argv=argv)
    if not data.dataset_name:
        raise ValueError("give labelled texts with --dataset_name; the bundled samples have no labels")
    with open_run(args) as run:
        splits = load_splits(data, "labelled", hold_out=args.do_eval)
        base = BaseModel.of(model_args, "reward", args.seed)
        base.classes = classes.class_names(splits.train)
        if "text_pair" in splits.train.column_names:
            classes.separate_pairs(base.tokenizer)
        model = base.build(args)

        encoder = classes.labelled_texts(base.tokenizer, base.classes, examples.context_limit(model, args.max_length))
        splits = examples.encode_splits(splits, encoder, data.max_skipped_fraction)
        run.train(ClassifierTrainer(model, args, splits, base.tokenizer), base, splits)


if __name__ == "__main__":
    main()
