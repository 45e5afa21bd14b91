"""N-gram language models on three flat arrays. This file is copied into every saved one.

The n-grams form a tree. Node 0 is the empty context, and node i + 1 is the n-gram with `keys[i]`, which is
its context's node × vocabulary + its last token. Shorter n-grams come first, so the keys are sorted. Then

    p(token | context) = shares[context, token] + leftovers[context] × p(token | a shorter context)

down to a uniform distribution. The smoothings differ in how they divide a context's counts between those two terms.
"""

from dataclasses import dataclass

import numpy as np
import torch
from huggingface_hub.dataclasses import strict
from torch import Tensor, nn

from .baseline_inkgpt import BaselineConfig, BaselineForCausalLM

SMOOTHINGS = ("mle", "add_k", "kneser_ney")
USUAL_DISCOUNT = 0.75
UNSEEN = -1  # the node of a context that is not in the tree


@strict
class NgramConfig(BaselineConfig):
    model_type = "inkgpt_ngram"

    order: int = 3
    smoothing: str = "kneser_ney"
    k: float | int = 0.01  # added to every count by add_k
    discount: float | int | None = None  # of kneser_ney; None estimates three for each order: the modified form
    num_ngrams: int = 0

    def validate_smoothing(self) -> None:
        if self.smoothing not in SMOOTHINGS:
            raise ValueError(f"smoothing is {self.smoothing!r}; it must be one of {', '.join(SMOOTHINGS)}")
        if self.order < 1 or not self.k > 0 or not 0 <= (self.discount or 0) <= 1:
            raise ValueError("order and k must be above 0, and discount between 0 and 1")


@dataclass
class Level:
    """The distinct n-grams of one length."""

    contexts: np.ndarray  # all but the last token, as an index into the level below
    tokens: np.ndarray
    counts: np.ndarray
    suffixes: np.ndarray  # all but the first token, likewise


def count_levels(tokens: np.ndarray, opener: int, order: int, vocab_size: int) -> list[Level]:
    """Every token but the first is counted. No n-gram reaches back past an `opener`."""
    root = np.zeros(vocab_size, np.int64)
    levels = [Level(root, np.arange(vocab_size), np.bincount(tokens[1:], minlength=vocab_size), root)]
    ending_at, places = tokens.astype(np.int64), np.arange(1, len(tokens))  # the last level's n-gram at each place
    for _ in range(1, order):
        keys = ending_at[places - 1] * vocab_size + tokens[places]
        by_key = keys.argsort()
        keys, sorted_places = keys[by_key], places[by_key]
        firsts = np.flatnonzero(np.diff(keys, prepend=-1))
        counts = np.diff(firsts, append=len(keys))
        contexts, last_tokens = np.divmod(keys[firsts], vocab_size)
        levels.append(Level(contexts, last_tokens, counts, ending_at[sorted_places[firsts]]))
        ending_at[sorted_places] = np.repeat(np.arange(len(firsts)), counts)
        places = places[(places < len(tokens) - 1) & (tokens[places] != opener)] + 1
    return levels


def continuation_counts(level: Level, longer: Level) -> np.ndarray:
    """How many different tokens come before each n-gram. Where none does, as it opens a document, each use counts."""
    return level.counts - np.bincount(longer.suffixes, longer.counts - 1, len(level.counts)).astype(np.int64)


def discounts(counts: np.ndarray, fixed: float | None) -> np.ndarray:
    """What a count of 0, 1, 2, and 3 or more gives up, as Chen and Goodman (1998) estimate it."""
    seen, times = np.bincount(counts.clip(max=5), minlength=6)[1:5], np.arange(1, 4)
    if fixed is None and seen.all():
        estimates = times - (times + 1) * seen[0] / (seen[0] + 2 * seen[1]) * seen[1:] / seen[:3]
        if estimates.min() > 0:  # too little text may give others
            return np.array([0, *estimates])
    return np.array([0, *[USUAL_DISCOUNT if fixed is None else fixed] * 3])


def smooth(levels: list[Level], number: int, config: NgramConfig) -> tuple[np.ndarray, np.ndarray]:
    """The shares of one level's n-grams, and the leftovers of its contexts."""
    level, num_contexts = levels[number], len(levels[number - 1].counts) if number else 1
    counts = kept = level.counts
    if config.smoothing == "kneser_ney":
        counts = continuation_counts(level, levels[number + 1]) if number + 1 < len(levels) else counts
        kept = counts - discounts(counts, config.discount)[counts.clip(max=3)]
    added = config.k * config.vocab_size * (config.smoothing == "add_k")
    totals = (np.bincount(level.contexts, counts, num_contexts) + added).clip(min=1e-30)
    return kept / totals[level.contexts], 1 - np.bincount(level.contexts, kept, num_contexts) / totals


class NgramForCausalLM(BaselineForCausalLM):
    """Its logits are log-probabilities. Maximum likelihood uses the longest context that it has seen."""

    config: NgramConfig
    _keep_in_fp32_modules_strict = ["shares", "leftovers"]

    def __init__(self, config: NgramConfig) -> None:
        super().__init__(config)
        self.keys = nn.Buffer(torch.zeros(config.num_ngrams, dtype=torch.long))
        self.shares = nn.Parameter(torch.zeros(config.num_ngrams), requires_grad=False)
        self.leftovers = nn.Parameter(torch.ones(config.num_ngrams + 1), requires_grad=False)
        self.post_init()

    @classmethod
    def from_tokens(cls, tokens: np.ndarray, opener: int, config: NgramConfig) -> "NgramForCausalLM":
        """`tokens` are documents end to end, with `opener` before each."""
        levels = count_levels(tokens, opener, config.order, config.vocab_size)
        first_nodes = np.cumsum([0, 1, *(len(level.counts) for level in levels)])
        config.num_ngrams = int(first_nodes[-1]) - 1
        model = cls(config)
        for number, level in enumerate(levels):
            below, own, above = first_nodes[number : number + 3]
            shares, leftovers = smooth(levels, number, config)
            model.keys[own - 1 : above - 1] = torch.tensor((below + level.contexts) * config.vocab_size + level.tokens)
            model.shares[own - 1 : above - 1] = torch.from_numpy(shares)
            model.leftovers[below:own] = torch.from_numpy(leftovers)
        return model.eval()

    def states(self, input_ids: Tensor) -> Tensor:
        """The nodes of the last 0, 1, ... order - 1 tokens. Those that would begin before the text are UNSEEN - 1."""
        nodes = [before := torch.zeros_like(input_ids)]
        for _ in range(1, self.config.order):
            wanted = before * self.config.vocab_size + input_ids
            found = torch.searchsorted(self.keys, wanted).clamp(max=len(self.keys) - 1)
            nodes.append(torch.where(self.keys[found] == wanted, found + 1, before.clamp(max=UNSEEN)))
            before = nn.functional.pad(nodes[-1][:, :-1], (1, 0), value=UNSEEN - 1)
        return torch.stack(nodes, -1)

    def predict(self, states: Tensor) -> Tensor:
        size = self.config.vocab_size
        chances = self.mix(self.shares.new_full((1, size), 1 / size), states[:1, 0]).repeat(len(states), 1)
        for contexts in states.T[1:]:
            if self.config.smoothing == "add_k":  # it spreads its leftover evenly, and has no use for shorter contexts
                chances[contexts >= UNSEEN] = 1 / size
            self.mix(chances, contexts)
        return chances.log_()

    def mix(self, chances: Tensor, contexts: Tensor) -> Tensor:
        """One step of the formula, in place. A context that is not in the tree leaves its row alone."""
        size = self.config.vocab_size
        chances *= torch.where(contexts < 0, 1, self.leftovers[contexts])[:, None]
        starts, ends = torch.searchsorted(self.keys, torch.stack((contexts, contexts + 1)) * size)
        rows = torch.repeat_interleave(ends - starts)
        ngrams = torch.arange(len(rows), device=rows.device) + (ends - (ends - starts).cumsum(0))[rows]
        chances.view(-1).index_add_(0, self.keys[ngrams] + (rows - contexts[rows]) * size, self.shares[ngrams])
        return chances
