"""Time and peak memory of the data reader as a file grows, and how soon it refuses records past its limits.

python benchmarks/data_scale.py conversations.jsonl [--megabytes 100 1000]

The file's rows, in any layout that holds conversations, are repeated with numbered prompts up to each size. Every
measurement is a fresh process under a cap on its memory. Linux only.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

import psutil

from inkgpt.recipes.data import DataArguments, load_records, load_splits

MEMORY_CAP = 512 << 20  # of heap, beyond what the imports reserve; a memory-mapped dataset does not count
OVERSIZED = {  # name: how the record starts, and what then goes on for 200 MB
    "long_string.jsonl": ('{"question": "', "x"),
    "long_list.jsonl": ('{"messages": [', "{},"),
    "deep.jsonl": ('{"messages": ', "["),
    "long_cell.csv": ('question,answer\nq,"', "a line\n"),
}


def write_conversations(path: Path, source: str, megabytes: int) -> None:
    conversations = list(load_records(source, "chat")["messages"])
    with path.open("wb") as file:
        for number, (first, *rest) in enumerate(cycle(conversations)):
            row = {"messages": [first | {"content": f"{number}. {first['content']}"}, *rest]}
            file.write(json.dumps(row, ensure_ascii=False).encode() + b"\n")
            if file.tell() >= megabytes * 1_000_000:
                return


def read(path: str) -> None:
    cap = psutil.Process().memory_info().data + MEMORY_CAP
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    start = time.perf_counter()
    try:
        outcome = f"{len(load_splits(DataArguments([path]), 'chat').train):,} training rows"
    except ValueError as error:
        outcome = str(error).partition(". ")[0]
    seconds = time.perf_counter() - start
    peak_kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"| {Path(path).name} | {seconds:.1f} s | {peak_kilobytes / 1024:.0f} MiB | {outcome} |")


def measure(path: Path) -> None:
    cache = {"HF_DATASETS_CACHE": str(path.parent / "cache")}
    subprocess.run([sys.executable, __file__, "--only_read", path], env=os.environ | cache, check=True)
    path.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--only_read", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.only_read:
        read(args.source)
        return
    print("| File | Time | Peak memory | Outcome |\n|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for megabytes in args.megabytes:
            write_conversations(path := Path(folder, f"{megabytes}MB.jsonl"), args.source, megabytes)
            measure(path)
        for name, (start, unit) in OVERSIZED.items():
            with (path := Path(folder, name)).open("w", encoding="utf-8") as file:
                file.write(start)
                file.writelines(unit * (1_000_000 // len(unit)) for _ in range(200))
            measure(path)


if __name__ == "__main__":
    main()
