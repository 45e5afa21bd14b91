"""Kill runs with SIGKILL at random moments, and check that each resumes to the weights of an unbroken run.

python benchmarks/soak.py --kills 30
"""

import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from itertools import product
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch
from safetensors.torch import load_file
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

from inkgpt.modeling import InkGPTForCausalLM
from inkgpt.modeling.presets import preset
from inkgpt.recipes.command_line import command, parse_arguments
from inkgpt.recipes.training import checkpoint

RECIPES = ("sft", "reward", "ppo")  # PPO is judged by the reward model trained before it
STEPS = 6
AIMS = ("anywhere", "anywhere", "checkpoint", "checkpoint", "final model")
WRITE_SECONDS = 0.015  # about what a tiny model's files take


@dataclass
class SoakArguments:
    kills: int = 30
    seed: int = 0


def save_base(folder: Path) -> None:
    bytes_only = ByteLevelBPETokenizer()
    bytes_only.train_from_iterator([], special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bytes_only, eos_token="<|endoftext|>")
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    InkGPTForCausalLM(preset(vocab_size=len(tokenizer), eos_token_id=0, **shape)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def run_recipe(recipe: str, flags: list[str], log: Path) -> None:
    with log.open("ab") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    import_module(f"inkgpt.recipes.{recipe}").main(flags)


def start(recipe: str, lora: bool, folder: Path) -> BaseProcess:
    """On the bundled samples, with a checkpoint after every step. Forked, since importing takes longer than a run."""
    flags = {"model_name_or_path": folder.parent / "base", "output_dir": folder, "use_peft": lora, "max_samples": 8}
    flags |= {"per_device_train_batch_size": 2, "max_steps": STEPS, "save_minutes": 0, "eval_strategy": "no"}
    if recipe == "ppo":
        flags |= {"reward_model_name_or_path": folder.parent / "unbroken-reward-False", "max_completion_length": 8}
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([f"inkgpt.recipes.{name}" for name in RECIPES])
    arguments = (recipe, [f"--{name}={value}" for name, value in flags.items()], folder.with_suffix(".log"))
    process = context.Process(target=run_recipe, args=arguments)
    process.start()
    return process


def finish(process: BaseProcess, folder: Path) -> None:
    process.join()
    if process.exitcode:
        raise ValueError(f"{folder.name} failed:\n{folder.with_suffix('.log').read_text(encoding='utf-8')}")


def step_reached(folder: Path) -> int:
    return checkpoint.step_of(checkpoint.latest(folder))


def writing(folder: Path) -> str:
    """What the folder shows the run to be writing."""
    staged = (folder / checkpoint.UNFINISHED).exists()
    if step_reached(folder) == STEPS:
        return "final model" if staged else "nothing"
    return "checkpoint" if staged and (folder / "run.json").exists() else "nothing"


def kill(process: BaseProcess, folder: Path, aim: str, seconds: float, draw: random.Random) -> bool:
    """Whether the run was still going when the signal came."""
    if aim != "anywhere":
        step = draw.randrange(STEPS)
        while process.is_alive() and not (step_reached(folder) >= step and writing(folder) == aim):
            time.sleep(0.0005)
    time.sleep(draw.uniform(0, seconds if aim == "anywhere" else WRITE_SECONDS))
    process.kill()
    process.join()
    return process.exitcode == -signal.SIGKILL


def model_of(folder: Path) -> tuple[dict[str, torch.Tensor], float]:
    return load_file(folder / "model.safetensors"), checkpoint.read_json(folder / "config.json")["score_offset"]


def soak(root: Path, recipe: str, lora: bool, aims: list[str], draw: random.Random) -> Counter[str]:
    """One fresh run for each aim. Returns what the kills interrupted."""
    unbroken = root / f"unbroken-{recipe}-{lora}"
    process, started = start(recipe, lora, unbroken), time.monotonic()
    finish(process, unbroken)
    seconds, landed = time.monotonic() - started, Counter[str]()
    for aim in aims:
        while True:
            folder = Path(tempfile.mkdtemp(prefix=f"{recipe}-", dir=root))
            if kill(start(recipe, lora, folder), folder, aim, seconds, draw):
                break
        landed[writing(folder)] += 1
        finish(start(recipe, lora, folder), folder)
        torch.testing.assert_close(model_of(folder), model_of(unbroken), rtol=0, atol=0)
    return landed


@command
def main(argv: Sequence[str] | None = None) -> None:
    (args,) = parse_arguments(SoakArguments, argv=argv)
    draw, jobs = random.Random(args.seed), list(product(RECIPES, (False, True)))
    with tempfile.TemporaryDirectory() as root:
        torch.manual_seed(args.seed)
        save_base(Path(root) / "base")
        for number, (recipe, lora) in enumerate(jobs):
            aims = [AIMS[kill % len(AIMS)] for kill in range(number, args.kills, len(jobs))]
            landed = soak(Path(root), recipe, lora, aims, draw)
            print(json.dumps({"recipe": recipe, "lora": lora, "killed while writing": landed}), flush=True)
    print(f"{args.kills} kills, and every run resumed to the same weights, bit for bit.")


if __name__ == "__main__":
    main()
