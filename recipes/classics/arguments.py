"""The flags of `baselines`."""

import math
from dataclasses import dataclass

from inkgpt.modeling.baselines import ARCHITECTURES, SMOOTHINGS
from inkgpt.recipes.command_line import flag

NETWORKS = (*ARCHITECTURES, "gpt")
LANGUAGE_MODELS = (*SMOOTHINGS, *NETWORKS)
WORD_VECTORS = ("cbow", "skip_gram")
MODELS = (*LANGUAGE_MODELS, *WORD_VECTORS, "elmo", "translator")
LONGEST_NGRAM = 10


@dataclass
class BaselineArguments:
    output_dir: str = flag("runs/baselines", "gets a folder for each model, results.json, report.md and baselines.png")
    models: list[str] = flag(None, "left out, all that the other flags allow", choices=list(MODELS))
    tokenizer_name_or_path: str | None = flag(None, "for all the language models; left out, one is trained on the data")
    max_minutes: float = flag(1.0, "of training, for each network")
    num_train_epochs: float = flag(4.0, "ends a language model's training sooner on a small text")
    depth: int = flag(2, "the GPT's layers; the other networks get the same token table and a like size")
    pretrain_config: str | None = flag(None, "a YAML file of other `pretrain` flags, for every network")
    orders: list[int] | None = flag(None, "n-gram lengths; left out, 2 for mle and add_k, and 3 and 5 for kneser_ney")
    k: float = flag(0.01, "what add_k adds to every count")
    words: list[str] | None = flag(None, "show these words' neighbours; left out, a few common ones")
    analogy_file: str | None = flag(None, "lines of four words, as in `man king woman queen`, to score word vectors on")
    sentences: list[str] | None = flag(None, "compare contextual vectors of the [marked] word in each of these")
    parallel_file: str | None = flag(None, "sentences and their translations, for the encoder-decoder")
    parallel_columns: list[str] | None = flag(None, "its source and target columns; left out, a TSV with no header")
    seed: int = flag(42, "of every model")

    def __post_init__(self) -> None:
        optional = ["elmo"] * bool(self.sentences) + ["translator"] * bool(self.parallel_file)
        asked = self.models or [*LANGUAGE_MODELS, *WORD_VECTORS, *optional]
        self.models = [name for name in MODELS if name in asked or (name == "lstm" and "elmo" in asked)]
        if problems := self.problems():
            raise ValueError("; ".join(problems))

    def problems(self) -> list[str]:
        amounts = ("max_minutes", "num_train_epochs", "depth", "k")
        problems = [f"--{name} must be above 0" for name in amounts if not 0 < getattr(self, name) < math.inf]
        if not all(1 <= order <= LONGEST_NGRAM for order in self.orders or []):
            problems.append(f"--orders must be from 1 to {LONGEST_NGRAM}")
        if self.parallel_columns and len(self.parallel_columns) != 2:
            problems.append("--parallel_columns takes two names: the source's and the target's")
        if "translator" in self.models and not self.parallel_file:
            problems.append("the translator needs --parallel_file")
        if ("elmo" in self.models or self.sentences) and len(self.sentences or []) < 2:
            problems.append("contextual vectors need two or more --sentences to compare")
        users = {"words": WORD_VECTORS, "analogy_file": WORD_VECTORS, "sentences": ("elmo", "gpt")}
        for name, models in (users | {"parallel_file": ("translator",)}).items():
            if getattr(self, name) and not self.among(models):
                problems.append(f"--{name} needs {' or '.join(models)} among --models")
        return problems

    def among(self, names: tuple[str, ...]) -> list[str]:
        return [name for name in self.models if name in names]

    def orders_of(self, smoothing: str) -> list[int]:
        """Only Kneser-Ney gains from contexts that are mostly unseen."""
        return sorted(set(self.orders or ([3, 5] if smoothing == "kneser_ney" else [2])))
