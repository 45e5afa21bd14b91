"""The memory plan against live tensors, and what happens when memory is short."""

import random

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from inkgpt.modeling.kernels import placement
from inkgpt.recipes.training import memory, merge
from inkgpt.recipes.training.batches import micro_batches
from support.architectures import build_architecture
from support.live_tensors import LiveTensorBytes
from support.recipes import WORDS, build_trainer, first_step, run_recipe, save_tiny_model, saved_weights, write_rows

SHAPE = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "head_dim": 32, "vocab_size": 4096}
ONLINE = {"reward_funcs": "support.gpu.reward_length", "max_completion_length": 6, "per_device_train_batch_size": 8}


@pytest.fixture(scope="module")
def long_pairs(tmp_path_factory):
    draw = random.Random(0)

    def draw_turn(role):
        return [{"role": role, "content": " ".join(draw.choices(WORDS, k=draw.randint(7, 30)))}]

    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = [{column: draw_turn(role) for column, role in roles.items()} for _ in range(16)]
    return write_rows(tmp_path_factory.mktemp("data") / "pairs.jsonl", rows)


@pytest.mark.parametrize(
    ("recipe", "model_type", "flags"),
    [
        ("sft", "qwen3", {}),
        ("sft", "qwen3", {"use_peft": True}),
        ("sft", "qwen3", {"activation_checkpointing": True}),
        ("sft", "qwen3", {"activation_checkpointing": True, "use_peft": True}),
        ("sft", "mistral", {"max_tokens_per_micro_batch": 200}),
        ("sft", "gemma2", {}),
        ("sft", "qwen3_moe", {}),
        ("sft", "bloom", {}),
        ("sft", "qwen3_next", {}),
        ("reward", "qwen3", {}),
        ("reward", "bloom", {}),
        ("dpo", "mistral", {"use_peft": True}),
    ],
    ids=str,
)
def test_the_plan_is_within_a_fifth_of_the_peak_and_not_under_it(
    monkeypatch, long_pairs, tmp_path, recipe, model_type, flags
):
    other_layer = {"gemma2": "sliding_attention", "qwen3_next": "linear_attention"}.get(model_type)
    layer_types = {"layer_types": [other_layer, "full_attention"] * 2} if other_layer else {}
    model = build_architecture(model_type, max_position_embeddings=1024, **SHAPE | layer_types)
    base = save_tiny_model(tmp_path / "base", model)
    trainer = build_trainer(monkeypatch, recipe, base, long_pairs, tmp_path / "run", **flags)
    trainer._save_checkpoint, planned = lambda *_: None, trainer.plan.peak_bytes
    weights = [weight for each in (trainer.model, *trainer.get_frozen_models()) for weight in each.parameters()]
    with LiveTensorBytes([*weights, *trainer.runtime.table_gradients.buffers.values()]) as live:
        trainer.train()
    assert live.peak <= planned <= 1.2 * live.peak


def fail_above(trainer, token_limit, needs_checkpointing=False):
    """Like an allocator, it fails in the middle of a step, when some gradients exist already."""
    objective, calls = trainer.objective, []

    def limited_objective(model, examples):
        metrics = objective(model, examples)
        is_too_large = len(examples) > 1 and sum(example["tokens"] for example in examples) > token_limit
        if is_too_large or (needs_checkpointing and not trainer.plan.recompute_activations):
            calls.append(metrics["loss"].backward())
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return metrics

    trainer.objective = limited_objective
    return calls


@pytest.mark.parametrize(("recipe", "needs_checkpointing"), [("sft", False), ("dpo", True), ("ppo", False)])
def test_running_out_of_memory_is_retried_with_the_same_gradients(
    monkeypatch, tiny_base, chat_data, tmp_path, caplog, recipe, needs_checkpointing
):
    flags = {"max_steps": 1} | (ONLINE if recipe == "ppo" else {})
    expected = first_step(build_trainer(monkeypatch, recipe, tiny_base, chat_data, tmp_path / "roomy", **flags))
    trainer = build_trainer(monkeypatch, recipe, tiny_base, chat_data, tmp_path / "short", **flags)
    failures = fail_above(trainer, 100, needs_checkpointing)
    torch.testing.assert_close(first_step(trainer), expected, atol=1e-5, rtol=1e-3)
    assert len(failures) == caplog.text.count("Out of memory at step 1; retrying") > 0
    assert trainer.plan.recompute_activations == needs_checkpointing


def limit_memory(monkeypatch, byte_count):
    monkeypatch.setattr(memory, "free_memory", lambda _: byte_count)
    monkeypatch.setattr(memory, "get_free_swap", lambda _: 0)


@pytest.mark.parametrize(
    ("byte_count", "advice"),
    [(8e6, "fit with --use_peft .* or --use_peft --load_in_4bit"), (5e6, r"fit with --use_peft --load_in_4bit \(")],
)
def test_weights_that_cannot_fit_are_refused_with_the_flags_that_would_help(
    monkeypatch, chat_data, tmp_path, byte_count, advice
):
    base = save_tiny_model(tmp_path / "base", **SHAPE)
    limit_memory(monkeypatch, byte_count)
    with pytest.raises(SystemExit, match=advice):
        run_recipe("sft", base, chat_data, tmp_path / "run")


def test_a_row_that_cannot_fit_is_refused_with_a_length_that_does(monkeypatch, tmp_path):
    base = save_tiny_model(tmp_path / "base", max_position_embeddings=8192)
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "the", "completion": "one two " * 1500}])
    limit_memory(monkeypatch, 3e6)
    with pytest.raises(SystemExit, match=r"would fit with --max_length \d+") as refusal:
        run_recipe("sft", base, data, tmp_path / "run", max_length=8192)
    run_recipe("sft", base, data, tmp_path / "run", max_length=str(refusal.value).split()[-1].rstrip("."))


@pytest.mark.parametrize("process_count", [1, 3])
def test_a_padded_micro_batch_counts_its_padding(process_count):
    draw = random.Random(process_count)
    for _ in range(50):
        sizes = [draw.choice([3, 10, 40, 150]) for _ in range(draw.randint(1, 20))]
        groups = micro_batches(sizes, 100, process_count, is_padded=True)
        assert sorted(index for group in groups for index in group) == list(range(len(sizes)))
        assert len(groups) % process_count == 0
        assert all(len(group) * max(sizes[index] for index in group) <= 100 for group in groups if len(group) > 1)


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "qwen3_moe"])
def test_a_frozen_base_is_never_whole_in_float32_and_merges_in_shards(monkeypatch, chat_data, tmp_path, model_type):
    shape = {"num_hidden_layers": 4, "layer_types": ["full_attention"] * 4, "hidden_size": 256, "head_dim": 32}
    model = build_architecture(model_type, intermediate_size=768, **shape).bfloat16()
    base, flags = save_tiny_model(tmp_path / "base", model), {"use_peft": True, "lora_r": 2, "max_steps": 1}
    place_model, seen = placement.place_model, []

    def record_dtypes(model, *args):
        seen.append({weight.dtype for weight in model.model.layers.parameters()})
        place_model(model, *args)
        seen.append({weight.dtype for name, weight in model.named_parameters() if "proj" in name})

    with monkeypatch.context() as patch:
        patch.setattr("inkgpt.recipes.training.base_model.place_model", record_dtypes)
        build_trainer(monkeypatch, "sft", base, chat_data, tmp_path / "unused", bf16=True, **flags)
    assert seen == [{torch.bfloat16}] * 2

    expected = saved_weights(run_recipe("sft", base, chat_data, tmp_path / "whole", **flags))
    monkeypatch.setattr(merge, "MIN_SHARD_BYTES", 2**19)
    sharded = run_recipe("sft", base, chat_data, tmp_path / "sharded", **flags)
    files = [*sharded.glob("model-*.safetensors")]
    assert len(files) > 2
    actual = {name: tensor for file in files for name, tensor in load_file(file).items()}
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    loaded, report = AutoModelForCausalLM.from_pretrained(sharded, output_loading_info=True)
    assert (loaded.dtype, report["missing_keys"], report["unexpected_keys"]) == (torch.float32, set(), set())


def test_releasing_pages_leaves_every_tensor_as_it_was(tmp_path):
    model = build_architecture("llama")
    model.save_pretrained(tmp_path)
    for each in (model, AutoModelForCausalLM.from_pretrained(tmp_path)):
        for weight in each.parameters():
            placement.release_checkpoint_pages(weight)
        torch.testing.assert_close(each.state_dict(), build_architecture("llama").state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("model_type", ["mistral", "gpt2"])
def test_a_base_that_is_quantized_already_takes_an_adapter_and_merges_dequantized(chat_data, tmp_path, model_type):
    plain = save_tiny_model(
        tmp_path / "plain", build_architecture(model_type, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    )
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    quantized = AutoModelForCausalLM.from_pretrained(plain, quantization_config=config, device_map="cpu")
    base = save_tiny_model(tmp_path / "base", quantized)
    with pytest.raises(SystemExit, match="quantized, so only an adapter can be trained on it; add --use_peft"):
        run_recipe("sft", base, chat_data, tmp_path / "run")
    output = run_recipe("sft", base, chat_data, tmp_path / "run", use_peft=True, max_steps=2, learning_rate=1e-2)

    from peft import PeftModel

    input_ids, merged = torch.arange(12)[None], AutoModelForCausalLM.from_pretrained(output)
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), output / "adapter").train()
    assert not hasattr(merged.config, "quantization_config")
    torch.testing.assert_close(merged(input_ids).logits, adapted(input_ids).logits, atol=1e-3, rtol=1e-3)
    assert (merged(input_ids).logits - quantized.train()(input_ids).logits).abs().max() > 0.05
