"""The whole way on the bundled samples: SFT, a reward model and PPO, then a report on all three models."""

import gc
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from inkgpt.modeling.inference import Engine
from inkgpt.modeling.loading import DEFAULT_BASE
from inkgpt.recipes import ppo, reward, sft
from inkgpt.recipes.command_line import command, flag, parse_arguments
from inkgpt.recipes.data import DataArguments, load_splits
from inkgpt.recipes.evaluation.arguments import EvalArguments
from inkgpt.recipes.evaluation.curves import plot_curves
from inkgpt.recipes.evaluation.report import replies_side_by_side, write_report
from inkgpt.recipes.evaluation.results import REPORT
from inkgpt.recipes.evaluation.run import evaluate_models
from inkgpt.recipes.evaluation.tables import console_table
from inkgpt.recipes.training.checkpoint import read_json

CONFIGS = Path(__file__).parent / "configs" / "demo"
REPLIES_SHOWN = 8
REPLY_TOKENS = 48
HEADLINES = (
    ("sft", "loss", "SFT: loss"),
    ("reward", "accuracy", "Reward model: accuracy"),
    ("ppo", "reward", "PPO: reward"),
    ("ppo", "kl", "PPO: KL from SFT, nats a reply"),
    ("ppo", "stop_rate", "PPO: replies that stop by themselves"),
)


@dataclass
class DemoArguments:
    model_name_or_path: str = flag(DEFAULT_BASE, "the base model")
    output_dir: str = flag("runs/demo", "gets sft/, reward/, ppo/, eval/ and curves.png")
    max_steps: int | None = flag(None, "cut every stage short")


@command
def main(argv: Sequence[str] | None = None) -> None:
    (args,) = parse_arguments(DemoArguments, argv=argv)
    folder, console = Path(args.output_dir), Console()
    stages = {
        "sft": (sft, [f"--model_name_or_path={args.model_name_or_path}"]),
        "reward": (reward, [f"--model_name_or_path={folder / 'sft'}"]),
        "ppo": (ppo, [f"--model_name_or_path={folder / 'sft'}", f"--reward_model_name_or_path={folder / 'reward'}"]),
    }
    for name, (recipe, flags) in stages.items():
        console.rule(name)
        budget = [f"--max_steps={args.max_steps}"] if args.max_steps else []
        recipe.main([f"--config={CONFIGS / name}.yaml", f"--output_dir={folder / name}", *flags, *budget])
        gc.collect()  # a trainer holds its models in reference cycles

    console.rule("eval")
    models = {"Base": args.model_name_or_path, "After SFT": str(folder / "sft"), "After PPO": str(folder / "ppo")}
    results = evaluate_models(
        EvalArguments(
            model_name_or_path=list(models.values()),
            names=list(models),
            tasks=["win_rate", "preference", "perplexity"],
            reward_model_name_or_path=str(folder / "reward"),
            max_samples=2 * args.max_steps if args.max_steps else None,
            max_new_tokens=REPLY_TOKENS,
            output_dir=str(folder / "eval"),
        )
    )
    write_report(results, folder / "eval" / REPORT)
    plot_curves([(folder / stage, name, title) for stage, name, title in HEADLINES[:4]], folder / "curves.png")
    replies = side_by_side(models, replies_side_by_side(results)["win_rate"][:REPLIES_SHOWN])
    console.print(replies, results_table(folder), console_table(results))
    ending = f"The chat model is in {folder / 'ppo'}, and the curves are in {folder / 'curves.png'}."
    console.print(Text(f"{ending}\nThe report is {folder / 'eval' / REPORT}"), soft_wrap=True)


def replies_table(models: dict[str, str | Path]) -> Table:
    """For a pipeline that writes no report."""
    held_out = load_splits(DataArguments(), "prompt").eval or []
    prompts = [record["prompt"] for record in held_out if len(record["prompt"]) == 1][:REPLIES_SHOWN]
    questions = [prompt[0]["content"] for prompt in prompts]
    columns = [questions]
    for model in models.values():
        engine = Engine(model)
        asked = prompts if engine.tokenizer.chat_template else questions
        columns.append(engine.generate(asked, max_new_tokens=REPLY_TOKENS, do_sample=False))
    return side_by_side(models, zip(*columns, strict=True))


def side_by_side(names: Iterable[str], rows: Iterable[Sequence[str]]) -> Table:
    table = Table("Prompt", *names, title="Greedy replies to prompts not trained on", show_lines=True)
    for row in rows:
        table.add_row(*(Text(" ".join(cell.split()), overflow="fold") for cell in row))  # as text, never as markup
    return table


def results_table(folder: Path) -> Table:
    table = Table("On prompts not trained on", "Before", "After")
    for stage, name, title in HEADLINES:
        results = read_json(folder / stage / "all_results.json")
        table.add_row(title, f"{results[f'start_eval_{name}']:.2f}", f"{results[f'eval_{name}']:.2f}")
    return table


if __name__ == "__main__":
    main()
