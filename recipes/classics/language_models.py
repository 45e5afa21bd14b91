"""Count or train each language model on the same text, and score it on the same held-out passages."""

import gc
import logging
import math
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from inkgpt.modeling.baselines import NgramConfig, NgramForCausalLM
from inkgpt.modeling.kernels.hardware import free_memory
from inkgpt.recipes import pretrain
from inkgpt.recipes.classics.arguments import BaselineArguments
from inkgpt.recipes.command_line import as_flags
from inkgpt.recipes.evaluation.language_modelling import perplexity
from inkgpt.recipes.evaluation.subject import Subject
from inkgpt.recipes.training.base_model import align_with_tokenizer
from inkgpt.recipes.training.checkpoint import read_json
from inkgpt.recipes.training.pretraining.arguments import CorpusArguments
from inkgpt.recipes.training.pretraining.corpus import Corpus

logger = logging.getLogger(__name__)

COUNTING_BYTES = 70  # for each token and each order, where nearly every n-gram is new


@dataclass
class Row:
    name: str
    bits_per_byte: float | None  # None where it is infinite, which JSON cannot say
    parameters: int  # of an n-gram model, its n-grams
    tokens: int
    seconds: float


def check_counts_fit(corpus: Corpus, order: int) -> None:
    needed = int(corpus.train.data["tokens"].to_numpy().sum()) * order * COUNTING_BYTES
    if needed > (free := free_memory(torch.device("cpu"))):
        raise ValueError(
            f"counting {order}-grams may take {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free: "
            "give less text, with --max_samples, or lower --orders"
        )


def count_ngrams(corpus: Corpus, tokenizer: PreTrainedTokenizerBase, config: NgramConfig, folder: Path) -> Row:
    tokens = corpus.training_tokens()
    started = time.monotonic()
    model = NgramForCausalLM.from_tokens(tokens, corpus.opener, config)
    seconds = time.monotonic() - started
    align_with_tokenizer(model, tokenizer)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Row(folder.name, bits_per_byte(Subject.load(folder), corpus), config.num_ngrams, len(tokens) - 1, seconds)


def train_network(data: CorpusArguments, args: BaselineArguments, folder: Path, **own: Any) -> None:
    """A finished run is not made again. It evaluates only at its end, so that its time is all training."""
    logger.info("\n%s:", folder.name)
    shared = {name: getattr(args, name) for name in ("depth", "max_minutes", "num_train_epochs", "seed")}
    quiet = {"eval_strategy": "steps", "eval_steps": 10**9, "eval_on_start": False, "logging_steps": 0.25}
    places = {"config": args.pretrain_config, "output_dir": folder}
    pretrain.main(as_flags(asdict(data) | shared | quiet | places | own))
    gc.collect()  # a trainer holds its model in reference cycles


def score_network(corpus: Corpus, folder: Path) -> Row:
    subject, results = Subject.load(folder), read_json(folder / "all_results.json")
    spent = results["train_tokens"], results["train_seconds"]
    return Row(folder.name, bits_per_byte(subject, corpus), subject.model.num_parameters(), *spent)


def bits_per_byte(subject: Subject, corpus: Corpus) -> float | None:
    bits = perplexity(subject, corpus.held_out)["bits_per_byte"].value
    return bits if math.isfinite(bits) else None
