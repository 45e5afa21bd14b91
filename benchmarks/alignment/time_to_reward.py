"""Time to a reward: `ppo` beside trl 1.12, with the same reward model and prompts, a process each."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from movies import NEW_TOKENS, POLICY, Judge, online_flags, prepare

from inkgpt.recipes import export

# InkGPT tunes glibc's allocator by itself; this gives the peer the same.
WARM_PAGES = {"MALLOC_TRIM_THRESHOLD_": str(2**40), "MALLOC_MMAP_MAX_": "0", "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


def race(python: str, job: dict[str, Any], judge: Judge) -> str:
    with tempfile.TemporaryDirectory() as output_dir:
        command = [python, str(Path(__file__).with_name("racer.py")), json.dumps(job | {"output_dir": output_dir})]
        environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"} | (WARM_PAGES if job["runner"] == "trl" else {})
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
        got, judged = json.loads(done.stdout.splitlines()[-1]), judge(Path(output_dir) / "policy")
    times = f"{got['reached']} | {got['rounds']} | {got['wall']:.0f} | {got['processor']:.0f}"
    return f"{times} | {judged['reward']:.2f} | {judged['kl']:.1f} | {judged['positive']:.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", type=Path, required=True)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/sentiment"))
    parser.add_argument("--level", type=float, default=2.2, help="the mean reward of the last 128 replies")
    parser.add_argument("--max_kl", type=float, default=15, help="a run that passes this first has failed")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seeds", type=int, nargs="*", default=[1, 2], help="an InkGPT run each")
    parser.add_argument("--peer_learning_rates", type=float, nargs="*", default=[1e-5, 2e-5, 3e-5], help="a run each")
    parser.add_argument("--peer_settings", type=json.loads, default={}, help="more of its PPOConfig, as JSON")
    parser.add_argument("--ppo_python", default=".venv-trl-1.12/bin/python", help="an environment with trl 1.12")
    args = parser.parse_args()

    folder = prepare(args.data_dir, args.output_dir)
    if not (folder / "reward-stock").exists():
        export.main([f"--model_name_or_path={folder / 'reward'}", f"--output_dir={folder / 'reward-stock'}"])
    judge = Judge(folder)
    job = {"folder": str(folder), "level": args.level, "max_kl": args.max_kl, "minutes": args.minutes}
    job |= {"offset": judge.reward_model.model.config.score_offset}
    peer = job | {"runner": "trl", "policy": POLICY, "new_tokens": NEW_TOKENS, "settings": args.peer_settings}
    print(f"{judge.device}, {torch.get_num_threads()} threads, {judge.dtype}\n")
    print("| run | reached | rounds | wall s | processor s | then on new prompts: reward | KL | positive |")
    print("|---" * 8 + "|", flush=True)
    for rate in args.peer_learning_rates:
        row = race(args.ppo_python, peer | {"learning_rate": rate, "bf16": judge.dtype == torch.bfloat16}, judge)
        print(f"| trl 1.12, rate {rate:g} | {row} |", flush=True)
    for seed in args.seeds:
        flags = [*online_flags(folder, seed), "--eval_strategy=no"]  # the peer scores no held-out prompts either
        print(f"| InkGPT, seed {seed} | {race(sys.executable, job | {'runner': 'inkgpt', 'flags': flags}, judge)} |")


if __name__ == "__main__":
    main()
