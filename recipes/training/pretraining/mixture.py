"""Which windows each step trains on."""

import math
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

import numpy as np

from inkgpt.recipes.training.batches import Example
from inkgpt.recipes.training.pretraining.corpus import Corpus

FIRST_BATCH_FRACTION = 0.25


def get_batch_fraction(progress: float, warmup: float) -> float:
    """Early steps learn as much from a small batch (McCandlish et al., 2018, arXiv:1812.06162)."""
    return FIRST_BATCH_FRACTION + (1 - FIRST_BATCH_FRACTION) * progress / warmup if progress < warmup else 1.0


def get_mean_batch_fraction(warmup: float) -> float:
    return 1 - warmup * (1 - FIRST_BATCH_FRACTION) / 2


def epoch_windows(corpus: Corpus) -> int:
    """The windows to draw until every source has been read once, at its mean share over the run."""
    shares = np.mean([np.array(weights) / sum(weights) for weights in corpus.weights], axis=0)
    return round(max(np.array(corpus.source_sizes) / shares))


class Mixture:
    """An endless data loader. Each source is read in shuffled passes, at a rate that follows its weight.

    Its place is kept in `carried`, which checkpoints hold. Its length is the steps in one epoch.
    """

    def __init__(
        self,
        corpus: Corpus,
        batch_size: int,
        seed: int,
        carried: dict[str, Any],
        progress: Callable[[], float],
        warmup: float = 0.0,
    ) -> None:
        self.dataset, self.sizes = corpus.train.with_format("numpy"), corpus.source_sizes
        self.offsets = list(accumulate(self.sizes, initial=0))
        self.first_shares, self.last_shares = (np.array(weights) / sum(weights) for weights in corpus.weights)
        self.batch_size, self.seed, self.carried, self.progress = batch_size, seed, carried, progress
        self.epoch_windows, self.warmup = epoch_windows(corpus), warmup
        self.orders = [np.arange(0)] * len(self.sizes)

    def __len__(self) -> int:
        return math.ceil(self.epoch_windows / self.batch_size)

    def __iter__(self) -> Iterator[dict[str, list[Example]]]:
        while True:
            columns = self.dataset[self.next_rows()]
            pairs = zip(columns["input_ids"], columns["tokens"].tolist(), strict=True)
            yield {"examples": [{"input_ids": ids, "tokens": tokens} for ids, tokens in pairs]}

    def next_rows(self) -> list[int]:
        """Each window comes from the source that is furthest behind its share."""
        shares = self.first_shares + self.progress() * (self.last_shares - self.first_shares)
        drawn = self.carried.setdefault("windows_drawn", [0] * len(self.sizes))
        due = np.array(self.carried.get("windows_due", np.zeros(len(self.sizes))))
        rows = []
        for _ in range(max(1, round(self.batch_size * get_batch_fraction(self.progress(), self.warmup)))):
            due += shares
            source = int((due - drawn).argmax())
            passes, place = divmod(drawn[source], self.sizes[source])
            if place == 0 or not len(self.orders[source]):
                self.orders[source] = np.random.default_rng([self.seed, source, passes]).permutation(self.sizes[source])
            rows.append(self.offsets[source] + int(self.orders[source][place]))
            drawn[source] += 1
        self.carried["windows_due"] = due.tolist()
        return rows
