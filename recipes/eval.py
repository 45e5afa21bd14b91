"""Measure one model or several, and write results.json and a report."""

from collections.abc import Sequence
from pathlib import Path

import datasets
from rich.console import Console
from rich.text import Text

from inkgpt.modeling.kernels.cpu.allocator import keep_freed_memory
from inkgpt.modeling.kernels.hardware import use_all_cores
from inkgpt.recipes.command_line import command, parse_arguments
from inkgpt.recipes.evaluation.arguments import EvalArguments
from inkgpt.recipes.evaluation.report import write_report
from inkgpt.recipes.evaluation.results import REPORT, RESULTS
from inkgpt.recipes.evaluation.run import evaluate_models
from inkgpt.recipes.evaluation.tables import console_table
from inkgpt.recipes.publishing.card_results import cards_of, write_card_results


@command
def main(argv: Sequence[str] | None = None) -> None:
    (args,) = parse_arguments(EvalArguments, argv=argv)
    cards = cards_of(args.models()) if args.update_model_card else {}
    use_all_cores()
    keep_freed_memory()
    datasets.disable_progress_bars()  # the harness maps a task's rows anew each time that it looks at them
    results = evaluate_models(args)
    folder, console = Path(args.output_dir).expanduser(), Console()
    write_report(results, folder / REPORT)
    for name, card in cards.items():
        figures = results.models[name].figures()
        write_card_results(card, figures, {task: results.data_of(task) for task in figures})
    console.print(console_table(results))
    console.print(Text(f"The figures are in {folder / RESULTS}, and the report is {folder / REPORT}."), soft_wrap=True)


if __name__ == "__main__":
    main()
