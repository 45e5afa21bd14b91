"""Tiny models and data, and the recipes run on them in this process."""

import json
import random
from importlib import import_module

import torch
from safetensors.torch import load_file
from transformers import TrainerCallback

from inkgpt.modeling import InkGPTConfig, InkGPTForCausalLM
from support.tokenizers import tiny_tokenizer

SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
WORDS = ["the", "capital", "of", "France", "is", "one", "plus", "two", "hello", "你好"]


def tiny_config(**changes):
    sizes = {"vocab_size": 320, "num_key_value_heads": 2, "max_position_embeddings": 256, "eos_token_id": 0}
    return InkGPTConfig(**SHAPE | sizes | changes)


def save_tiny_model(folder, model=None, **changes):
    """A base model: random weights, and a tokenizer with no chat template."""
    torch.manual_seed(0)
    (model or InkGPTForCausalLM(tiny_config(**changes))).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def preference_rows(count, *, chat=True):
    """Prompts of uneven length. The better reply says "good", and is as often the shorter as the longer."""
    draw = random.Random(0)

    def text(role, *ending):
        content = " ".join([*draw.choices(WORDS, k=draw.randint(1, 5)), *ending])
        return [{"role": role, "content": content}] if chat else content + " "

    return [
        {"prompt": text("user", str(n)), "chosen": text("assistant", "good"), "rejected": text("assistant", "no")}
        for n in range(count)
    ]


def write_rows(path, rows):
    """Preference rows serve every recipe: SFT learns the chosen replies, and PPO takes the prompts."""
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def recipe_flags(model, data, output_dir, **flags):
    quick = {"bf16": False, "use_cpu": True, "disable_tqdm": True, "eval_strategy": "no"}
    places = {"model_name_or_path": model, "dataset_name": data, "output_dir": output_dir}
    return [f"--{name}={value}" for name, value in (quick | places | flags).items() if value is not None]


def run_recipe(name, model, data, output_dir, **flags):
    import_module(f"inkgpt.recipes.{name}").main(recipe_flags(model, data, output_dir, **flags))
    return output_dir


def build_trainer(monkeypatch, name, model, data, output_dir, **flags):
    """The trainer exactly as the recipe sets it up, before any training."""
    built = []
    with monkeypatch.context() as patch:
        patch.setattr("inkgpt.recipes.training.run.Run.train", lambda run, trainer, *_, **__: built.append(trainer))
        run_recipe(name, model, data, output_dir, **flags)
    return built[0]


def saved_weights(folder):
    return load_file(folder / "model.safetensors")


def results(folder):
    return json.loads((folder / "all_results.json").read_text(encoding="utf-8"))


def stock_settings(folder):
    return {
        "output_dir": folder,
        "use_cpu": True,
        "bf16": False,
        "max_steps": 1,
        "max_grad_norm": 0,
        "save_strategy": "no",
    }


def first_step(trainer):
    """The loss, and the gradients as the optimizer gets them."""
    gradients = {}

    class Watch(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            gradients.update({name: p.grad.clone() for name, p in model.named_parameters() if p.requires_grad})

    trainer.add_callback(Watch())
    return trainer.train().training_loss, gradients
