"""The figures as rows of text, for the terminal and for the report."""

import math
from dataclasses import dataclass

from rich.table import Table
from rich.text import Text

from inkgpt.recipes.evaluation.estimates import Estimate
from inkgpt.recipes.evaluation.results import Results


@dataclass
class Cell:
    value: str = ""
    interval: str = ""
    is_best: bool = False


@dataclass
class Line:
    metric: str
    higher_is_better: bool | None
    samples: str
    cells: list[Cell]  # one for each model


def number(value: float) -> str:
    if math.isinf(value):
        return "∞" if value > 0 else "-∞"
    size = abs(value)
    return (
        f"{value:.3f}"
        if size < 10
        else f"{value:.2f}"
        if size < 1000
        else f"{value:,.0f}"
        if size < 1e7
        else f"{value:.2e}"
    )


def lines_by_task(results: Results) -> dict[str, list[Line]]:
    models = [model.figures() for model in results.models.values()]
    return {
        task: [
            line(metric, [figures[task].get(metric) for figures in models])
            for metric in dict.fromkeys(metric for figures in reversed(models) for metric in figures[task])
        ]
        for task in models[0]
    }


def line(metric: str, row: list[Estimate | None]) -> Line:
    found = [estimate for estimate in row if estimate]
    # Each tokenizer cuts a text into its own number of tokens, so figures for each token cannot be ranked.
    samples = [f"{estimate.samples:,}" for estimate in found]
    samples = samples[:1] if len(set(samples)) == 1 else samples
    can_rank = len(samples) == 1 or metric == "bits_per_byte"

    def cell(estimate: Estimate) -> Cell:
        low, high = estimate.low, estimate.high
        interval = "no interval" if low is None or high is None else f"{number(low)} to {number(high)}"
        rivals = [rival for rival in found if rival is not estimate]
        return Cell(
            number(estimate.value),
            interval,
            can_rank and bool(rivals) and all(beats(estimate, rival) for rival in rivals),
        )

    return Line(
        metric, found[0].higher_is_better, " / ".join(samples), [cell(item) if item else Cell() for item in row]
    )


def beats(one: Estimate, other: Estimate) -> bool:
    """Only where the two intervals do not meet."""
    lower, upper = (other, one) if one.higher_is_better else (one, other)
    if one.higher_is_better is None or lower.high is None or upper.low is None:
        return False
    return lower.high < upper.low


def console_table(results: Results) -> Table:
    table = Table(caption="95% intervals in brackets")
    for heading in ("Task", "Metric", *results.models, "Samples"):
        table.add_column(Text(heading), overflow="fold")
    for task, lines in lines_by_task(results).items():
        for index, found in enumerate(lines):
            cells = [
                Text.assemble(cell.value, (f" ({cell.interval})" if cell.value else "", "dim")) for cell in found.cells
            ]
            table.add_row(Text("" if index else task), Text(found.metric), *cells, found.samples)
        table.add_section()
    return table
