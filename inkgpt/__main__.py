"""`inkgpt NAME ...` runs the script recipes/NAME.py."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from inkgpt import __version__

COMMANDS = {
    "prepare_corpus": "clean, filter, deduplicate and mix text for pretraining",
    "train_tokenizer": "train a BPE tokenizer on your text",
    "pretrain": "train a base model on plain text, or continue one",
    "scaling": "fit a scaling law, to choose a size and an amount of data",
    "sft": "teach a model to answer, from conversations",
    "reward": "train a reward model on preference pairs",
    "ppo": "improve a model against a reward model",
    "dpo": "improve a model on preference pairs, with no reward model",
    "grpo": "improve a model by comparing its replies to each prompt",
    "constitutional": "make training data from principles, by critique and revision",
    "classify": "fine-tune a classifier on labelled texts or text pairs",
    "eval": "measure models, and write a report",
    "baselines": "compare the GPT with the classic language models",
    "generate": "answer or continue prompts",
    "chat": "talk with a model, in the terminal or on a page",
    "serve": "serve a model through OpenAI's API",
    "convert": "import a GPT-1, GPT-2, Llama, Qwen2 or Qwen3 checkpoint",
    "export": "write a model as its stock transformers class, or as GGUF",
    "push": "publish a model folder on the Hugging Face Hub",
    "demo": "run SFT, reward modelling and PPO on the bundled samples",
    "scratch": "go from plain text to a chat model: tokenizer, pretraining, SFT, reward, PPO",
}


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="inkgpt", epilog="`inkgpt COMMAND --help` lists a command's flags.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(argv[:1] or ["--help"]).command
    import_module(f"inkgpt.recipes.{command}").main(argv[1:])


if __name__ == "__main__":
    main()
