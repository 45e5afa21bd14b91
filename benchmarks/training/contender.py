"""Run one trainer on one prepared workload, a step at a time. Peers' code never imports InkGPT."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

LORA = {"r": 16, "lora_alpha": 32, "lora_dropout": 0.0}
PPO = {"num_ppo_epochs": 4, "num_mini_batches": 1, "kl_coef": 0.05, "temperature": 0.7, "learning_rate": 3e-6}
GRPO = {"num_generations": 4, "beta": 0.04, "temperature": 0.7}
NEW_TOKENS = 32


class Turns(transformers.TrainerCallback):
    """After each step, reports and waits for its next turn. Ends the process when its input is closed."""

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        # ru_maxrss would count the parent's memory at the fork too.
        resident = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
        peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else resident
        losses = [entry["loss"] for entry in state.log_history if "loss" in entry]
        print("\nSTEP" + json.dumps({"peak": peak, "losses": losses}), flush=True)
        if not sys.stdin.readline():
            os._exit(0)


def shared_settings(folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    micro = settings.pop("micro_batch", JOB["batch"])
    batch = {"per_device_train_batch_size": micro, "gradient_accumulation_steps": JOB["batch"] // micro}
    schedule = {"learning_rate": 2e-5, "lr_scheduler_type": "constant", "num_train_epochs": 1, "logging_steps": 1}
    place = {"output_dir": str(folder / f"out-{os.getpid()}"), "use_cpu": not torch.cuda.is_available()}
    rest = {
        "bf16": JOB["bf16"],
        "train_sampling_strategy": "sequential",
        "save_strategy": "steps",
        "disable_tqdm": True,
    }
    return batch | schedule | place | rest | settings


def inkgpt(folder: Path, settings: dict[str, Any]) -> None:
    from inkgpt.__main__ import main

    flags = shared_settings(folder, settings) | {"eval_strategy": "no", "use_peft": JOB["lora"]}
    flags["model_name_or_path"] = folder / ("reward" if JOB["recipe"] == "reward" else "causal_lm")
    flags["dataset_name"] = folder / "records.jsonl"
    if JOB["recipe"] == "reward":
        flags["center_rewards_coefficient"] = 0
    if JOB["recipe"] == "grpo":
        flags["per_device_train_batch_size"] *= GRPO["num_generations"]
    if JOB["recipe"] in ("ppo", "grpo"):
        flags |= (PPO if JOB["recipe"] == "ppo" else GRPO) | {
            "reward_model_name_or_path": folder / "reward",
            "max_completion_length": NEW_TOKENS,
            "target_kl": 0,
        }
        # The peer generates every reply to full length, so ours may not stop early either.
        from inkgpt.recipes.training import online_trainer

        online_trainer.stop_token_ids = lambda *_: []
    main([JOB["recipe"], *(f"--{name}={value}" for name, value in flags.items())])


def load(folder: Path, settings: dict[str, Any], head: str) -> tuple[Any, Any, Any]:
    from datasets import Dataset

    auto = transformers.AutoModelForCausalLM if head == "causal_lm" else transformers.AutoModelForSequenceClassification
    config = transformers.AutoConfig.from_pretrained(folder / head)
    if not settings.pop("dropout", False):
        config.update({name: 0.0 for name in config.to_dict() if name.endswith("pdrop")})
    dtype = torch.bfloat16 if settings.pop("narrow_base", False) and JOB["bf16"] else torch.float32
    model = auto.from_pretrained(
        folder / head, config=config, dtype=dtype, attn_implementation=settings.pop("attention", None)
    )
    if JOB["lora"]:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **LORA))
    rows = Dataset.from_list(json.loads((folder / "rows.json").read_text(encoding="utf-8")))
    return model, transformers.AutoTokenizer.from_pretrained(folder / head), rows


def frozen_settings(settings: dict[str, Any]) -> dict[str, Any]:
    return {"attention": settings.get("attention"), "narrow_base": settings.pop("narrow_reference", False)}


def trl(folder: Path, settings: dict[str, Any]) -> None:
    import trl

    is_sft = JOB["recipe"] == "sft"
    model, tokenizer, rows = load(folder, settings, "causal_lm" if is_sft else "reward")
    config, trainer = (trl.SFTConfig, trl.SFTTrainer) if is_sft else (trl.RewardConfig, trl.RewardTrainer)
    args = config(**shared_settings(folder, settings), max_length=None)
    trainer(model, args, train_dataset=rows, processing_class=tokenizer).train()


def trainer(folder: Path, settings: dict[str, Any]) -> None:
    model, tokenizer, rows = load(folder, settings, "causal_lm")
    args = transformers.TrainingArguments(**shared_settings(folder, settings))
    transformers.Trainer(model, args, transformers.DataCollatorForSeq2Seq(tokenizer), rows).train()


def litgpt(folder: Path, settings: dict[str, Any]) -> None:
    """Its model and loss in the loop of `litgpt finetune_full`, whose own data modules take no token ids."""
    from lightning import Fabric
    from litgpt import GPT, Config
    from litgpt.scripts.convert_hf_checkpoint import copy_weights_hf_llama
    from litgpt.utils import chunked_cross_entropy

    stock, _, rows = load(folder, settings, "causal_lm")
    config, weights = Config.from_name("SmolLM2-135M", padded_vocab_size=stock.config.vocab_size), {}
    copy_weights_hf_llama(config, {}, weights, stock.state_dict())
    model = GPT(config)
    model.load_state_dict(weights)
    model.lm_head.weight = model.transformer.wte.weight  # it would untie them, and have more to update
    del stock, weights
    fabric = Fabric(devices=1, precision="bf16-mixed" if JOB["bf16"] else "32-true")
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), 2e-5, fused=True))
    turns, state = Turns(), transformers.TrainerState()
    for number, row in enumerate(rows, start=1):
        ids, labels = torch.tensor([[row["input_ids"]], [row["labels"]]], device=fabric.device)
        fabric.backward(chunked_cross_entropy(model(ids)[:, :-1], labels[:, 1:]) / JOB["batch"])
        if number % JOB["batch"] == 0:
            optimizer.step()
            optimizer.zero_grad()
            turns.on_step_end(None, state, None)


def trl_dpo(folder: Path, settings: dict[str, Any]) -> None:
    import trl

    frozen = frozen_settings(settings)
    model, tokenizer, rows = load(folder, settings, "causal_lm")

    def apart(row: dict[str, list[int]]) -> dict[str, list[int]]:
        start = next(place for place, label in enumerate(row["chosen_labels"]) if label != -100)
        return {"prompt_ids": row["chosen_ids"][:start]} | {
            side: row[side][start:] for side in ("chosen_ids", "rejected_ids")
        }

    class Tokenized(trl.DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
            return dataset.map(apart)

    args = trl.DPOConfig(**shared_settings(folder, settings), max_length=None)
    Tokenized(model, load(folder, frozen, "causal_lm")[0], args, train_dataset=rows, processing_class=tokenizer).train()


def trl_grpo(folder: Path, settings: dict[str, Any]) -> None:
    import trl

    frozen = frozen_settings(settings)
    judge = load(folder, dict(frozen), "reward")[0]
    model, tokenizer, rows = load(folder, settings, "causal_lm")
    rows = rows.map(lambda row: {"prompt": tokenizer.decode(row["prompt_ids"])}, remove_columns="prompt_ids")
    own = {"max_completion_length": NEW_TOKENS, "generation_kwargs": {"min_new_tokens": NEW_TOKENS}}
    flags = shared_settings(folder, settings) | GRPO | own
    flags["per_device_train_batch_size"] *= GRPO["num_generations"]
    trainer = trl.GRPOTrainer(model, judge, trl.GRPOConfig(**flags), rows)
    if frozen["narrow_base"] and JOB["bf16"]:
        trainer.ref_model.bfloat16()
    trainer.train()


def trl_ppo(folder: Path, settings: dict[str, Any]) -> None:
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    frozen = frozen_settings(settings)
    policy, tokenizer, rows = load(folder, settings, "causal_lm")
    reference, judge = (load(folder, dict(frozen), head)[0] for head in ("causal_lm", "reward"))
    critic = load(folder, frozen | {"narrow_base": False}, "reward")[0]
    tokenizer.padding_side = "left"
    own = {"response_length": NEW_TOKENS, "num_sample_generations": 0, "total_episodes": len(rows)}
    args = PPOConfig(**shared_settings(folder, settings) | PPO | own)
    rows = rows.rename_column("prompt_ids", "input_ids")
    models = {"model": policy, "ref_model": reference, "reward_model": judge, "value_model": critic}
    PPOTrainer(args=args, processing_class=tokenizer, train_dataset=rows, callbacks=[], **models).train()


if __name__ == "__main__":
    JOB = json.loads(sys.argv[1])
    import transformers.trainer

    transformers.trainer.DEFAULT_CALLBACKS.append(Turns)
    runners = {runner.__name__: runner for runner in (inkgpt, trl, trainer, litgpt, trl_dpo, trl_grpo, trl_ppo)}
    runners[JOB["runner"]](Path(JOB["folder"]), JOB["settings"])
