"""DPO and GRPO against TRL's own trainers, and as users run them."""

import json
import math

import pytest
import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from inkgpt.modeling.loading import load_model
from support.recipes import (
    build_trainer,
    first_step,
    preference_rows,
    results,
    run_recipe,
    saved_weights,
    stock_settings,
    write_rows,
)

ROWS = preference_rows(8)
# An earlier exchange, whose answer must not count as part of either reply.
ROWS[0]["prompt"] = [*ROWS[1]["prompt"], *ROWS[1]["chosen"], *ROWS[0]["prompt"]]


def spread(completion_ids, **_):
    return [sum(ids) % 7 for ids in completion_ids]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data") / "pairs.jsonl", ROWS)


@pytest.fixture(scope="module")
def chat_model(tiny_base, chat_data, tmp_path_factory):
    return run_recipe("sft", tiny_base, chat_data, tmp_path_factory.mktemp("chat"), max_steps=20, learning_rate=1e-2)


@pytest.fixture(scope="module")
def functions(tmp_path_factory):
    path = tmp_path_factory.mktemp("functions") / "mine.py"
    path.write_text(
        "def spread(completion_ids): return [sum(ids) % 7 for ids in completion_ids]\n"
        "def kind(completions): return [c[0]['content'].count('e') for c in completions]\n"
    )
    return path


def nudged(model):
    """Away from its reference, where every loss would be the same and the KL term would vanish."""
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    return model


def assert_same_step(actual, expected):
    assert actual[0] == pytest.approx(expected[0], abs=1e-5, rel=1e-5)
    torch.testing.assert_close(actual[1], expected[1], atol=2e-5, rtol=1e-3)
    assert all(gradient.any() for gradient in actual[1].values())


@pytest.mark.parametrize(("loss_type", "tokens"), [("sigmoid", 999), ("sigmoid_norm", 1), ("hinge", 150), ("ipo", 999)])
def test_dpo_gives_the_stock_loss_and_gradients(monkeypatch, chat_model, data, tmp_path, loss_type, tokens):
    settings = {"loss_type": loss_type, "beta": 0.3, "max_steps": 1, "max_grad_norm": 0}
    ours = build_trainer(monkeypatch, "dpo", chat_model, data, tmp_path, max_tokens_per_micro_batch=tokens, **settings)
    nudged(ours.model)
    actual = first_step(ours)

    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    # TRL would also score the line break that the template puts after the end of a turn, which no model ever says.
    rows = []
    for row in ROWS:
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, tokenize=False)
        rows.append({"prompt": prompt} | {side: row[side][0]["content"] for side in ("chosen", "rejected")})
    args = trl.DPOConfig(**stock_settings(tmp_path / "stock") | settings)
    models = nudged(load_model(chat_model)), load_model(chat_model)
    stock = trl.DPOTrainer(*models, args, None, Dataset.from_list(rows), processing_class=tokenizer)
    assert_same_step(actual, first_step(stock))


@pytest.mark.parametrize(
    ("settings", "tokens"),
    [
        ({"loss_type": "dapo", "scale_rewards": "group"}, 999),
        ({"loss_type": "grpo", "scale_rewards": "batch"}, 1),
        ({"loss_type": "dr_grpo", "scale_rewards": "none"}, 60),
    ],
)
def test_grpo_gives_the_stock_loss_and_gradients(monkeypatch, chat_model, data, functions, tmp_path, settings, tokens):
    settings = settings | {"beta": 0.5, "temperature": 1.2, "num_generations": 4, "max_completion_length": 8}
    settings |= {"per_device_train_batch_size": 32, "max_steps": 1, "max_grad_norm": 0}
    flags = {"reward_funcs": f"{functions}:spread", "missing_eos_penalty": 0, "max_tokens_per_micro_batch": tokens}
    ours = build_trainer(monkeypatch, "grpo", chat_model, data, tmp_path, **settings, **flags)
    nudged(ours.model)
    sampled, answer = [], ours.answer
    monkeypatch.setattr(ours, "answer", lambda *args: sampled.extend(answer(*args)) or sampled)
    actual = first_step(ours)
    assert len({len(episode["reply_ids"]) for episode in sampled}) > 1

    def same_replies(prompts, trainer):
        replies = [episode["reply_ids"] for episode in sampled]
        starts = [episode["input_ids"][: -len(episode["reply_ids"])] for episode in sampled]
        return {"prompt_ids": starts, "completion_ids": replies, "logprobs": None}

    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    stock = trl.GRPOTrainer(
        nudged(load_model(chat_model)),
        spread,
        trl.GRPOConfig(**stock_settings(tmp_path / "stock") | settings),
        Dataset.from_list([{"prompt": row["prompt"]} for row in ROWS]),
        rollout_func=same_replies,
    )
    assert_same_step(actual, first_step(stock))


@pytest.mark.parametrize("use_peft", [False, True])
@pytest.mark.parametrize("bf16", [False, True])
def test_the_reference_is_the_sft_model_and_not_its_base(
    monkeypatch, tiny_base, data, functions, tmp_path, use_peft, bf16
):
    sft = run_recipe("sft", tiny_base, data, tmp_path / "sft", use_peft=True, learning_rate=1e-2, max_steps=3)
    flags = {"use_peft": use_peft, "bf16": bf16, "max_steps": 1}
    assert first_step(build_trainer(monkeypatch, "dpo", sft, data, tmp_path / "dpo", **flags))[0] == pytest.approx(
        math.log(2), abs=1e-6
    )
    flags |= {"reward_funcs": f"{functions}:spread", "max_completion_length": 4}
    assert results(run_recipe("grpo", sft, data, tmp_path / "grpo", **flags))["train_kl"] == 0


@pytest.mark.parametrize("use_peft", [False, True])
def test_dpo_prefers_the_chosen_reply_to_new_prompts(chat_model, chat_data, tmp_path, use_peft):
    flags = {"learning_rate": 2e-3, "eval_strategy": "epoch", "eval_fraction": 0.4, "num_train_epochs": 2}
    figures = results(run_recipe("dpo", chat_model, chat_data, tmp_path, use_peft=use_peft, **flags))
    assert figures["start_eval_accuracy"] == 0.5
    assert figures["eval_accuracy"] > 0.85
    assert AutoModelForCausalLM.from_pretrained(tmp_path).can_generate()


def test_dpo_on_plain_text_scores_every_token_of_a_pair_with_no_prompt(monkeypatch, tiny_base, tmp_path):
    pairs = write_rows(tmp_path / "pairs.jsonl", [{"chosen": "good", "rejected": "one plus two"}])
    trainer = build_trainer(monkeypatch, "dpo", tiny_base, pairs, tmp_path / "out")
    example, decode = trainer.train_dataset[0], trainer.processing_class.decode
    assert [decode(example[f"{side}_labels"][1:]) for side in ("chosen", "rejected")] == ["good", "one plus two"]
    assert trainer.processing_class.chat_template is None


@pytest.mark.parametrize("use_peft", [False, True])
def test_grpo_raises_the_held_out_reward(chat_model, chat_data, functions, tmp_path, use_peft):
    flags = {"reward_funcs": f"{functions}:kind", "max_completion_length": 8, "max_steps": 10, "num_iterations": 2}
    flags |= {"learning_rate": 3e-3, "eval_strategy": "steps", "eval_fraction": 0.4, "stop_on_collapse": False}
    figures = results(run_recipe("grpo", chat_model, chat_data, tmp_path, use_peft=use_peft, **flags))
    assert figures["eval_reward"] > figures["start_eval_reward"] + 0.5
    history = json.loads((tmp_path / "trainer_state.json").read_text())["log_history"]
    assert any(entry.get("clip_fraction") for entry in history)  # the second pass is measured against the first


@pytest.mark.parametrize("recipe", ["dpo", "grpo"])
def test_resumed_equals_unbroken(chat_model, data, functions, tmp_path, recipe):
    flags = {"learning_rate": 3e-3, "lr_scheduler_type": "constant", "per_device_train_batch_size": 4}
    if recipe == "grpo":
        flags |= {"reward_funcs": f"{functions}:spread", "max_completion_length": 6, "target_kl": 1e-3}
    whole = run_recipe(recipe, chat_model, data, tmp_path / "whole", max_steps=5, **flags)
    for steps in (3, 5):
        resumed = run_recipe(recipe, chat_model, data, tmp_path / "resumed", max_steps=steps, **flags)
    torch.testing.assert_close(saved_weights(resumed), saved_weights(whole), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("recipe", "flags", "message"),
    [
        ("dpo", {"label_smoothing": 0.1}, "--label_smoothing is not supported by dpo"),
        ("grpo", {"top_p": 0.9, "use_vllm": True}, "--top_p is not supported.*--use_vllm is not"),
        ("grpo", {"num_generations": 5}, "divide --per_device"),
        ("grpo", {"reward_funcs": "number"}, r"pairs.jsonl, line 1: .* one plain number"),
        ("dpo", {"use_peft": True, "num_virtual_tokens": 4}, "is for sft"),
    ],
)
def test_what_cannot_be_done_is_refused(chat_model, data, tmp_path, recipe, flags, message):
    with pytest.raises(SystemExit, match=message):
        run_recipe(recipe, chat_model, data, tmp_path, **flags)


def test_under_lora_dpo_s_reference_adds_no_weights(monkeypatch, tiny_base, tmp_path):
    pairs = write_rows(tmp_path / "pairs.jsonl", preference_rows(4, chat=False))
    trainer = build_trainer(monkeypatch, "dpo", tiny_base, pairs, tmp_path / "out", use_peft=True, bf16=True)
    policy, reference = (
        {weight.data_ptr() for weight in model.parameters() if weight.ndim == 2 and not weight.requires_grad}
        for model in (trainer.model, trainer.ref_model)
    )
    assert reference and reference == policy
