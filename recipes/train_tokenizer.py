"""Train a byte-level BPE tokenizer on your own text."""

import json
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from tokenizers import Tokenizer

from inkgpt.recipes.command_line import command, parse_arguments
from inkgpt.recipes.data import DataArguments
from inkgpt.recipes.data.passages import sample_passages
from inkgpt.recipes.publishing.conversion import check_unused
from inkgpt.tokenizer.bpe import MAX_VOCAB_SIZE, MIN_VOCAB_SIZE, train_bpe
from inkgpt.tokenizer.compression import by_language, bytes_per_token, local_tokenizer

logger = logging.getLogger("inkgpt.recipes.train_tokenizer")  # __name__ is "__main__" under a launcher


@dataclass
class TokenizerArguments:
    output_dir: str = field(default="runs/train_tokenizer", metadata={"help": "A new or empty folder."})
    vocab_size: int = field(default=16384, metadata={"help": "The number of tokens, the special ones included."})
    sample_megabytes: float = field(
        default=24, metadata={"help": "Train on a sample of at most this much text. Memory grows with it."}
    )
    compare_with: list[str] = field(
        default_factory=lambda: ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"],
        metadata={"help": "Tokenizers to report beside this one: folders, or Hub ids that are already downloaded."},
    )
    seed: int = field(default=42, metadata={"help": "Chooses the sample."})

    def __post_init__(self) -> None:
        if not MIN_VOCAB_SIZE <= self.vocab_size <= MAX_VOCAB_SIZE:
            raise ValueError(f"--vocab_size must be from {MIN_VOCAB_SIZE} (a token for each byte) to {MAX_VOCAB_SIZE}")
        if not 0 < self.sample_megabytes < math.inf:
            raise ValueError("--sample_megabytes must be above 0")


@command
def main(argv: Sequence[str] | None = None) -> None:
    data, args = parse_arguments(DataArguments, TokenizerArguments, argv=argv)
    folder = check_unused(args.output_dir)
    others = tokenizers_at_hand(args.compare_with)
    folder.mkdir(parents=True, exist_ok=True)
    sample, held_out = sample_passages(data, args.sample_megabytes * 1e6, args.seed)

    tokenizer = train_bpe(sample, args.vocab_size)
    if len(tokenizer) < args.vocab_size:
        logger.warning("The text is enough for only %d of the %d tokens.", len(tokenizer), args.vocab_size)
    tokenizer.save_pretrained(folder)

    results = {
        "vocab_size": len(tokenizer),
        "sampled_bytes": sum(len(passage.encode()) for passage in sample),
        "bytes_per_token": compare({"this": tokenizer.backend_tokenizer, **others}, held_out),
    }
    (folder / "all_results.json").write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
    logger.info("Wrote a tokenizer of %d tokens to %s.", len(tokenizer), folder)


def tokenizers_at_hand(names: list[str]) -> dict[str, Tokenizer]:
    found = {}
    for name in names:
        if tokenizer := local_tokenizer(name):
            found[name] = tokenizer
        else:
            logger.info("To compare with %s, first run: hf download %s tokenizer.json", name, name)
    return found


def compare(tokenizers: dict[str, Tokenizer], held_out: list[str]) -> dict[str, dict[str, float]]:
    """Prints and returns language -> tokenizer -> bytes per token."""
    table = {}
    for language, texts in by_language(held_out).items():
        table[language] = {name: round(bytes_per_token(each, texts), 3) for name, each in tokenizers.items()}
        figures = ", ".join(f"{name} {value:.2f}" for name, value in table[language].items())
        print(f"Bytes per token, held-out {language} ({len(texts):,} passages): {figures}")
    if not table:
        logger.info("No text was held out, so bytes per token are not measured.")
    return table


if __name__ == "__main__":
    main()
