"""One HTML file that needs no network and runs no script. Text from models and data is escaped by the template."""

import base64
import io
import math
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, StrictUndefined
from matplotlib.image import imsave
from numpy.typing import NDArray

from inkgpt import __version__
from inkgpt.modeling.inference.engine import Prompt
from inkgpt.recipes.evaluation.results import Results
from inkgpt.recipes.evaluation.tables import lines_by_task, number

REPLIES_SHOWN = 12
CHARACTERS_SHOWN = 1200
RADAR_RADIUS = 120
COLOURS = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#666666",
)  # told apart by the colour-blind


def write_report(results: Results, path: Path) -> None:
    environment = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=StrictUndefined)
    environment.filters |= {"number": number, "heat_map": heat_map, "mosaic": mosaic}
    template = environment.from_string(files(__package__).joinpath("report.jinja").read_text(encoding="utf-8"))
    page = template.render(
        results=results,
        models=results.models,
        colours={name: COLOURS[index % len(COLOURS)] for index, name in enumerate(results.models)},
        tables=lines_by_task(results),
        radar=radar(results),
        replies=replies_side_by_side(results),
        version=__version__,
    )
    path.write_text(page, encoding="utf-8", errors="replace")


def radar(results: Results) -> dict[str, Any] | None:
    """The points of an SVG around (0, 0), or None with too few abilities to enclose an area."""
    axes = [
        (task, ability)
        for task, found in next(iter(results.models.values())).outcomes.items()
        for ability in found.abilities
    ]
    if len(axes) < 3:
        return None

    def point(axis: int, share: float) -> tuple[float, float]:
        angle, reach = 2 * math.pi * axis / len(axes), share * RADAR_RADIUS
        return round(reach * math.sin(angle), 1), round(-reach * math.cos(angle), 1)

    def polygon(shares: list[float]) -> str:
        return " ".join("{},{}".format(*point(axis, share)) for axis, share in enumerate(shares))

    names = [ability for _, ability in axes]
    labels = [
        f"{ability} ({task.partition(':')[2] or task})" if names.count(ability) > 1 else ability
        for task, ability in axes
    ]
    return {
        "rings": [polygon([share] * len(axes)) for share in (0.25, 0.5, 0.75, 1)],
        "spokes": [(label, point(axis, 1), point(axis, 1.1)) for axis, label in enumerate(labels)],
        "shapes": {
            name: polygon([model.outcomes[task].abilities[ability] for task, ability in axes])
            for name, model in results.models.items()
        },
    }


def replies_side_by_side(results: Results) -> dict[str, list[list[str]]]:
    """For each task, rows of a prompt and every model's reply, spread evenly over the data."""
    tables = {}
    for task in (task for task in results.tasks if task.prompts):
        columns = [
            list(map(prompt_text, task.prompts)),
            *(model.outcomes[task.name].replies for model in results.models.values()),
        ]
        rows = list(zip(*columns, strict=True))[:: max(1, len(task.prompts) // REPLIES_SHOWN)][:REPLIES_SHOWN]
        tables[task.name] = [[shortened(cell.strip()) for cell in row] for row in rows]
    return tables


def prompt_text(prompt: Prompt) -> str:
    if isinstance(prompt, str):
        return prompt
    return (
        prompt[0]["content"] if len(prompt) == 1 else "\n".join(f"{turn['role']}: {turn['content']}" for turn in prompt)
    )


def shortened(text: str) -> str:
    half = CHARACTERS_SHOWN // 2
    return text if len(text) <= CHARACTERS_SHOWN else f"{text[:half]} […] {text[-half:]}"


def heat_map(weights: NDArray[Any]) -> str:
    """A PNG of one pixel a weight, as a data address. The square root lets faint attention show."""
    image = io.BytesIO()
    imsave(image, np.sqrt(weights), vmin=0, vmax=1, cmap="Blues", format="png")
    return f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"


def mosaic(attention: NDArray[Any]) -> NDArray[Any]:
    """[layers, heads, queries, keys] as one picture: a row of maps for each layer, with clear gaps between."""
    framed = np.pad(attention, ((0, 0), (0, 0), (0, 1), (0, 1)), constant_values=np.nan)
    return framed.transpose(0, 2, 1, 3).reshape(len(framed) * framed.shape[2], -1)
