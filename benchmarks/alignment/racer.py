"""Run one PPO until its reward reaches a level, and print when. The peer's code never imports InkGPT."""

import json
import os
import sys
import time
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import transformers

WINDOW = 8  # rounds of 16 replies
NAMES = {"inkgpt": ("reward", "kl"), "trl": ("objective/scores", "objective/kl")}


class FinishLine(transformers.TrainerCallback):
    """Ends the process at the level or the limit, leaving the policy's weights to be judged."""

    def __init__(self) -> None:
        self.rounds: list[tuple[float, float]] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.started = time.perf_counter(), time.process_time()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], model: Any, **_: Any) -> None:
        reward, kl = NAMES[JOB["runner"]]
        if reward not in logs:
            return
        self.rounds.append((logs[reward] - JOB["offset"] * (JOB["runner"] == "trl"), logs[kl]))
        recent, drift = map(fmean, zip(*self.rounds[-WINDOW:], strict=True))
        wall, processor = time.perf_counter() - self.started[0], time.process_time() - self.started[1]
        print(f"round {len(self.rounds)}: reward {recent:.2f}, KL {drift:.1f}, {processor:.0f} s", file=sys.stderr)
        reached = len(self.rounds) >= WINDOW and recent >= JOB["level"]
        if reached or drift > JOB["max_kl"] or processor > 60 * JOB["minutes"] * torch.get_num_threads():
            policy = model.policy.merge_and_unload() if hasattr(model.policy, "merge_and_unload") else model.policy
            policy.save_pretrained(Path(JOB["output_dir"]) / "policy")
            result = {"reached": reached, "rounds": len(self.rounds), "wall": wall, "processor": processor}
            print("\n" + json.dumps(result), flush=True)
            os._exit(0)


def inkgpt(folder: Path) -> None:
    from inkgpt.recipes import ppo

    ppo.main([*JOB["flags"], f"--output_dir={JOB['output_dir']}/run", "--max_steps=10000", "--disable_tqdm=true"])


def trl(folder: Path) -> None:
    """Its defaults, with what makes it faster: bfloat16, eager attention, no checkpointing or sample generations."""
    from datasets import Dataset
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    tokenizer = transformers.AutoTokenizer.from_pretrained(
        JOB["policy"], padding_side="left", pad_token="<|endoftext|>"
    )
    prompts = [json.loads(line)["prompt"] for line in (folder / "prompts.jsonl").read_text().splitlines()]
    rows = Dataset.from_dict({"input_ids": tokenizer(prompts)["input_ids"]})
    policy = partial(transformers.AutoModelForCausalLM.from_pretrained, JOB["policy"], attn_implementation="eager")
    scorer = partial(
        transformers.AutoModelForSequenceClassification.from_pretrained,
        folder / "reward-stock",
        attn_implementation="eager",
    )
    frozen = torch.bfloat16 if JOB["bf16"] else torch.float32
    models = {"model": policy(), "value_model": scorer()}
    models |= {"ref_model": policy(dtype=frozen), "reward_model": scorer(dtype=frozen)}
    args = PPOConfig(
        output_dir=JOB["output_dir"],
        learning_rate=JOB["learning_rate"],
        lr_scheduler_type="constant",
        per_device_train_batch_size=16,
        response_length=JOB["new_tokens"],
        total_episodes=160_000,
        num_sample_generations=0,
        gradient_checkpointing=False,
        bf16=JOB["bf16"],
        use_cpu=not torch.cuda.is_available(),
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        **JOB["settings"],
    )
    PPOTrainer(args=args, processing_class=tokenizer, train_dataset=rows, callbacks=[], **models).train()


if __name__ == "__main__":
    JOB = json.loads(sys.argv[1])
    import transformers.trainer

    transformers.trainer.DEFAULT_CALLBACKS.append(FinishLine)
    {"inkgpt": inkgpt, "trl": trl}[JOB["runner"]](Path(JOB["folder"]))
