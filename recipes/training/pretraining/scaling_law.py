"""Loss as a function of a model's size and its training tokens, in the form of Hoffmann et al. (2022)."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from inkgpt.modeling import InkGPTConfig
from inkgpt.modeling.presets import of_depth

DEEPEST = 128
EXPONENTS = np.arange(0.05, 1.001, 0.01)
OPERATIONS_PER_WEIGHT = 6  # for each token, forward and backward


@dataclass
class Rung:
    """A run that was made, or is advised."""

    depth: int
    parameters: int
    tokens: int
    loss: float

    @property
    def operations(self) -> int:
        return OPERATIONS_PER_WEIGHT * self.parameters * self.tokens


def parameters_at(depth: int, vocab_size: int) -> int:
    """In the matrices of the blocks and the head."""
    config = InkGPTConfig(**of_depth(depth))
    attention = 2 * (config.num_attention_heads + config.num_key_value_heads) * config.head_dim
    return config.hidden_size * (depth * (attention + 3 * config.intermediate_size) + vocab_size)


@dataclass
class ScalingLaw:
    """loss = floor + size_cost / parameters^size_exponent + data_cost / tokens^data_exponent"""

    floor: float
    size_cost: float
    size_exponent: float
    data_cost: float
    data_exponent: float

    @classmethod
    def fit(cls, rungs: Sequence[Rung]) -> "ScalingLaw":
        """Given the exponents, the rest is linear least squares. So try them all: no start can be a bad one."""
        sizes, tokens, losses = np.array([(rung.parameters, rung.tokens, rung.loss) for rung in rungs], float).T
        fits = []
        for alpha, beta, has_floor in product(EXPONENTS, EXPONENTS, (1.0, 0.0)):
            terms = np.stack((np.full_like(sizes, has_floor), sizes**-alpha, tokens**-beta), axis=1)
            floor, size_cost, data_cost = factors = np.linalg.lstsq(terms, losses)[0]
            error = np.square(terms @ factors - losses).mean()
            if floor >= 0 and size_cost > 0 and data_cost > 0 and error < losses.var():
                fits.append((error, *map(float, (floor, size_cost, alpha, data_cost, beta))))
        # A size cost near 0 can stand in for the floor, and would pass even where larger models do worse.
        slopes = np.linalg.lstsq(np.log(np.stack((sizes, tokens, np.full_like(sizes, np.e)), axis=1)), losses)[0][:2]
        if not fits or slopes.max() >= 0:
            raise ValueError(
                "the loss does not fall with both size and tokens, so no law fits: give more text or larger --tokens"
            )
        return cls(*min(fits)[1:])

    def __str__(self) -> str:
        size = f"{self.size_cost:.4g} / parameters^{self.size_exponent:.2f}"
        return f"loss = {self.floor:.3f} + {size} + {self.data_cost:.4g} / tokens^{self.data_exponent:.2f}"

    def loss(self, parameters: Any, tokens: Any) -> Any:
        return (
            self.floor + self.size_cost / parameters**self.size_exponent + self.data_cost / tokens**self.data_exponent
        )

    def best_for(self, operations: float, vocab_size: int) -> Rung:
        """The depth with the lowest loss for this much arithmetic."""
        sizes = {depth: parameters_at(depth, vocab_size) for depth in range(1, DEEPEST + 1)}
        tokens = {depth: max(1, round(operations / OPERATIONS_PER_WEIGHT / size)) for depth, size in sizes.items()}
        choices = (Rung(depth, size, tokens[depth], self.loss(size, tokens[depth])) for depth, size in sizes.items())
        return min(choices, key=lambda rung: rung.loss)


def plot_law(law: ScalingLaw, fitted: Sequence[Rung], checks: Sequence[Rung], path: Path) -> None:
    rungs = [*fitted, *checks]
    tokens = np.geomspace(0.8 * min(rung.tokens for rung in rungs), 1.25 * max(rung.tokens for rung in rungs))
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for depth, size in {rung.depth: rung.parameters for rung in rungs}.items():
        own = [rung for rung in rungs if rung.depth == depth]
        is_check = own[0] in checks
        label = f"depth {depth}, {size / 1e6:.2g}M parameters" + ", not fitted" * is_check
        (line,) = axes.plot(tokens / 1e6, law.loss(size, tokens), "--" if is_check else "-", label=label)
        points = [rung.tokens / 1e6 for rung in own], [rung.loss for rung in own]
        axes.plot(*points, "*" if is_check else "o", color=line.get_color(), markersize=12 if is_check else 6)
    axes.set(xscale="log", xlabel="training tokens, millions", ylabel="held-out loss", title="Runs and the fitted law")
    marks = sorted({float(f"{rung.tokens / 1e6:.2g}") for rung in rungs})
    axes.set_xticks(marks, [f"{mark:g}" for mark in marks])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
