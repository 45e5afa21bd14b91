"""Generation speed and memory, InkGPT beside its peers: same weights, prompts and reply lengths, a process each.

Rates are new tokens a second, with the reading of the prompts included, after a warm-up on other prompts.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from decode_llama_cpp import write_gguf
from decode_workloads import WORKLOADS, Workload, prepare

from inkgpt.modeling.kernels.hardware import pick_device, pick_dtype


def best_seconds(work: Any) -> float:
    seconds = []
    for _ in range(5):
        started = time.perf_counter()
        work().item()
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def ceilings(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """Bytes a second read from memory, and floating-point operations a second in large matrix products."""
    memory = torch.ones(2**28, device=device)
    size = 2048 if device.type == "cpu" else 8192
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    return memory.nbytes / best_seconds(memory.sum), 2 * size**3 / best_seconds(lambda: (matrix @ matrix.T)[0, 0])


def least_seconds(job: dict[str, Any], weight_bytes: int, bandwidth: float, flops: float) -> float:
    """Each pass over the weights is bound by memory or by arithmetic. Attention is left out."""

    def one_pass(parameters: int, tokens: int) -> float:
        return max(parameters * weight_bytes / bandwidth, 2 * parameters * tokens / flops)

    seconds = 0.0
    for batch in job["batches"]:
        seconds += one_pass(job["block_parameters"], sum(map(len, batch["prompts"])))
        for step in range(1, max(batch["lengths"])):
            rows = sum(length > step for length in batch["lengths"])
            seconds += one_pass(job["block_parameters"] + job["head_parameters"], rows)
    return seconds


def measure(contender: str, job_file: Path, workload: Workload, cold: bool) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as empty:
        caches = {"INKGPT_CACHE": empty, "TORCHINDUCTOR_CACHE_DIR": empty} if cold or workload.whole_command else {}
        command = [sys.executable, str(Path(__file__).with_name("decode_contenders.py")), contender, str(job_file)]
        started = time.time()
        environment = os.environ | caches | {"HF_HUB_DISABLE_TELEMETRY": "1"}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        seconds = time.time() - started
    if done.returncode:
        raise SystemExit(f"{contender} failed:\n{done.stderr[-3000:]}")
    result = json.loads(done.stdout.splitlines()[-1])
    start = result["ready"] - (result["launched"] or started)
    return result | {"start": start} | ({"seconds": seconds} if workload.whole_command else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", type=Path, required=True, help="holds the files named in decode_workloads.py")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", help="names from decode_contenders.py; ratios are to the first")
    parser.add_argument("--device", type=torch.device, default=pick_device())
    parser.add_argument("--random_weights", action="store_true", help="download nothing but the tokenizer and config")
    parser.add_argument(
        "--cold", action="store_true", help="empty compiler caches, so that start-up includes compiling"
    )
    parser.add_argument("--seed", type=int, default=1, help="picks the prompts")
    args = parser.parse_args()

    dtype = pick_dtype(args.device)
    bandwidth, flops = ceilings(args.device, dtype)
    print(f"{args.device}, {torch.get_num_threads()} threads, {dtype}: ", end="")
    print(f"memory reads reach {bandwidth / 1e9:.0f} GB/s, matrix products {flops / 1e9:.0f} GFLOP/s")
    for name in args.workloads:
        workload, first_rate = WORKLOADS[name], 0.0
        print(f"\n| {name} | tokens/s | InkGPT is | peak GB | of ceiling | start-up s | timed s |\n" + "|---" * 7 + "|")
        with tempfile.TemporaryDirectory() as folder:
            job = prepare(workload, args.data_dir, Path(folder), args.seed, args.random_weights)
            job |= {"device": str(args.device), "dtype": str(dtype).removeprefix("torch.")}
            job_file = Path(folder, "job.json")
            job_file.write_text(json.dumps(job))
            for contender in args.contenders or workload.contenders:
                if contender.startswith("llama.cpp") and not shutil.which("llama-server"):
                    print(f"| {contender} | llama-server is not on PATH | | | | | |")
                    continue
                if contender.startswith("llama.cpp") and not Path(folder, "model.gguf").exists():
                    write_gguf(job["model"], Path(folder, "model.gguf"))
                got = measure(contender, job_file, workload, args.cold)
                rate = sum(sum(batch["lengths"]) for batch in job["batches"]) / got["seconds"]
                first_rate = first_rate or rate
                weight_bytes = 1 if "int8" in contender or "q8" in contender else dtype.itemsize
                share = least_seconds(job, weight_bytes, bandwidth, flops) / got["seconds"]
                print(
                    f"| {contender} | {rate:.0f} | {first_rate / rate:.2f}x | {got['peak'] / 1e9:.2f} | {share:.0%} "
                    f"| {got['start']:.1f} | {got['seconds']:.1f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
