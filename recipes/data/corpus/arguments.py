"""The flags of `prepare_corpus`."""

from dataclasses import dataclass, field

from inkgpt.recipes.data.corpus.quality import FILTERS


@dataclass
class CorpusArguments:
    output_dir: str = field(default="runs/prepare_corpus", metadata={"help": "A new or empty folder."})
    min_words: int = field(
        default=10, metadata={"help": "Remove shorter documents. A Chinese character counts as a word."}
    )
    skip_filters: list[str] = field(
        default_factory=list, metadata={"help": f"Quality filters to leave out, of: {' '.join(FILTERS)}."}
    )
    similarity: float = field(
        default=0.7,
        metadata={"help": "Documents that share this much of their wording are duplicates. 1: exact copies only."},
    )
    max_megabytes: float = field(default=float("inf"), metadata={"help": "Write a sample of about this much text."})
    num_proc: int | None = field(default=None, metadata={"help": "Processes. Left out: one a core, for large data."})
    seed: int = field(default=42, metadata={"help": "Chooses the sample and the order of a mixture."})

    def __post_init__(self) -> None:
        unknown = ", ".join(name for name in self.skip_filters if name not in FILTERS)
        checks = {
            "--min_words must be at least 1": self.min_words >= 1,
            f"--skip_filters takes {', '.join(FILTERS)}, not {unknown}": not unknown,
            "--similarity must be from 0.5 to 1": 0.5 <= self.similarity <= 1,
            "--max_megabytes must be above 0": self.max_megabytes > 0,
            "--num_proc must be at least 1": self.num_proc is None or self.num_proc >= 1,
        }
        if problems := [problem for problem, holds in checks.items() if not holds]:
            raise ValueError("; ".join(problems))
