"""Ways to fine-tune, on one task: SFT of SmolLM2-135M-Instruct on Dolly, a process each, at default learning rates."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

METHODS = {
    "full": [],
    "LoRA": ["--use_peft"],
    "DoRA": ["--use_peft", "--use_dora"],
    "LoRA on int8": ["--use_peft", "--load_in_8bit"],
    "prompt tuning": ["--use_peft", "--num_virtual_tokens=20"],
}


def train(flags: list[str]) -> None:
    """Prints what the steps cost. Memory is the highest seen as they end, so that loading and merging are left out."""
    import psutil
    import torch
    import transformers.trainer

    from inkgpt.recipes import sft

    class Meter(transformers.TrainerCallback):
        seconds = memory = 0.0

        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.started = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            self.seconds += time.perf_counter() - self.started
            on_gpu = torch.cuda.is_available()
            held = torch.cuda.max_memory_allocated() if on_gpu else psutil.Process().memory_info().rss
            self.memory = max(self.memory, held)

        def on_train_end(self, *_: Any, model: Any, **__: Any) -> None:
            trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
            print(f"\nRESULT {trained:,} | {self.seconds:.0f} | {self.memory / 1e9:.2f}")

    transformers.trainer.DEFAULT_CALLBACKS.append(Meter)
    sft.main(flags)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset_name", required=True, help="Dolly, or any conversations")
    parser.add_argument("--max_samples", type=int, default=128)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    args = parser.parse_args()
    task = ["--model_name_or_path=HuggingFaceTB/SmolLM2-135M-Instruct", f"--dataset_name={args.dataset_name}"]
    task += [f"--max_samples={args.max_samples}", "--max_length=512", "--save_strategy=no", "--disable_tqdm=true"]
    print("| method | trained parameters | training s | GB | held-out loss |\n" + "|---" * 5 + "|")
    for name in args.methods:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, __file__, "train", *task, *METHODS[name], f"--output_dir={folder}"]
            printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
            figures = json.loads((Path(folder) / "all_results.json").read_text())
        costs = printed.split("RESULT ")[1].splitlines()[0]
        print(f"| {name} | {costs} | {figures['start_eval_loss']:.3f} → {figures['eval_loss']:.3f} |", flush=True)


if __name__ == "__main__":
    train(sys.argv[2:]) if sys.argv[1:2] == ["train"] else main()
