"""TRL's own trainers train our model, and ours give their loss and gradients."""

import copy
import math

import pytest
import torch
import trl
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from inkgpt.modeling.loading import load_model
from support.recipes import build_trainer, first_step, preference_rows, run_recipe, stock_settings, write_rows

ROWS = preference_rows(8)
CONVERSATIONS = [{"messages": row["prompt"] + row["chosen"]} for row in ROWS]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data") / "pairs.jsonl", ROWS)


@pytest.fixture(scope="module")
def chat_model(tiny_base, data, tmp_path_factory):
    return run_recipe("sft", tiny_base, data, tmp_path_factory.mktemp("chat"), max_steps=2)


@pytest.mark.parametrize("recipe", ["sft", "reward"])
@pytest.mark.parametrize("use_peft", [False, True])
@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "max_tokens_per_micro_batch": 90},
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, "max_tokens_per_micro_batch": 1},
        {"activation_checkpointing": True},
    ],
    ids=["8x1", "2x4", "1x8", "checkpointing"],
)
def test_our_trainers_give_the_stock_loss_and_gradients(
    monkeypatch, tiny_base, chat_model, data, tmp_path, recipe, use_peft, flags
):
    # TRL's fused head cannot read the tokens that LoRA trains for a new template.
    start = chat_model if (recipe, use_peft) == ("sft", True) else tiny_base
    ours = build_trainer(
        monkeypatch, recipe, start, data, tmp_path, use_peft=use_peft, max_steps=1, max_grad_norm=0, **flags
    )
    plain = build_plain_copy(ours.model)
    actual = first_step(ours)  # now, because the next TrainingArguments resets accelerate
    settings = stock_settings(tmp_path / "stock")
    if recipe == "sft":
        trainer, args, rows = trl.SFTTrainer, trl.SFTConfig(**settings, assistant_only_loss=True), CONVERSATIONS
    else:
        trainer, args, rows = trl.RewardTrainer, trl.RewardConfig(**settings, center_rewards_coefficient=0.01), ROWS
    expected = first_step(trainer(plain, args, None, Dataset.from_list(rows), None, ours.processing_class))
    assert actual[0] == pytest.approx(expected[0], abs=1e-5)
    torch.testing.assert_close(actual[1], expected[1], atol=1e-6, rtol=1e-4)
    assert all(gradient.any() for gradient in actual[1].values())


def test_a_system_prompt_is_computed_once_and_gives_the_stock_gradients(monkeypatch, chat_model, tmp_path):
    system = {"role": "system", "content": "Say good or no. " * 5}
    rows = [{"messages": [system, *row["messages"]]} for row in CONVERSATIONS]
    flags = {"max_steps": 1, "max_grad_norm": 0, "max_tokens_per_micro_batch": 300}
    ours = build_trainer(
        monkeypatch, "sft", chat_model, write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "ours", **flags
    )
    plain, computed = build_plain_copy(ours.model), []
    ours.apply_plan()
    ours.model.model.embed_tokens.register_forward_hook(lambda _, ids, __: computed.append(ids[0].numel()))
    actual = first_step(ours)
    assert sum(computed) < 0.6 * ours.sizes.sum()
    assert max(computed) <= 300 < ours.sizes.sum() / len(computed)
    args = trl.SFTConfig(**stock_settings(tmp_path / "stock"), assistant_only_loss=True)
    expected = first_step(trl.SFTTrainer(plain, args, None, Dataset.from_list(rows), None, ours.processing_class))
    assert actual[0] == pytest.approx(expected[0], abs=1e-5)
    torch.testing.assert_close(actual[1], expected[1], atol=1e-6, rtol=1e-4)


def build_plain_copy(model):
    """With the same weights, and none of the fast path's hooks."""
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # at zero, it would hide the gradients of lora_A
            torch.nn.init.normal_(parameter, std=0.05)
    plain = copy.deepcopy(model)
    for module in plain.modules():
        vars(module).pop("forward", None)
    return plain


def assert_trains(trainer):
    before = trainer.model.model.layers[0].mlp.up_proj.weight.clone()
    loss = trainer.train().training_loss
    assert not torch.equal(trainer.model.model.layers[0].mlp.up_proj.weight, before)
    return loss


def test_stock_sft_trains_it_with_packing(chat_model, tmp_path):
    args = trl.SFTConfig(**stock_settings(tmp_path), packing=True, max_length=128)
    assert_trains(trl.SFTTrainer(str(chat_model), args, train_dataset=Dataset.from_list(CONVERSATIONS)))


def test_stock_reward_trainer_trains_it(chat_model, tmp_path):
    model = AutoModelForSequenceClassification.from_pretrained(chat_model, num_labels=1)
    assert_trains(trl.RewardTrainer(model, trl.RewardConfig(**stock_settings(tmp_path)), None, Dataset.from_list(ROWS)))


def test_stock_dpo_trains_it_from_a_loss_of_ln_2(chat_model, tmp_path):
    trainer = trl.DPOTrainer(
        str(chat_model), args=trl.DPOConfig(**stock_settings(tmp_path)), train_dataset=Dataset.from_list(ROWS)
    )
    assert assert_trains(trainer) == pytest.approx(math.log(2), abs=1e-4)


def test_stock_grpo_trains_it(chat_model, tmp_path):
    def variety(completion_ids, **kwargs):
        return [float(sum(ids)) for ids in completion_ids]

    args = trl.GRPOConfig(**stock_settings(tmp_path), num_generations=4, max_completion_length=6, beta=0.1)
    prompts = Dataset.from_list([{"prompt": row["prompt"]} for row in ROWS])
    tokenizer = AutoTokenizer.from_pretrained(chat_model, padding_side="left")
    assert_trains(trl.GRPOTrainer(load_model(chat_model), variety, args, prompts, processing_class=tokenizer))
