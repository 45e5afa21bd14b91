"""Every method of fine-tuning ends in a folder that stock transformers runs as it was trained."""

import pytest
import torch
from peft import PeftModel, PromptTuningConfig, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from inkgpt.modeling.kernels.quantization import Int8Linear
from inkgpt.tokenizer import encode_chat
from support.recipes import build_trainer, preference_rows, results, run_recipe, write_rows

HELD_OUT = [{"messages": row["prompt"] + row["chosen"]} for row in preference_rows(66)[64:]]
METHODS = {
    "dora": {"use_dora": True},
    "int8": {"load_in_8bit": True},
    "int8 dora": {"load_in_8bit": True, "use_dora": True},
    "nf4": {"load_in_4bit": True},
    "nf4 dora": {"load_in_4bit": True, "use_dora": True},
    "prompt": {"num_virtual_tokens": 4},
}


@pytest.fixture(scope="module")
def chat_model(tiny_base, chat_data, tmp_path_factory):
    return run_recipe("sft", tiny_base, chat_data, tmp_path_factory.mktemp("chat"), max_steps=8, learning_rate=3e-3)


def stock_loss(model, tokenizer):
    rows = [encode_chat(tokenizer, row["messages"]) for row in HELD_OUT]
    counts = [sum(label != -100 for label in row["labels"]) for row in rows]
    losses = [model(**{name: torch.tensor([ids]) for name, ids in row.items()}).loss.item() for row in rows]
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)


@pytest.mark.parametrize(("method", "is_chat"), [*((name, True) for name in METHODS), ("prompt", False)])
def test_the_folder_and_its_adapter_give_the_trained_loss(tiny_base, chat_model, chat_data, tmp_path, method, is_chat):
    flags = {"eval_strategy": "epoch", "eval_dataset_name": write_rows(tmp_path / "held_out.jsonl", HELD_OUT)}
    flags |= METHODS[method] | {"use_peft": True, "learning_rate": 1e-2}
    out = run_recipe("sft", chat_model if is_chat else tiny_base, chat_data, tmp_path / "out", **flags)
    figures, tokenizer = results(out), AutoTokenizer.from_pretrained(out)
    assert figures["eval_loss"] < figures["start_eval_loss"] - 1e-3
    base = out / "base" if (out / "base").exists() else chat_model
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), out / "adapter")
    for model in (AutoModelForCausalLM.from_pretrained(out), adapted):
        assert stock_loss(model, tokenizer) == pytest.approx(
            figures["eval_loss"], abs={"int8": 3e-3, "nf4": 2e-2}.get(method.split()[0], 1e-5)
        )


def test_a_soft_prompt_is_pefts_prompt_tuning(chat_model, chat_data, tmp_path):
    out = run_recipe("sft", chat_model, chat_data, tmp_path, use_peft=True, num_virtual_tokens=4, max_steps=3)
    ours, messages = AutoModelForCausalLM.from_pretrained(out), HELD_OUT[0]["messages"]
    ids, plain = (
        AutoTokenizer.from_pretrained(name).apply_chat_template(messages, return_tensors="pt")
        for name in (out, chat_model)
    )
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    stock = get_peft_model(AutoModelForCausalLM.from_pretrained(chat_model), config)
    stock.prompt_encoder["default"].embedding.weight.data = ours.get_input_embeddings()(ids["input_ids"][0, :4]).data
    words = len(AutoTokenizer.from_pretrained(chat_model))
    torch.testing.assert_close(
        ours(**ids).logits[..., :words], stock(**plain).logits[..., :words], atol=1e-5, rtol=1e-4
    )


def test_an_int8_layer_computes_what_its_widened_weights_would():
    torch.manual_seed(0)
    plain, x = nn.Linear(32, 8), torch.randn(5, 32, requires_grad=True)
    layer = Int8Linear(plain.weight.detach(), plain.bias)
    assert (layer.weight - plain.weight).abs().max() < plain.weight.abs().max() / 127
    outputs = layer(x), nn.functional.linear(x, layer.weight, plain.bias)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(output.square().sum(), x) for output in outputs))


def test_an_int8_base_holds_no_wide_projection(monkeypatch, chat_model, chat_data, tmp_path):
    trainer = build_trainer(monkeypatch, "dpo", chat_model, chat_data, tmp_path, use_peft=True, load_in_8bit=True)
    for model in (trainer.model, trainer.ref_model):
        assert not [name for name, _ in model.named_parameters() if "_proj" in name and "lora" not in name]
