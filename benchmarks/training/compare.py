"""Training speed and memory, InkGPT beside its peers: same weights, rows, batches and arithmetic, a process each.

Start-up runs from the launch to the end of the second step. InkGPT's includes compiling only where its cache lacks the
code: set INKGPT_CACHE to an empty folder to see it.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from workloads import ONLINE, WARM_UP, WORKLOADS, Workload, prepare, work_by_step

from inkgpt.modeling.kernels.hardware import pick_device, pick_dtype
from inkgpt.recipes.training.pretraining.operations import peak_operations

# InkGPT has glibc keep freed memory, on huge pages. This offers the peers the same.
WARM_PAGES = {
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TOP_PAD_": str(2**28),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
PLAIN = {"activation_checkpointing": False}
PLAIN_PPO = {"gradient_checkpointing": False, "narrow_reference": True}
ONE_ROW = PLAIN | {"micro_batch": 1}
EAGER = ONE_ROW | {"attention": "eager"}

# name: (runner, settings, environment)
Contender = tuple[str, dict[str, Any], dict[str, str]]
PEERS: dict[str, dict[str, Contender]] = {
    "sft": {
        "trl-default": ("trl", {"dropout": True}, {}),
        "trl-1row-checkpointed": ("trl", {"micro_batch": 1}, {}),
        "trainer-1row-eager-warm": ("trainer", EAGER, WARM_PAGES),
        "trainer-1row-warm": ("trainer", ONE_ROW, WARM_PAGES),
        "trl-padding-free-warm": ("trl", PLAIN | {"padding_free": True}, WARM_PAGES),
        "trainer-1row-eager": ("trainer", EAGER, {}),
        "trainer-1row": ("trainer", ONE_ROW, {}),
        "trainer-batch-warm": ("trainer", PLAIN, WARM_PAGES),
        "trainer-batch-eager-warm": ("trainer", PLAIN | {"attention": "eager"}, WARM_PAGES),
        "trl-1row-warm": ("trl", ONE_ROW, WARM_PAGES),
        "trainer-1row-compiled-warm": ("trainer", ONE_ROW | {"torch_compile": True}, WARM_PAGES),
        "litgpt-1row-warm": ("litgpt", {}, WARM_PAGES),  # full SFT of SmolLM2 only
    },
    "reward": {
        "trl-default": ("trl", {}, {}),
        "trl-1row-checkpointed": ("trl", {"micro_batch": 1}, {}),
        "trl-1row-eager-warm": ("trl", EAGER, WARM_PAGES),
        "trl-1row-eager": ("trl", EAGER, {}),
        "trl-1row-warm": ("trl", ONE_ROW, WARM_PAGES),
    },
    "dpo": {
        "trl-default": ("trl_dpo", {}, {}),
        "trl-1row-eager-warm": ("trl_dpo", EAGER | {"narrow_reference": True}, WARM_PAGES),
        "trl-batch-eager-warm": ("trl_dpo", PLAIN | {"attention": "eager", "narrow_reference": True}, WARM_PAGES),
        "trl-1row-warm": ("trl_dpo", ONE_ROW | {"narrow_reference": True}, WARM_PAGES),
    },
    "grpo": {
        "trl-default": ("trl_grpo", {}, {}),
        "trl-warm": ("trl_grpo", PLAIN | {"narrow_reference": True}, WARM_PAGES),
        "trl-eager-warm": ("trl_grpo", PLAIN | {"attention": "eager", "narrow_reference": True}, WARM_PAGES),
    },
    "ppo": {
        "trl-1.12-default": ("trl_ppo", {}, {}),
        "trl-1.12-warm": ("trl_ppo", PLAIN_PPO, WARM_PAGES),
        "trl-1.12-eager-warm": ("trl_ppo", PLAIN_PPO | {"attention": "eager"}, WARM_PAGES),
        "trl-1.12-4rows-eager-warm": ("trl_ppo", PLAIN_PPO | {"attention": "eager", "micro_batch": 4}, WARM_PAGES),
        "trl-1.12-1row-checkpointed": ("trl_ppo", {"micro_batch": 1, "narrow_reference": True}, {}),
    },
}

# By default: the peer as it comes, at its leanest, and at the settings that have been the fastest on some CPU.
USUAL = ["trl-default", "trl-1row-checkpointed"]
FASTEST_SFT = ["trainer-1row-eager-warm", "trainer-1row-warm"]
WHOLE_BATCHES = ["trainer-batch-eager-warm", "trl-padding-free-warm"]
DEFAULT_PEERS = {
    "sft": [*USUAL, *FASTEST_SFT, "trl-padding-free-warm", "litgpt-1row-warm"],
    **dict.fromkeys(["sft-lora", "sft-gpt2", "sft-gpt2-lora"], USUAL + FASTEST_SFT),
    "reward": [*USUAL, "trl-1row-eager-warm"],
    "ppo": ["trl-1.12-default", "trl-1.12-1row-checkpointed", "trl-1.12-eager-warm"],
    "dpo": ["trl-1row-eager-warm"],
    "dpo-short": ["trl-batch-eager-warm"],
    "grpo": ["trl-eager-warm"],
    "sft-short": WHOLE_BATCHES,
    "sft-5m": FASTEST_SFT + WHOLE_BATCHES,
}
ENOUGH_SECONDS = 60  # of timed steps, after which a slow peer is stopped


class Run:
    """A contender's process. Two of them take their steps in turn, so that the machine's drift hits both alike."""

    def __init__(self, workload: Workload, folder: Path, contender: Contender, python: str, bf16: bool) -> None:
        runner, settings, environment = contender
        if workload.lora and runner != "inkgpt" and "dropout" not in settings:
            settings = settings | {"narrow_base": True}  # a frozen base in bfloat16 is faster and leaner for them too
        job = asdict(workload) | {"runner": runner, "settings": settings, "folder": str(folder), "bf16": bf16}
        self.name, self.whole, self.work = f"{runner} {settings}", workload.whole, work_by_step(workload, folder)
        self.seconds: list[float] = []  # of each step, and last of what follows them
        self.report: dict[str, Any] = {}
        started = time.perf_counter()
        self.process: Any = subprocess.Popen(
            [python, str(Path(__file__).with_name("contender.py")), json.dumps(job)],
            env=os.environ | environment | {"HF_HUB_DISABLE_TELEMETRY": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.wait(started)

    def take_turn(self) -> None:
        started = time.perf_counter()
        print(file=self.process.stdin, flush=True)
        self.wait(started)

    def finish(self) -> None:
        del self.work[len(self.seconds) :]
        if self.whole:
            self.take_turn()
        else:
            self.process.stdin.close()
            self.wait(time.perf_counter())

    def wait(self, started: float) -> None:
        output = ""
        for line in self.process.stdout:
            if line.startswith("STEP"):
                self.report = json.loads(line.removeprefix("STEP"))
                break
            output += line
        else:
            if self.process.wait() or len(self.seconds) < len(self.work):
                raise SystemExit(f"{self.name} failed:\n{output[-3000:]}")
        self.seconds.append(time.perf_counter() - started)

    @property
    def rate(self) -> float:
        if self.whole:
            return sum(units for units, _ in self.work) / sum(self.seconds)
        return sum(units for units, _ in self.work[WARM_UP:]) / sum(self.seconds[WARM_UP:-1])

    def row(self, label: str, ratio: float, ceiling: float) -> str:
        units, operations = (sum(column) for column in zip(*self.work, strict=True))
        losses = " ".join(f"{loss:.3f}" for loss in self.report["losses"][:3])
        return (
            f"| {label} | {self.rate:.4g} | {ratio:.2f}x | {self.report['peak'] / 1e9:.2f} "
            f"| {operations / units * self.rate / ceiling:.0%} | {sum(self.seconds[:WARM_UP]):.1f} | {losses} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", type=Path, required=True, help="holds the files named in workloads.py")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="*", help="names from PEERS, or `all`")
    parser.add_argument("--inkgpt_settings", type=json.loads, nargs="*", default=[], help="more runs of ours, as JSON")
    parser.add_argument(
        "--ppo_python", default=".venv-trl-1.12/bin/python", help="an environment with trl 1.12 and litgpt"
    )
    parser.add_argument("--float32", action="store_true", help="as on a CPU without bfloat16")
    parser.add_argument("--steps", type=int, help=f"in place of each workload's own; more than {WARM_UP}")
    parser.add_argument("--seed", type=int, default=2, help="picks the rows")
    args = parser.parse_args()

    if args.steps is not None and args.steps <= WARM_UP:
        parser.error(f"--steps must be more than {WARM_UP}, since those are start-up")
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # rows that are too long are tokenized, and then left out
    device = pick_device()
    dtype = torch.float32 if args.float32 else pick_dtype(device)
    bf16, ceiling = dtype == torch.bfloat16, peak_operations(device, dtype, tries=500)
    print(
        f"{device.type}, {torch.get_num_threads()} threads, {dtype}: matrix products reach {ceiling / 1e9:.0f} GFLOP/s"
    )
    for name in args.workloads:
        workload = replace(WORKLOADS[name], steps=args.steps or WORKLOADS[name].steps)
        peers = PEERS[workload.recipe]
        wanted = DEFAULT_PEERS.get(name, FASTEST_SFT) if args.peers is None else args.peers
        chosen = [peer for peer in peers if {peer, "all"} & {*wanted}]
        own = {} if workload.whole else {"torch_compile": True}  # the steps stand for a long run, which compiles
        others: dict[str, Contender] = {f"inkgpt {more}": ("inkgpt", own | more, {}) for more in args.inkgpt_settings}
        unit = "episodes/s" if workload.recipe in ONLINE else "tokens/s"
        print(
            f"\n| {name} | {unit} | InkGPT is | peak GB | of ceiling | start-up s | first losses |\n" + "|---" * 7 + "|"
        )
        with tempfile.TemporaryDirectory() as folder:
            prepare(workload, args.data_dir, Path(folder), args.seed)
            for label, rival in (others | {peer: peers[peer] for peer in chosen}).items():
                python = args.ppo_python if rival[0] in ("trl_ppo", "litgpt") else sys.executable
                ours = Run(workload, Path(folder), ("inkgpt", own, {}), sys.executable, bf16)
                theirs = Run(workload, Path(folder), rival, python, bf16)
                for _ in range(workload.steps - 1):
                    ours.take_turn()
                    theirs.take_turn()
                    if not workload.whole and sum(theirs.seconds[WARM_UP:]) > ENOUGH_SECONDS:
                        break
                ours.finish()
                theirs.finish()
                print(ours.row("inkgpt, compiled" if own else "inkgpt", 1, ceiling))
                print(theirs.row(label, ours.rate / theirs.rate, ceiling), flush=True)


if __name__ == "__main__":
    main()
