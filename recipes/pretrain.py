"""Teach a model language: next-token prediction on plain text, from random weights or from a checkpoint."""

from collections.abc import Sequence

from inkgpt.recipes.command_line import command, parse_arguments
from inkgpt.recipes.training.pretraining.arguments import CorpusArguments, PretrainConfig, StartArguments
from inkgpt.recipes.training.pretraining.corpus import load_corpus
from inkgpt.recipes.training.pretraining.start import settle, starting_point
from inkgpt.recipes.training.pretraining.trainer import PretrainTrainer
from inkgpt.recipes.training.run import open_run


@command
def main(argv: Sequence[str] | None = None) -> None:
    data, start, args = parse_arguments(CorpusArguments, StartArguments, PretrainConfig, argv=argv)
    with open_run(args) as run:
        base = starting_point(start, data, args)
        model = base.build(args)
        length = settle(args, model, is_new=not start.model_name_or_path)

        corpus = load_corpus(data, base.tokenizer, length, hold_out=args.do_eval)
        run.train(PretrainTrainer(model, args, corpus, base.tokenizer), base, corpus)


if __name__ == "__main__":
    main()
