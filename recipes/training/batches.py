"""The order of the examples, and how a step's examples are shared out.

Every process sees the whole batch and takes its own part. So the gradients do not depend on the number of
processes, no example is repeated to even things out, and no process waits for one that has run dry.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from datasets import Dataset

Example = dict[str, Any]


@dataclass
class Batches:
    """A data loader whose order follows from the seed and the epoch alone, so that resuming needs no state."""

    dataset: Dataset
    batch_size: int
    seed: int | None = None  # None keeps the dataset's order
    drop_last: bool = False
    skip: int = 0
    epoch: int = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        batches = len(self.dataset) / self.batch_size
        return max(1, math.floor(batches)) if self.drop_last else math.ceil(batches)

    def get_order(self, epoch: int) -> np.ndarray:
        order = np.arange(len(self.dataset))
        if self.seed is not None:
            np.random.default_rng([self.seed, epoch]).shuffle(order)
        return order

    def __iter__(self) -> Iterator[dict[str, list[Example]]]:
        order = self.get_order(self.epoch)
        for step in range(self.skip, len(self)):
            columns = self.dataset[order[step * self.batch_size : (step + 1) * self.batch_size].tolist()]
            yield {"examples": [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]}


def micro_batches(sizes: Sequence[int], max_tokens: int, processes: int, is_padded: bool = False) -> list[list[int]]:
    """Indices of `sizes` in even groups, the same number for each process; group i is process i % processes's.

    Only a single example may exceed `max_tokens`. Groups are empty when there are too few examples.
    In a group the longest come first, so that the short ones are neighbours and can share a call of attention.
    If `is_padded`, rows of like length go together, and each counts as long as its group's longest.
    """
    longest_first = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    if is_padded:
        runs: list[list[int]] = []
        for index in longest_first:
            if not runs or (len(runs[-1]) + 1) * sizes[runs[-1][0]] > max_tokens:
                runs.append([])
            runs[-1].append(index)
        while len(runs) % processes:  # a process that is left without a group takes half of the largest
            largest = max(runs, key=len)
            runs.append([largest.pop() for _ in range(len(largest) // 2)])
        return runs
    rounds = max(1, math.ceil(sum(min(size, max_tokens) for size in sizes) / (max_tokens * processes)))
    while True:
        groups: list[list[int]] = [[] for _ in range(rounds * processes)]
        loads = [(0, number) for number in range(len(groups))]
        for index in longest_first:
            load, number = loads[0]
            groups[number].append(index)
            heapq.heapreplace(loads, (load + sizes[index], number))
        if all(load <= max_tokens or len(groups[number]) == 1 for load, number in loads):
            return groups
        rounds += max(1, rounds // 16)
