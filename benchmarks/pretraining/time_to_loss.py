"""Time to a held-out loss: `pretrain` beside the stock Qwen3 class with Trainer and AdamW.

Both get the same shape, tokenizer, windows and precision, a process each, and a schedule that ends with their budget.
One function scores both, through the stock class in float32.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM

from inkgpt.modeling.checkpoints import to_stock
from inkgpt.modeling.loading import load_model
from inkgpt.recipes.command_line import parse_arguments
from inkgpt.recipes.training.pretraining.arguments import CorpusArguments, PretrainConfig, StartArguments
from inkgpt.recipes.training.pretraining.corpus import load_corpus
from inkgpt.recipes.training.pretraining.start import settle, starting_point

# InkGPT tunes glibc's allocator by itself; this gives the peer the same.
WARM_PAGES = {"MALLOC_TRIM_THRESHOLD_": str(2**31 - 1), "MALLOC_MMAP_MAX_": "0"}


def prepare(flags: list[str], folder: Path) -> tuple[Dataset, PretrainConfig]:
    """Write the peer's config and windows. Packing them also fills InkGPT's cache, so neither is timed on it."""
    data, start, args = parse_arguments(CorpusArguments, StartArguments, PretrainConfig, argv=flags)
    base = starting_point(start, data, args)
    model = base.load()
    corpus = load_corpus(data, base.tokenizer, settle(args, model, is_new=True))
    to_stock(model).config.save_pretrained(folder)
    full = [ids for ids in corpus.train.with_format("numpy")["input_ids"] if len(ids) == args.max_length + 1]
    torch.save(torch.from_numpy(np.stack(full)).long(), folder / "windows.pt")
    return corpus.eval, args


@torch.no_grad()
def held_out_loss(folder: str, runner: str, passages: Dataset) -> float:
    model = AutoModelForCausalLM.from_pretrained(folder) if runner == "stock" else to_stock(load_model(folder))
    rows = (torch.tensor([ids]) for ids in passages["input_ids"])
    return sum(model.eval()(ids, labels=ids).loss.item() * (ids.shape[1] - 1) for ids in rows) / sum(passages["tokens"])


def measure(job: dict[str, Any], passages: Dataset) -> str:
    with tempfile.TemporaryDirectory() as output_dir, tempfile.TemporaryDirectory() as cold_cache:
        script = [sys.executable, str(Path(__file__).with_name("contender.py"))]
        environment = {"HF_HUB_DISABLE_TELEMETRY": "1", "TORCHINDUCTOR_CACHE_DIR": cold_cache}
        environment |= WARM_PAGES if job["runner"] == "stock" else {}
        command = [*script, json.dumps(job | {"output_dir": output_dir})]
        done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{job} failed:\n{done.stderr[-3000:]}")
        got, loss = json.loads(done.stdout.splitlines()[-1]), held_out_loss(output_dir, job["runner"], passages)
    return (
        f"{job['tokens']:,.0f} | {loss:.4f} | {got['wall']:.1f} | {got['processor']:.1f} | {got['whole_process']:.1f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags are pretrain's.", allow_abbrev=False)
    parser.add_argument("--tokens", type=float, nargs="*", default=[], help="InkGPT's budgets, a run each")
    parser.add_argument("--peer_tokens", type=float, help="the peer's budget")
    parser.add_argument("--peer_learning_rates", type=float, nargs="+", default=[2e-3], help="a run each")
    parser.add_argument("--peer_warmup_steps", type=int, default=150)
    parser.add_argument("--peer_batch", type=int, help="windows in a step; left out, as InkGPT")
    parser.add_argument("--peer_attention", default="eager", choices=["eager", "sdpa"])
    parser.add_argument("--peer_compile", action="store_true")
    options, flags = parser.parse_known_args()

    with tempfile.TemporaryDirectory() as folder:
        passages, args = prepare(flags, Path(folder))
        print(f"{args.device.type}, {torch.get_num_threads()} threads, {args.compute_dtype}, {' '.join(flags)}\n")
        print("| run | tokens | held-out loss | training, wall s | processor s | whole process, processor s |")
        print("|---" * 6 + "|", flush=True)
        peer = {"runner": "stock", "folder": folder, "tokens": options.peer_tokens, "bf16": args.bf16}
        peer |= {"attention": options.peer_attention, "compile": options.peer_compile}
        peer |= {"batch": options.peer_batch or args.batch_size, "warm_up": options.peer_warmup_steps}
        for rate in options.peer_learning_rates if options.peer_tokens else []:
            row = measure(peer | {"learning_rate": rate}, passages)
            print(f"| stock, rate {rate:g}, batch {peer['batch']} | {row} |", flush=True)
        for tokens in options.tokens:
            row = measure({"runner": "inkgpt", "flags": flags, "tokens": tokens}, passages)
            print(f"| InkGPT | {row} |", flush=True)


if __name__ == "__main__":
    main()
