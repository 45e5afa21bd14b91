"""Clean, filter, deduplicate and mix text for pretraining."""

import logging
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import datasets

from inkgpt.recipes.command_line import command, parse_arguments
from inkgpt.recipes.data import DataArguments
from inkgpt.recipes.data.corpus.arguments import CorpusArguments
from inkgpt.recipes.data.corpus.output import Output
from inkgpt.recipes.data.corpus.overlap import load_overlap
from inkgpt.recipes.data.corpus.screening import screen
from inkgpt.recipes.data.corpus.selection import judge, mix
from inkgpt.recipes.data.texts import load_texts
from inkgpt.recipes.publishing.conversion import check_unused

logger = logging.getLogger("inkgpt.recipes.prepare_corpus")  # __name__ is "__main__" under a launcher


@command
def main(argv: Sequence[str] | None = None) -> None:
    data, args = parse_arguments(DataArguments, CorpusArguments, argv=argv)
    folder = check_unused(args.output_dir)
    folder.mkdir(parents=True, exist_ok=True)
    overlap, sources = load_overlap(data), load_texts(data)

    with TemporaryDirectory(prefix=".partial-", dir=folder, ignore_cleanup_errors=True) as scratch:
        documents = datasets.concatenate_datasets([texts.rows for texts in sources])
        screened = screen(documents, args, overlap, Path(scratch))
        verdicts = judge(screened, sources, args.similarity)
        output = Output(sources, screened, verdicts, mix(verdicts, sources, data.dataset_weights, args))

        (staging := Path(scratch, "output")).mkdir()
        output.write(staging)
        for path in staging.iterdir():
            path.rename(folder / path.name)
        print(output.summary())
    logger.info("Wrote the corpus to %s. Its README.md has examples of what was removed.", folder)


if __name__ == "__main__":
    main()
