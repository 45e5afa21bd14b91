"""Does alignment work? PPO, GRPO and DPO at their defaults teach distilgpt2 to be positive, and a stranger judges."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import torch
from matplotlib.figure import Figure
from movies import POLICY, Judge, data_flags, online_flags, prepare

Point = dict[str, float]
COLUMNS = {"steps": "d", "seconds": ".0f", "positive": ".1%", "reward": ".2f", "kl": ".1f", "distinct_bigrams": ".3f"}
BUDGETS = {"ppo": [60, 180], "grpo": [20, 40], "dpo": [225]}


def train(recipe: str, flags: list[str], folder: Path) -> float:
    """Seconds for the whole command. A longer budget continues the run in `folder`."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "inkgpt", recipe, *flags, f"--output_dir={folder}", "--disable_tqdm=true"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def show(name: str, point: Point) -> None:
    print(
        f"| {name} | " + " | ".join(format(point[column], style) for column, style in COLUMNS.items()) + " |",
        flush=True,
    )


def plot(start: Point, runs: dict[str, list[Point]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    titles = {"reward": "Reward model's score", "positive": "Share that the unseen judge calls positive"}
    for axes, (column, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for name, points in runs.items():
            axes.plot(
                *zip(*((point["kl"], point[column]) for point in [start, *points]), strict=True), "o-", label=name
            )
        axes.set(title=title, xlabel="KL from distilgpt2, nats a reply")
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", type=Path, required=True, help="holds the two files of movie sentences")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/sentiment"))
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=[1, 2], help="PPO runs with each, the others with the first"
    )
    for recipe, steps in BUDGETS.items():
        parser.add_argument(f"--{recipe}", type=int, nargs="*", default=steps, help="steps at which to judge it")
    args = parser.parse_args()

    folder = prepare(args.data_dir, args.output_dir)
    judge, record = Judge(folder), folder / "judged.json"
    accuracy = json.loads((folder / "reward" / "all_results.json").read_text())["eval_accuracy"]
    print(
        f"{judge.device}, {torch.get_num_threads()} threads, {judge.dtype}. Reward model's accuracy: {accuracy:.1%}\n"
    )
    print(f"| run | {' | '.join(COLUMNS)} |\n" + "|---" * (1 + len(COLUMNS)) + "|")
    runs = json.loads(record.read_text()) if record.exists() else {}  # so that a longer budget adds to the curves
    start = runs.pop("start", None) or judge(POLICY) | {"steps": 0, "seconds": 0}
    show("distilgpt2", start)
    for recipe in BUDGETS:
        for seed in args.seeds if recipe == "ppo" else args.seeds[:1]:
            name, output_dir = f"{recipe.upper()}, seed {seed}", folder / f"{recipe}-{seed}"
            flags = [*data_flags(folder, "pairs"), f"--seed={seed}"] if recipe == "dpo" else online_flags(folder, seed)
            points = runs.setdefault(name, [])
            for steps in sorted(set(getattr(args, recipe)) - {point["steps"] for point in points}):
                seconds = train(recipe, [*flags, f"--max_steps={steps}"], output_dir)
                seconds += points[-1]["seconds"] if points else 0
                points.append(judge(output_dir) | {"steps": steps, "seconds": seconds})
                record.write_text(json.dumps(runs | {"start": start}))
            for point in points:
                show(name, point)
    plot(start, {name: points for name, points in runs.items() if points}, folder / "reward-against-kl.png")


if __name__ == "__main__":
    main()
