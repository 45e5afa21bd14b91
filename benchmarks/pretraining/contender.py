"""Train one contender on a prepared job, and print its times. The peer's code never imports InkGPT."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers


def clocks() -> tuple[float, float]:
    """Seconds on the wall, and on the processor with the compiler's processes included."""
    return time.perf_counter(), sum(os.times()[:4])


class Stopwatch(transformers.TrainerCallback):
    """From the making of the trainer to its last step, so compiling and InkGPT's counting of tokens are timed."""

    def on_init_end(self, *_: Any, **__: Any) -> None:
        self.started = clocks()

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if state.global_step == state.max_steps:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            wall, processor = (now - then for now, then in zip(clocks(), self.started, strict=True))
            RESULT.update(wall=wall, processor=processor, steps=state.global_step)


def inkgpt(job: dict[str, Any]) -> None:
    from inkgpt.recipes import pretrain

    quiet = ["--eval_steps=1e9", "--eval_on_start=false", "--num_samples=0", "--save_strategy=no", "--disable_tqdm=1"]
    pretrain.main([*job["flags"], f"--max_tokens={job['tokens']}", f"--output_dir={job['output_dir']}", *quiet])


def stock(job: dict[str, Any]) -> None:
    folder = Path(job["folder"])
    transformers.set_seed(42)
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=job["attention"])
    windows = torch.load(folder / "windows.pt", weights_only=True)

    def collate(rows: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        batch = torch.stack(rows)  # given shifted labels, it has a target at every position, as InkGPT does
        return {"input_ids": batch[:, :-1], "labels": batch[:, 1:], "shift_labels": batch[:, 1:].contiguous()}

    args = transformers.TrainingArguments(
        job["output_dir"],
        max_steps=round(job["tokens"] / (job["batch"] * (windows.shape[1] - 1))),
        per_device_train_batch_size=job["batch"],
        learning_rate=job["learning_rate"],
        lr_scheduler_type="linear",
        warmup_steps=job["warm_up"],
        adam_beta2=0.95,
        weight_decay=0.1,
        optim="adamw_torch_fused",
        bf16=job["bf16"],
        torch_compile=job["compile"],
        use_cpu=not torch.cuda.is_available(),
        remove_unused_columns=False,
        save_strategy="no",
        logging_steps=0.1,
        disable_tqdm=True,
    )
    transformers.Trainer(model, args, collate, list(windows)).train()
    model.save_pretrained(job["output_dir"])


if __name__ == "__main__":
    JOB, RESULT = json.loads(sys.argv[1]), {}
    import transformers.trainer

    transformers.trainer.DEFAULT_CALLBACKS.append(Stopwatch)
    {"inkgpt": inkgpt, "stock": stock}[JOB["runner"]](JOB)
    print("\n" + json.dumps(RESULT | {"whole_process": clocks()[1]}))
