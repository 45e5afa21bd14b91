"""LAMBADA by `inkgpt eval`'s scoring and by lm-evaluation-harness's own `hf` model, on the same passages.

python benchmarks/lambada.py lambada_test.jsonl [--passages 300] [--peer dtype=bfloat16,batch_size=8 ...]

Each --peer is the harness's --model_args. Given several, the fastest on --tuning_passages is the one compared.
The times are from loaded model to figures, so they leave out start-up.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import lm_eval
import torch
import yaml
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from inkgpt.modeling.kernels.cpu.allocator import keep_freed_memory
from inkgpt.modeling.kernels.hardware import pick_device
from inkgpt.recipes.data import load_records
from inkgpt.recipes.evaluation.arguments import EvalArguments
from inkgpt.recipes.evaluation.benchmark import Benchmark
from inkgpt.recipes.evaluation.subject import Subject

PEERS = [
    "dtype=float32,batch_size=8",
    "dtype=float32,mixed_precision_dtype=bfloat16,batch_size=8",
    *(f"dtype=bfloat16,batch_size={size}" for size in (1, 4, 8, 16, 32)),
    *(f"dtype=bfloat16,attn_implementation=eager,batch_size={size}" for size in (2, 4, 8, 16)),
]
Figures = tuple[float, float]  # accuracy and perplexity


def write_sample(source: Path, count: int, folder: Path) -> Path:
    """The passages, and beside them the harness's own task pointed at them."""
    path = folder / f"passages-{count}.jsonl"
    rows = load_records(source, "text", max_samples=count)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    task = {
        "include": str(Path(lm_eval.tasks.__file__).parent / "lambada" / "lambada_openai.yaml"),
        "task": path.stem,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(path)}, "cache_dir": str(folder)},
    }
    path.with_suffix(".yaml").write_text(yaml.safe_dump(task), encoding="utf-8")
    return path


def peer(model: str, settings: str, sample: Path) -> Callable[[], Figures]:
    stock = HFLM.create_from_arg_string(f"pretrained={model},device={pick_device()},{settings}")
    tasks = TaskManager(include_path=sample.parent, include_defaults=False).load([sample.stem])

    def run() -> Figures:
        found = lm_eval.evaluate(stock, tasks, bootstrap_iters=0, log_samples=False)["results"][sample.stem]
        return found["acc,none"], found["perplexity,none"]

    return run


def ours(model: str, sample: Path) -> Callable[[], Figures]:
    subject, task = Subject.load(model), Benchmark("lambada_openai", [str(sample)], EvalArguments())

    def run() -> Figures:
        figures = task.measure(subject).figures
        return figures["acc"].value, figures["perplexity"].value

    return run


def timed(name: str, run: Callable[[], Figures], rounds: int = 1) -> float:
    """The seconds of the quickest round."""
    times = []
    for _ in range(rounds):
        started = time.perf_counter()
        accuracy, perplexity = run()
        times.append(time.perf_counter() - started)
        print(f"{name:70} {times[-1]:6.2f} s  accuracy {accuracy:.4f}  perplexity {perplexity:.2f}", flush=True)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--peer", nargs="+", default=PEERS)
    parser.add_argument("--tuning_passages", type=int, default=64)
    parser.add_argument("--passages", type=int, default=300, help="0 only finds the peer's best settings")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    print(f"{args.model} on {pick_device()}, {torch.get_num_threads()} threads")

    with tempfile.TemporaryDirectory() as folder:
        best = args.peer[0]
        if len(args.peer) > 1:
            sample = write_sample(args.data, args.tuning_passages, Path(folder))
            best = min(args.peer, key=lambda settings: timed(settings, peer(args.model, settings, sample)))
        if args.passages:
            sample = write_sample(args.data, args.passages, Path(folder))
            theirs = timed(f"lm_eval {best}", peer(args.model, best, sample), args.rounds)
            keep_freed_memory()  # as `inkgpt eval` does; only now, so that the peer ran as it comes
            mine = timed("inkgpt", ours(args.model, sample), args.rounds)
            print(f"{args.passages} passages: inkgpt is {theirs / mine:.2f} times as fast")


if __name__ == "__main__":
    main()
