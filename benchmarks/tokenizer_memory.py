"""Peak memory of `inkgpt train_tokenizer` on a large corpus with one 20 MB line.

python benchmarks/tokenizer_memory.py chinese.txt [--megabytes 1000]

The trainer's memory grows with distinct words, so repeating real text would flatter it. The corpus is made of the
given text's characters in random order, where nearly every clause is new, and a line of random letters without a space.
Linux only.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from inkgpt.recipes.data import load_records

LINE_BYTES = 20_000_000
DOCUMENT_CHARACTERS = 5000


def write_corpus(path: Path, source: str, megabytes: int) -> None:
    characters = np.frombuffer("\n".join(load_records(source, "text")["text"]).encode("utf-32-le"), np.uint32)
    chance = np.random.default_rng(0)
    with path.open("wb") as file:
        file.write(chance.integers(ord("a"), ord("z") + 1, LINE_BYTES, np.uint8).tobytes())
        while file.tell() < megabytes * 1_000_000:
            document = chance.choice(characters, DOCUMENT_CHARACTERS).tobytes().decode("utf-32-le")
            file.write(f"\n<|endoftext|>\n{document}".encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("--megabytes", type=int, default=1000)
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        write_corpus(corpus := Path(folder, "corpus.txt"), args.source, args.megabytes)
        command = ["train_tokenizer", "--dataset_name", corpus, "--output_dir", Path(folder, "tokenizer"), *flags]
        cache = {"HF_DATASETS_CACHE": str(Path(folder, "cache"))}
        subprocess.run([sys.executable, "-m", "inkgpt", *command], env=os.environ | cache, check=True)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"Peak memory {usage.ru_maxrss * 1024 / 1e9:.2f} GB, CPU time {usage.ru_utime + usage.ru_stime:.0f} s")


if __name__ == "__main__":
    main()
