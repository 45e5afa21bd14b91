import json
import math

import pytest
import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, pipeline

from inkgpt.recipes.training.run import Run
from support.recipes import results, run_recipe, save_tiny_model, saved_weights, write_rows
from support.stock_models import stock_model
from support.tokenizers import tokenizer_with_template

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
TOKENS = torch.tensor([[320, 5, 9, 321, 7]])  # with both of the template's added tokens


def other_family():
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt_neox", vocab_size=320, eos_token_id=0, **shape))


@pytest.mark.parametrize("use_peft", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_a_base_model_learns_to_answer_and_stop(tmp_path, use_peft, tied):
    base = save_tiny_model(tmp_path / "base", tie_word_embeddings=tied, initializer_range=0.1)
    data = write_rows(tmp_path / "d.jsonl", [{"messages": [*QUESTION, {"role": "assistant", "content": "Paris."}]}])
    out = run_recipe("sft", base, data, tmp_path / "out", use_peft=use_peft, max_steps=80, learning_rate=5e-3)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(out), AutoTokenizer.from_pretrained(out)
    inputs = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    reply = model.generate(**inputs, max_new_tokens=20)[0, inputs["input_ids"].shape[1] :]
    assert tokenizer.decode(reply) == "Paris.<|im_end|>"
    assert model.config.use_cache
    assert (
        pipeline("text-generation", str(out))(QUESTION, do_sample=False)[0]["generated_text"][-1]["content"] == "Paris."
    )


@pytest.mark.parametrize(
    "build",
    [
        lambda: None,
        lambda: stock_model("gpt2"),
        lambda: stock_model("qwen2"),
        lambda: stock_model("llama"),
        other_family,
    ],
    ids=["inkgpt-resized", "gpt2", "qwen2-untied", "llama-tied", "stock-class"],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_live_merged_and_adapter_models_agree(monkeypatch, tmp_path, chat_data, build):
    trainers, train = [], Run.train
    monkeypatch.setattr(
        Run, "train", lambda run, trainer, *rest: trainers.append(trainer) or train(run, trainer, *rest)
    )
    base = save_tiny_model(tmp_path / "base", build())
    out = run_recipe("sft", base, chat_data, tmp_path / "out", use_peft=True, max_steps=3, learning_rate=1e-2)
    live = trainers[0].model.eval()(TOKENS).logits
    named = json.loads((out / "adapter" / "adapter_config.json").read_text())["base_model_name_or_path"]
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(named), out / "adapter")
    for model in (AutoModelForCausalLM.from_pretrained(out), adapted):
        torch.testing.assert_close(model(TOKENS).logits, live, atol=1e-4, rtol=1e-4)
    with adapted.disable_adapter():
        assert not torch.allclose(adapted(TOKENS).logits, live, atol=1e-2)


@pytest.mark.parametrize("use_peft", [False, True])
def test_a_small_update_survives_a_bfloat16_checkpoint_and_bfloat16_arithmetic(tmp_path, chat_data, use_peft):
    stock = stock_model("llama").bfloat16()
    base = save_tiny_model(tmp_path / "base", stock)
    flags = {"use_peft": use_peft, "bf16": True, "max_steps": 1, "warmup_steps": 0, "learning_rate": 3e-6}
    name = "model.layers.0.mlp.up_proj.weight"
    change = (
        saved_weights(run_recipe("sft", base, chat_data, tmp_path / "out", **flags))[name] - stock.state_dict()[name]
    )
    assert change.dtype == torch.float32
    assert 1e-7 < change.abs().median() < 1e-5


def test_lora_in_bfloat16_merges_into_the_unrounded_base(tiny_base, chat_data, tmp_path):
    out = run_recipe("sft", tiny_base, chat_data, tmp_path, use_peft=True, bf16=True, max_steps=1, learning_rate=0)
    name = "model.layers.0.mlp.up_proj.weight"
    assert torch.equal(saved_weights(out)[name], saved_weights(tiny_base)[name])


@pytest.mark.parametrize("use_peft", [False, True])
def test_bfloat16_follows_the_float32_loss_curve(tiny_base, chat_data, tmp_path, use_peft):
    def curve(bf16):
        flags = {"bf16": bf16, "use_peft": use_peft, "max_steps": 12, "learning_rate": 3e-3, "logging_steps": 1}
        out = run_recipe("sft", tiny_base, chat_data, tmp_path / str(bf16), max_tokens_per_micro_batch=150, **flags)
        return [entry["loss"] for entry in json.loads((out / "trainer_state.json").read_text())["log_history"]]

    plain = curve(False)
    assert plain[-1] < plain[0] - 0.1
    assert curve(True) == pytest.approx(plain, abs=0.01)


@pytest.mark.parametrize("use_dora", [False, True])
def test_without_a_compiler_it_trains_uncompiled(monkeypatch, tiny_base, chat_data, tmp_path, use_dora):
    monkeypatch.setenv("CXX", str(tmp_path / "missing"))
    flags = {"use_peft": True, "use_dora": use_dora, "max_steps": 1}
    asked, plain = (
        results(run_recipe("sft", tiny_base, chat_data, tmp_path / str(on), torch_compile=on, **flags))
        for on in (True, False)
    )
    assert asked["train_loss"] == plain["train_loss"]


def test_held_out_loss_is_reported_before_and_after(tiny_base, chat_data, tmp_path):
    figures = results(run_recipe("sft", tiny_base, chat_data, tmp_path, eval_strategy="epoch", learning_rate=1e-2))
    assert figures["start_eval_loss"] == pytest.approx(math.log(322), abs=0.1)
    assert figures["eval_loss"] < figures["start_eval_loss"] - 0.5
    assert "eval_loss" in (tmp_path / "README.md").read_text().replace("\\", "")


def test_a_models_own_template_is_kept(tmp_path, chat_data):
    base, tokenizer = save_tiny_model(tmp_path / "base", stock_model("llama")), tokenizer_with_template("llama3")
    tokenizer.save_pretrained(base)
    out = run_recipe("sft", base, chat_data, tmp_path / "out", max_steps=1)
    assert AutoTokenizer.from_pretrained(out).chat_template == tokenizer.chat_template
    stops = AutoModelForCausalLM.from_pretrained(out).generation_config.eos_token_id
    assert tokenizer.convert_tokens_to_ids("<|eot_id|>") in stops


def test_a_run_of_one_step_learns(tiny_base, chat_data, tmp_path):
    name = "model.layers.0.mlp.up_proj.weight"
    trained = saved_weights(run_recipe("sft", tiny_base, chat_data, tmp_path, max_steps=1))
    assert not torch.equal(trained[name], saved_weights(tiny_base)[name])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"lora_r": 4}, "add --use_peft"),
        ({"use_peft": True, "lora_target_modules": "embed_tokens"}, "choose from down_proj gate_proj"),
        ({"report_to": "nowhere"}, "nowhere is unknown or not installed"),
        ({"max_steps": 0}, "--max_steps must be above 0"),
        ({"lr_scheduler_type": "cosine", "lr_scheduler_kwargs": '{"depth": 1}'}, "--lr_scheduler_kwargs"),
    ],
)
def test_a_mistaken_flag_gets_one_line(tiny_base, chat_data, tmp_path, flags, message):
    with pytest.raises(SystemExit, match=message):
        run_recipe("sft", tiny_base, chat_data, tmp_path, **flags)


def test_a_base_with_another_config_is_another_model(tmp_path, chat_data):
    run_recipe("sft", save_tiny_model(tmp_path / "base"), chat_data, tmp_path / "out", max_steps=1)
    changed = save_tiny_model(tmp_path / "base", rope_parameters={"rope_type": "default", "rope_theta": 5.0})
    with pytest.raises(SystemExit, match="the model differs"):
        run_recipe("sft", changed, chat_data, tmp_path / "out", max_steps=2)
