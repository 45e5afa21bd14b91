"""Learning curves, from the trainer_state.json of finished runs."""

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from inkgpt.recipes.training.checkpoint import STATE, read_json

Panel = tuple[Path, str, str]  # a run's folder, the logged figure, and a title


def plot_curves(panels: Sequence[Panel], path: Path) -> None:
    logged = [(read_json(folder / STATE)["log_history"], name, title) for folder, name, title in panels]
    draw_curves(logged, columns=len(panels)).savefig(path, dpi=120)


def draw_curves(panels: Sequence[tuple[list[dict[str, float]], str, str]], columns: int) -> Figure:
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(3.4 * columns, 3.2 * rows), layout="constrained")
    for place, (history, name, title) in enumerate(panels, start=1):
        axes = figure.add_subplot(rows, columns, place)
        for key, label, style in ((name, "training batches", "-"), (f"eval_{name}", "held out", "o--")):
            points = [(entry["step"], entry[key]) for entry in history if key in entry]
            axes.plot([step for step, _ in points], [value for _, value in points], style, label=label)
        axes.set(title=title, xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False)
    return figure
