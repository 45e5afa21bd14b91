"""One trainer on one workload. It imports its libraries, then waits for a job on standard input."""

import json
import os
import sys
import time
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
import transformers
import trl
from datasets import Dataset
from peft import LoraConfig
from workloads import Workload

# Passes over the timed rows before they are timed, so that no contender meets a new shape: InkGPT captures a CUDA
# graph when it sees a size for the second time.
INKGPT_WARMUP_PASSES, PEER_WARMUP_PASSES = 2, 1
HAS_CUDA = torch.cuda.is_available()
TRL_CLASSES = {
    "sft": (trl.SFTConfig, trl.SFTTrainer),
    "pretrain": (trl.SFTConfig, trl.SFTTrainer),
    "reward": (trl.RewardConfig, trl.RewardTrainer),
    "dpo": (trl.DPOConfig, trl.DPOTrainer),
}


class Stopwatch(transformers.TrainerCallback):
    """Synchronizes only at the ends of the timed steps. After them it reports and ends the process."""

    def __init__(self, warmup_steps: int, timed_steps: int, profiles: bool) -> None:
        self.first, self.last, self.profiles = warmup_steps, warmup_steps + timed_steps, profiles
        self.report: dict[str, Any] = {}
        self.times = {"launch": time.perf_counter()}

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step = state.global_step
        if step in (1, self.first, self.last):
            if HAS_CUDA:
                torch.cuda.synchronize()
            self.times[step] = time.perf_counter()
        if step == self.last:
            self.report |= {
                "seconds": self.times[self.last] - self.times[self.first],
                "startup_seconds": self.times[1] - self.times["launch"],
                "warmup_seconds": self.times[self.first] - self.times[1],
                "peak_bytes": torch.cuda.max_memory_allocated() if HAS_CUDA else 0,
                "reserved_bytes": torch.cuda.max_memory_reserved() if HAS_CUDA else 0,
                "losses": [entry["loss"] for entry in state.log_history if "loss" in entry],
            }
            print("\nREPORT" + json.dumps(self.report), flush=True)
            if not self.profiles:
                os._exit(0)
            self.profiler = torch.profiler.profile()
            self.profiler.start()
        if step == self.last + (count := max(1, (self.last - self.first) // 10)) and self.profiles:
            self.profiler.stop()
            print_profile(self.profiler, count)
            os._exit(0)


def print_profile(profiler: Any, step_count: int) -> None:
    events = profiler.key_averages()
    kernels = [x for x in events if x.device_type.name == "CUDA" and not x.is_user_annotation]
    for title, rows, key in (("device", kernels, "self_device_time_total"), ("host", events, "self_cpu_time_total")):
        print(f"PROFILE {title}: {sum(getattr(x, key) for x in rows) / step_count / 1e3:.1f} ms a step")
        for x in sorted(rows, key=lambda x: -getattr(x, key))[: 45 if title == "device" else 15]:
            print(f"{getattr(x, key) / step_count / 1e3:9.2f} ms {x.count / step_count:7.1f} calls  {x.key[:130]}")
    sys.stdout.flush()


def get_shared_settings(job: dict[str, Any], workload: Workload) -> dict[str, Any]:
    return {
        "output_dir": f"{job['directory']}/output-{os.getpid()}",
        "per_device_train_batch_size": workload.batch_size,
        "max_length": job["max_length"],
        "max_steps": 10_000,
        "learning_rate": 2e-5,
        "warmup_steps": 0,
        "logging_steps": 10,
        "eval_strategy": "no",
        "save_strategy": "no",
        "disable_tqdm": True,
        "bf16": HAS_CUDA,
        "use_cpu": not HAS_CUDA,
    }


def run_inkgpt(job: dict[str, Any], workload: Workload) -> None:
    from inkgpt.__main__ import main
    from inkgpt.recipes.training.trainer import FastTrainer

    stopwatch, train = (
        Stopwatch(INKGPT_WARMUP_PASSES * workload.timed_steps, workload.timed_steps, job["profiles"]),
        FastTrainer.train,
    )

    def train_with_stopwatch(trainer: FastTrainer, *args: Any) -> None:
        stopwatch.report["planned_bytes"] = trainer.plan.peak_bytes
        trainer.add_callback(stopwatch)
        train(trainer, *args)

    FastTrainer.train = train_with_stopwatch
    settings = get_shared_settings(job, workload) | {"torch_compile": job["contender"] == "inkgpt" and HAS_CUDA}
    settings |= {"model_name_or_path": job["model"], "dataset_name": f"{job['directory']}/{workload.recipe}.jsonl"}
    if workload.recipe != "pretrain":
        lines = Path(settings["dataset_name"]).read_text(encoding="utf-8").split("\n")
        path = Path(job["directory"], f"rows-{os.getpid()}.jsonl")
        path.write_text("\n".join(lines[: workload.timed_steps * workload.batch_size]), encoding="utf-8")
        settings |= {"train_sampling_strategy": "sequential", "dataset_name": path}
    main([workload.recipe, *(f"--{name}={value}" for name, value in settings.items()), *workload.flags])


def attend_varlen(module: Any, query: Any, key: Any, value: Any, _: Any, scaling: float, **kwargs: Any) -> Any:
    """What flash-attn would give TRL's padding-free batches: torch's copy of FlashAttention 2."""
    from torch.nn.attention.varlen import varlen_attn

    states = [x.squeeze(0).transpose(0, 1).bfloat16() for x in (query, key, value)]
    sizes = [kwargs[name] for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")]
    window = (kwargs.get("sliding_window") or 0) - 1
    options = {"enable_gqa": True} if torch.__version__ >= "2.12" else {}
    return varlen_attn(*states, *sizes, scale=scaling, window_size=(window, 0), **options)[None], None


def run_trl(job: dict[str, Any], workload: Workload) -> None:
    recipe, warmup_steps = workload.recipe, PEER_WARMUP_PASSES * workload.timed_steps
    stopwatch = Stopwatch(warmup_steps, workload.timed_steps, job["profiles"])
    rows = json.loads(Path(job["directory"], f"{recipe}.json").read_text(encoding="utf-8"))
    rows = list(islice(cycle(rows), workload.timed_steps * workload.batch_size))
    if recipe == "dpo":
        starts = [next(n for n, label in enumerate(row["chosen_labels"]) if label != -100) for row in rows]
        rows = [
            {"prompt_ids": row["chosen_ids"][:start]} | {x: row[x][start:] for x in ("chosen_ids", "rejected_ids")}
            for row, start in zip(rows, starts, strict=True)
        ]

    is_padding_free = recipe == "sft"  # TRL's reward and DPO trainers have no such mode
    transformers.AttentionInterface.register("varlen", attend_varlen)
    options = {"device_map": "cuda" if HAS_CUDA else "cpu"}
    options |= {"attn_implementation": "varlen"} if is_padding_free and HAS_CUDA else {}
    options |= {"num_labels": 1} if recipe == "reward" else {}
    auto = transformers.AutoModelForSequenceClassification if recipe == "reward" else transformers.AutoModelForCausalLM
    frozen_dtype = torch.bfloat16 if HAS_CUDA else torch.float32
    model = auto.from_pretrained(job["model"], dtype=frozen_dtype if workload.uses_lora else torch.float32, **options)
    extras: dict[str, Any] = {}
    if workload.uses_lora:
        extras["peft_config"] = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", r=16, lora_alpha=32)
    if recipe == "dpo":
        extras["ref_model"] = auto.from_pretrained(job["model"], dtype=frozen_dtype, **options)
    if HAS_CUDA and recipe != "pretrain":  # Liger has no kernels for GPT-2
        from transformers.integrations.liger import apply_liger_kernel

        for each in filter(None, (model, extras.get("ref_model"))):
            apply_liger_kernel(each, {"fused_linear_cross_entropy": False})
    if HAS_CUDA and recipe == "pretrain":
        for layer in model.transformer.h:
            layer.compile()

    micro_batch_size = workload.peer_micro_batch_size or workload.batch_size
    settings = get_shared_settings(job, workload) | {
        "per_device_train_batch_size": micro_batch_size,
        "gradient_accumulation_steps": workload.batch_size // micro_batch_size,
        "train_sampling_strategy": "sequential",
        "activation_checkpointing": False,
        "logging_nan_inf_filter": False,
        "max_length": None,
    }
    config_class, trainer_class = TRL_CLASSES[recipe]
    trainer_class._prepare_dataset = lambda _, dataset, *__: dataset
    args = config_class(**settings, **({"padding_free": True} if is_padding_free else {}))
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    data = {"train_dataset": Dataset.from_list(rows), "processing_class": tokenizer}
    trainer_class(model, args=args, callbacks=[stopwatch], **data, **extras).train()


if __name__ == "__main__":
    if sys.argv[1] != "trl":
        import inkgpt.recipes.sft  # noqa: F401
    if line := sys.stdin.readline():
        JOB = json.loads(line)
        (run_trl if sys.argv[1] == "trl" else run_inkgpt)(JOB, Workload(**JOB["workload"]))
