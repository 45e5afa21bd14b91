"""Each prompting strategy's accuracy and cost on a sample of GSM8K."""

import argparse
import json
import operator
import time
from dataclasses import asdict
from pathlib import Path
from random import Random
from typing import Literal

from inkgpt.modeling.loading import DEFAULT_CHAT_MODEL
from inkgpt.recipes.assistant.models import Usage, open_model
from inkgpt.recipes.assistant.strategies import BestOfN, ChainOfThought, FewShot, SelfConsistency, Strategy, ZeroShot
from inkgpt.recipes.assistant.strategy_arguments import load_reward, read_examples
from inkgpt.recipes.assistant.tools import UseTools
from inkgpt.recipes.assistant.tree_of_thoughts import TreeOfThoughts
from inkgpt.recipes.training.checkable import last_number


def calculate(a: float, operation: Literal["+", "-", "*", "/"], b: float) -> float:
    """Do one step of arithmetic."""
    return {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}[operation](a, b)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--test", type=Path, required=True, help="GSM8K's test.jsonl")
    parser.add_argument("--train", required=True, help="its training rows, for the few-shot examples")
    parser.add_argument("--model", default=DEFAULT_CHAT_MODEL, help="or MODEL@URL")
    parser.add_argument("--reward_model", help="for best of n")
    parser.add_argument("--questions", type=int, default=20)
    parser.add_argument("--only", nargs="*", help="names of strategies")
    args = parser.parse_args()
    rows = Random(0).sample([json.loads(line) for line in args.test.read_bytes().splitlines()], args.questions)
    strategies: dict[str, Strategy] = {
        "zero_shot": ZeroShot(),
        "few_shot": FewShot(read_examples([args.train], 4)),
        "chain_of_thought": ChainOfThought(),
        "tools": UseTools([calculate], max_calls=4),
        "self_consistency": SelfConsistency(samples=4),
        "tree_of_thoughts": TreeOfThoughts(breadth=2, proposals=2, depth=3, budget=10),
    }
    if args.reward_model:
        strategies["best_of_n"] = BestOfN(load_reward(args.reward_model), samples=4)
    model = open_model(args.model, compile=False)
    for name in args.only or strategies:
        model.usage, started = Usage(), time.process_time()
        answers = strategies[name].answer(model, [row["question"] for row in rows], max_new_tokens=200, seed=0)
        right = sum(last_number(one.text) == last_number(row["answer"]) for one, row in zip(answers, rows, strict=True))
        costs = asdict(model.usage) | {"CPU seconds": time.process_time() - started}
        costs["steps"] = sum(len(answer.trace) for answer in answers)
        each = {what: round(total / len(rows), 1) for what, total in costs.items()}
        print(json.dumps({"strategy": name, "right": right, "of": len(rows), "a question": each}), flush=True)


if __name__ == "__main__":
    main()
