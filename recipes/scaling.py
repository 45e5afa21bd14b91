"""Train a ladder of small models, fit a scaling law, and say what size and how much data suit a budget."""

import gc
import json
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import pairwise, product
from pathlib import Path

from inkgpt.recipes import pretrain
from inkgpt.recipes.command_line import as_flags, command, flag, is_first_process, parse_arguments
from inkgpt.recipes.training.checkpoint import read_json
from inkgpt.recipes.training.pretraining.arguments import CorpusArguments
from inkgpt.recipes.training.pretraining.scaling_law import Rung, ScalingLaw, parameters_at, plot_law

logger = logging.getLogger("inkgpt.recipes.scaling")  # __name__ is "__main__" under a launcher


@dataclass
class ScalingArguments:
    tokenizer_name_or_path: str = flag("runs/train_tokenizer", "one for all the models, so that their losses compare")
    output_dir: str = flag("runs/scaling", "gets a folder for each run, results.json and scaling.png")
    depths: list[int] = field(default_factory=lambda: [1, 2, 3], metadata={"help": "the sizes to fit on"})
    tokens: list[float] = field(default_factory=lambda: [2e5, 4e5, 8e5], metadata={"help": "each size's budgets"})
    check_depth: int | None = flag(None, "a larger model to test the law on; left out, the next size; 0 for none")
    check_tokens: float | None = flag(None, "its budget; left out, the largest of --tokens")
    budget_flops: list[float] | None = flag(None, "budgets to advise on; left out, 3 and 10 times the largest run")
    pretrain_config: str | None = flag(None, "a YAML file of other `pretrain` flags, for every run")

    def __post_init__(self) -> None:
        self.depths, self.tokens = sorted(set(self.depths)), sorted(set(self.tokens))
        if min(len(self.depths), len(self.tokens)) < 3:
            raise ValueError("a curve takes at least three different --depths and three different --tokens")
        amounts = [*self.depths, *self.tokens, *(self.budget_flops or []), self.check_tokens or 1]
        if not all(0 < amount < math.inf for amount in amounts):
            raise ValueError("--depths, --tokens, --check_tokens and --budget_flops must be above 0")
        self.check_depth = self.depths[-1] + 1 if self.check_depth is None else self.check_depth
        if self.check_depth and self.check_depth <= self.depths[-1]:
            raise ValueError("--check_depth must be larger than all --depths")


@command
def main(argv: Sequence[str] | None = None) -> None:
    data, args = parse_arguments(CorpusArguments, ScalingArguments, argv=argv)
    ladder = list(product(args.depths, args.tokens))
    extra = [(args.check_depth, args.check_tokens or args.tokens[-1])] if args.check_depth else []
    rungs: list[Rung] = []
    for depth, tokens in ladder + extra:
        folder = train(data, args, depth, tokens)
        if is_first_process():
            vocab_size = read_json(folder / "config.json")["vocab_size"]
            rungs.append(read_rung(folder, depth, parameters_at(depth, vocab_size)))
        if len({(rung.depth, rung.tokens) for rung in rungs}) < len(rungs):
            raise ValueError("some of --tokens round to the same number of steps; give larger budgets, further apart")
    if not is_first_process():
        return

    fitted, checks = rungs[: len(ladder)], rungs[len(ladder) :]
    law = ScalingLaw.fit(fitted)
    largest = max(rung.operations for rung in fitted)
    advice = [law.best_for(budget, vocab_size) for budget in args.budget_flops or (3 * largest, 10 * largest)]

    print(f"\n{law}\n\n| depth | parameters | tokens | loss | law | error |\n" + "|---" * 6 + "|")
    for rung in rungs:
        predicted = law.loss(rung.parameters, rung.tokens)
        cells = f"{rung.parameters:,} | {rung.tokens:,} | {rung.loss:.3f} | {predicted:.3f}"
        print(f"| {rung.depth}{', not fitted' * (rung in checks)} | {cells} | {predicted / rung.loss - 1:+.1%} |")
    for best in advice:
        print(
            f"\nFor {best.operations:.1e} FLOPs, {best.operations / largest:,.0f} times the largest fitted run: "
            f"--depth {best.depth} ({best.parameters:,} parameters) and --max_tokens {best.tokens:.1e} of text "
            f"that does not repeat, for a loss of about {best.loss:.2f}."
        )
    if cautions := list(size_reversals(dict(zip(ladder + extra, rungs, strict=True)))):
        print(f"\nCaution: {'; '.join(cautions)}. So the advice on size is weak: give larger --tokens.")
    groups = {"fitted": fitted, "checks": checks, "advice": advice}
    results = {"law": asdict(law), "cautions": cautions} | {name: [*map(asdict, own)] for name, own in groups.items()}
    Path(args.output_dir, "results.json").write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
    plot_law(law, fitted, checks, Path(args.output_dir, "scaling.png"))
    logger.info("results.json and scaling.png are in %s.", args.output_dir)


def train(data: CorpusArguments, args: ScalingArguments, depth: int, tokens: float) -> Path:
    """A finished run is not made again, so the ladder resumes and can be extended."""
    folder = Path(args.output_dir, f"depth-{depth}-tokens-{tokens:.0f}")
    logger.info("\nDepth %d, %s tokens:", depth, f"{tokens:,.0f}")
    own = {"depth": depth, "max_tokens": tokens, "tokenizer_name_or_path": args.tokenizer_name_or_path}
    quiet = {"eval_strategy": "steps", "eval_steps": 10**9, "eval_on_start": False, "num_samples": 0}
    places = {"config": args.pretrain_config, "output_dir": folder}
    pretrain.main(as_flags(asdict(data) | own | quiet | {"logging_steps": 0.25} | places))
    gc.collect()  # a trainer holds its model in reference cycles
    if is_first_process() and "eval_loss" not in read_json(folder / "all_results.json"):
        raise ValueError("no text was held out, so there is no loss to fit: give more, or raise --eval_fraction")
    return folder


def size_reversals(rungs: dict[tuple[int, float], Rung]) -> Iterator[str]:
    """The law always has loss fall with size, so it can be fitted to runs that do not bear it out."""
    for budget in sorted({tokens for _, tokens in rungs}):
        for small, large in pairwise(rung for (_, tokens), rung in rungs.items() if tokens == budget):
            if large.loss >= small.loss:
                yield f"at {budget:,.0f} tokens, depth {large.depth} is no better than depth {small.depth}"


def read_rung(folder: Path, depth: int, parameters: int) -> Rung:
    results = read_json(folder / "all_results.json")
    if results["train_epoch"] > 1:
        logger.warning("%s read its text %.1f times, which the law does not allow for.", folder, results["train_epoch"])
    return Rung(depth, parameters, results["train_tokens"], results["eval_loss"])


if __name__ == "__main__":
    main()
