"""Training speed and memory on one GPU, InkGPT beside TRL: the same weights, rows and batches, a process each.

The processes import their libraries side by side, and InkGPT's compiled layers are built side by side on two-layer
models. The jobs are then timed one at a time.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from workloads import MAX_LENGTH, WORKLOADS, Workload, count_timed_tokens, read_conversations, write_data, write_model

from inkgpt.modeling.kernels.hardware import pick_device
from inkgpt.tokenizer.bpe import train_bpe

GIB = 2**30
HEADER = "| Workload | Contender | Tokens/s | InkGPT is | Peak GiB | Planned GiB | Start-up s | Warm-up s |"


def start_contender(name: str) -> subprocess.Popen:
    return subprocess.Popen(
        [sys.executable, str(Path(__file__).with_name("contender.py")), name],
        env=os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1", "INKGPT_TRACEBACK": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def run_job(process: subprocess.Popen, job: dict[str, Any], label: str, args: Any) -> dict[str, Any] | None:
    try:
        output, _ = process.communicate(json.dumps(job) + "\n", timeout=args.timeout)
    except subprocess.TimeoutExpired:
        process.kill()
        output, _ = process.communicate()
    if args.log_file:
        with args.log_file.open("a", encoding="utf-8") as file:
            file.write(f"\n===== {label}\n{output}")
    if "\nREPORT" not in output:
        print(f"{label} failed:\n{output[-1000:]}", flush=True)
        return None
    return json.loads(output.partition("\nREPORT")[2].partition("\n")[0])


def shrink_workload(workload: Workload) -> Workload:
    return replace(workload, batch_size=2, timed_steps=2, peer_micro_batch_size=None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", type=Path, help="holds Dolly; without it the rows are synthetic")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", default=["inkgpt", "inkgpt-uncompiled", "trl"])
    parser.add_argument("--profile", action="store_true", help="list InkGPT's slowest kernels in --log_file")
    parser.add_argument("--log_file", type=Path, help="gets every contender's output")
    parser.add_argument("--timeout", type=float, default=150, help="seconds for one job")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    device = pick_device()
    is_tiny = device.type != "cuda"  # a rehearsal, whose figures mean nothing
    workloads = {name: shrink_workload(WORKLOADS[name]) if is_tiny else WORKLOADS[name] for name in args.workloads}
    max_length = 256 if is_tiny else MAX_LENGTH
    pairs = [(name, x) for name, workload in workloads.items() for x in workload.contenders if x in args.contenders]
    # The largest batch of each kind, since a compiled layer is tuned for the size that it first sees.
    by_size = sorted(
        (name for name, contender in pairs if contender == "inkgpt"), key=lambda x: workloads[x].batch_size
    )
    compiled = {(workloads[name].shape, workloads[name].recipe == "dpo"): name for name in by_size if not is_tiny}
    compilers = {name: start_contender("inkgpt") for name in compiled.values()}
    processes = {} if is_tiny else {pair: start_contender(pair[1]) for pair in pairs}
    print(
        torch.cuda.get_device_name(device) if not is_tiny else "No GPU: a rehearsal at a tiny size", torch.__version__
    )

    failure_count = 0
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(8) as pool:
        directory, started = Path(name), time.perf_counter()
        conversations = read_conversations(args.data_dir, 64 if is_tiny else 1200)
        tokenizer = train_bpe((turn["content"] for row in conversations for turn in row), 512 if is_tiny else 50_257)
        write_data(conversations, tokenizer, directory, max_length)

        def describe_job(workload: Workload, contender: str, model: str, profiles: bool = False) -> dict[str, Any]:
            paths = {"directory": str(directory), "model": str(directory / model), "max_length": max_length}
            return {"workload": asdict(workload), "contender": contender, "profiles": profiles} | paths

        compilations = {}
        for name, process in compilers.items():
            workload = replace(workloads[name], timed_steps=1)
            workload = replace(workload, flags=(*workload.flags, "--max_tokens_per_micro_batch=8192"))
            layer_count = 6 if workload.shape.startswith("gemma") else 2  # it has two kinds of layer
            write_model(workload.shape, tokenizer, directory / name, device, is_tiny, num_hidden_layers=layer_count)
            job = describe_job(workload, "inkgpt", name)
            compilations[name] = pool.submit(run_job, process, job, f"compiling {name}", args)
        for shape in {workload.shape for workload in workloads.values()}:
            write_model(shape, tokenizer, directory / f"{shape}-whole", device, is_tiny)
            torch.cuda.empty_cache()
        for name, future in compilations.items():
            if report := future.result():
                print(f"{name}: {report['startup_seconds']:.0f} s to the first step when the layers must be compiled")
        print(f"Preparation took {time.perf_counter() - started:.0f} s.\n\n{HEADER}\n{'|---' * 8}|", flush=True)

        rates: dict[str, float] = {}
        for name, contender in pairs:
            workload = workloads[name]
            job = describe_job(workload, contender, f"{workload.shape}-whole", args.profile and contender != "trl")
            process = processes.get((name, contender)) or start_contender(contender)
            if not (report := run_job(process, job, f"{name} {contender}", args)):
                failure_count += 1
                continue
            rate = count_timed_tokens(workload, directory) / report["seconds"]
            planned = f"{report['planned_bytes'] / GIB:.2f}" if "planned_bytes" in report else ""
            print(
                f"| {name} | {contender} | {rate:,.0f} | {rates.setdefault(name, rate) / rate:.2f}x "
                f"| {report['peak_bytes'] / GIB:.2f} | {planned} "
                f"| {report['startup_seconds']:.1f} | {report['warmup_seconds']:.1f} |",
                flush=True,
            )
    sys.exit(failure_count)


if __name__ == "__main__":
    main()
