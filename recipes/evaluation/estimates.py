"""A figure with its 95% interval and the size of its sample."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

RESAMPLES = 1000
Z = 1.959964  # 95% of a normal distribution lies within this many deviations


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float | None  # None where the sample is too small to resample
    high: float | None
    samples: int
    higher_is_better: bool | None = None  # None: neither way is better

    def transformed(self, rising: Callable[[float], float]) -> "Estimate":
        low, high = (None if bound is None else rising(bound) for bound in (self.low, self.high))
        return replace(self, value=rising(self.value), low=low, high=high)


def proportion(hits: float, total: int, higher_is_better: bool | None = None) -> Estimate:
    """With Wilson's interval, which stays honest at 0 of 10 and at 10 of 10."""
    centre = (hits + Z**2 / 2) / (total + Z**2)
    reach = Z * math.sqrt(hits * (total - hits) / total + Z**2 / 4) / (total + Z**2)
    return Estimate(hits / total, max(0.0, centre - reach), min(1.0, centre + reach), total, higher_is_better)


def mean(values: Sequence[float], higher_is_better: bool | None = None) -> Estimate:
    if set(values) <= {0, 1}:
        return proportion(float(sum(values)), len(values), higher_is_better)
    return bootstrap(np.array(values), np.mean, higher_is_better)


def bootstrap(
    units: NDArray[Any],
    statistic: Callable[[Any], float],
    higher_is_better: bool | None = None,
    resamples: int = RESAMPLES,
) -> Estimate:
    """`statistic(units)`, with the percentiles of its values on rows of `units` drawn with replacement."""
    value, count = float(statistic(units)), len(units)
    if count < 2:
        return Estimate(value, None, None, count, higher_is_better)
    random = np.random.default_rng(0)
    draws = [statistic(units[random.integers(count, size=count)]) for _ in range(resamples)]
    low, high = np.percentile(draws, [2.5, 97.5], method="nearest").tolist()
    return Estimate(value, min(low, value), max(high, value), count, higher_is_better)


def weighted(parts: Sequence[Estimate], weights: Sequence[float]) -> Estimate:
    """The weighted mean of independent estimates, whose errors add in quadrature."""
    shares = np.array(weights) / sum(weights)
    values, lows, highs = np.array([(part.value, part.low, part.high) for part in parts], dtype=float).T
    value, samples = float(shares @ values), sum(part.samples for part in parts)
    below, above = (float(np.linalg.norm(shares * (bounds - values))) for bounds in (lows, highs))
    low, high = (None, None) if math.isnan(below) else (value - below, value + above)
    return Estimate(value, low, high, samples, parts[0].higher_is_better)
