"""progress.html: an RL run's curves, and its held-out replies over time. It stays out of every push."""

from base64 import b64encode
from importlib.resources import files
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, StrictUndefined

from inkgpt.recipes.evaluation.curves import draw_curves

CURVES = {
    "reward": "Reward",
    "kl": "KL from the reference, nats a reply",
    "length": "Tokens a reply",
    "diversity": "Share of distinct token pairs",
    "clip_fraction": "Clipped share of tokens",
    "explained_variance": "The critic's explained variance",
    "tied_groups": "Prompts whose replies all tied",
    "kl_coef": "Weight of the KL penalty",
    "stop_rate": "Replies that stop by themselves",
}
MOST_ROUNDS_SHOWN = 12


def write_progress_page(folder: Path, recipe: str, history: list[dict[str, float]], carried: dict[str, Any]) -> None:
    panels = [(history, name, title) for name, title in CURVES.items() if any(name in entry for entry in history)]
    image = BytesIO()
    if panels:
        draw_curves(panels, columns=4).savefig(image, format="png", dpi=110)
    best, replies = carried.get("best", {}).get("step"), carried.get("replies", {})
    steps = [*map(int, replies)]
    spaced = {steps[round(place)] for place in np.linspace(0, len(steps) - 1, min(len(steps), MOST_ROUNDS_SHOWN))}
    template = files(__package__).joinpath("progress_page.jinja").read_text(encoding="utf-8")
    page = Environment(autoescape=True, undefined=StrictUndefined).from_string(template)
    text = page.render(
        recipe=recipe.upper(),
        curves=b64encode(image.getvalue()).decode(),
        replies={step: replies[str(step)] for step in steps if step in spaced or step == best},
        best=best,
        stopped=carried["stopped"],
        warnings=carried.get("warned", []),
    )
    (folder / "progress.html").write_text(text, encoding="utf-8")
