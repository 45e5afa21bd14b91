"""Architectures that InkGPT does not convert go through the recipes, and come out as their own class."""

import json
import math

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from inkgpt.modeling.inference import Engine
from inkgpt.modeling.loading import load_model
from inkgpt.modeling.scoring import compute_rewards
from inkgpt.recipes import generate
from inkgpt.tokenizer import encode_chat
from support.architectures import ARCHITECTURES, build_architecture
from support.engines import plain_greedy
from support.recipes import preference_rows, results, run_recipe, save_tiny_model, write_rows

HELD_OUT = preference_rows(66)[64:]


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_sft_reward_dpo_ppo_and_generate(monkeypatch, chat_data, tmp_path, capsys, model_type):
    monkeypatch.setattr("gc.collect", lambda *_: 0)
    base, held_out = save_tiny_model(tmp_path / "base", build_architecture(model_type)), tmp_path / "held_out.jsonl"
    flags = {
        "max_steps": 2,
        "per_device_train_batch_size": 3,
        "use_peft": len(model_type) % 2 == 0 or "4" in model_type,
    }
    evaluated = flags | {"eval_strategy": "epoch", "eval_dataset_name": write_rows(held_out, HELD_OUT)}

    sft = run_recipe("sft", base, chat_data, tmp_path / "sft", learning_rate=3e-3, **evaluated)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(sft), AutoTokenizer.from_pretrained(sft)
    rows = [encode_chat(tokenizer, row["prompt"] + row["chosen"]) for row in HELD_OUT]
    counts = [sum(label != -100 for label in row["labels"]) for row in rows]
    losses = [model(**{name: torch.tensor([ids]) for name, ids in row.items()}).loss.item() for row in rows]
    assert model.config.model_type == model_type
    assert results(sft)["eval_loss"] == pytest.approx(np.average(losses, weights=counts), abs=1e-4)
    assert results(sft)["eval_loss"] < results(sft)["start_eval_loss"]

    dpo = run_recipe("dpo", sft, chat_data, tmp_path / "dpo", **evaluated)
    assert results(dpo)["start_eval_loss"] == pytest.approx(math.log(2), abs=1e-4)
    reward = run_recipe("reward", sft, chat_data, tmp_path / "reward", **flags)
    if model_type == "granite":  # transformers has no classifier for it, so the directory holds the code of one
        judge = AutoModelForSequenceClassification.from_pretrained(reward, trust_remote_code=True)
        input_ids = torch.tensor([rows[0]["input_ids"]])
        expected = compute_rewards(load_model(reward, "reward"), [input_ids.tolist()])
        torch.testing.assert_close(judge(input_ids).logits[0] - judge.config.score_offset, expected)
    online = {"reward_model_name_or_path": reward, "max_completion_length": 4}
    ppo = run_recipe("ppo", sft, chat_data, tmp_path / "ppo", **flags | online)
    history = json.loads((ppo / "trainer_state.json").read_text(encoding="utf-8"))["log_history"]
    assert history[0]["kl"] == pytest.approx(0, abs=1e-5) != history[1]["kl"]

    prompts, policy = (
        [row["input_ids"][:length] for row, length in zip(rows, (14, 3), strict=True)],
        AutoModelForCausalLM.from_pretrained(ppo),
    )
    assert Engine(ppo, dtype=torch.float32).generate_ids(prompts, max_new_tokens=4) == plain_greedy(
        policy, prompts, [4, 4]
    )
    capsys.readouterr()
    generate.main([f"--model_name_or_path={ppo}", "--prompt", "one", "two", "--max_new_tokens=2"])
    assert len(capsys.readouterr().out.splitlines()) == 2


@pytest.mark.parametrize("flags", [{}, {"load_in_4bit": True}], ids=str)
def test_a_16_bit_base_samples_beside_its_float32_adapter(chat_data, tmp_path, flags):
    base = save_tiny_model(tmp_path / "base", build_architecture("gemma2"))
    online = {"reward_funcs": "support.gpu.reward_length", "max_completion_length": 3, "per_device_train_batch_size": 2}
    output = run_recipe(
        "ppo", base, chat_data, tmp_path / "ppo", max_steps=1, use_peft=True, bf16=True, **online | flags
    )
    assert results(output)["train_kl"] == pytest.approx(0, abs=0.02)
