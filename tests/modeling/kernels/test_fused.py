"""The written-out backward pass, against autograd on the model's own layers."""

import copy
import os
import random
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model

from inkgpt.modeling import InkGPTForCausalLM, optimize_model, preset, scoring
from inkgpt.modeling.kernels import span_attention
from inkgpt.modeling.kernels.cpu import blockwise_attention, elementwise_fusion, onednn
from inkgpt.modeling.kernels.fused import FusedBlocks, block, can_fuse
from inkgpt.modeling.kernels.placement import Placement, place_model
from inkgpt.modeling.kernels.runtime import TrainingRuntime
from inkgpt.recipes.training.trainer import disable_dropout
from support.stock_models import stock_model

SIZES = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
SHAPES = {
    "qwen3": ("tiny", {"num_key_value_heads": 2}),
    "llama": ("tiny", {"num_key_value_heads": 1, "qk_norm": False, "qkv_bias": True}),
    "gated-gelu": ("tiny", {"num_key_value_heads": 4, "hidden_act": "gelu", "mlp_bias": True}),
    "gpt2": ("gpt2", {"num_key_value_heads": 4}),
    "classic": ("classic", {"num_key_value_heads": 4}),
}
CPU = torch.device("cpu")
ADAPTERS = {"full": None, "lora": "all-linear", "some-lora": ["q_proj", "v_proj", "down_proj"]}


@pytest.fixture(autouse=True)
def small_grain(monkeypatch, tmp_path):
    """So that tiny inputs cross every boundary."""
    monkeypatch.setattr(blockwise_attention, "QUERY_BLOCK", 8)
    monkeypatch.setattr(blockwise_attention, "KEY_ALIGNMENT", 4)
    monkeypatch.setattr(blockwise_attention, "MAX_SAVED_BYTES", 48)
    monkeypatch.setitem(span_attention.MERGED_SPAN_TOKENS, "cpu", 16)
    monkeypatch.setattr(block, "PACKED_BYTES", 20_000)  # some frozen weights are held, and some are not
    monkeypatch.setattr(onednn, "ROWS_THAT_REPAY_PACKING", 100)
    monkeypatch.setenv("INKGPT_CACHE", str(tmp_path))


def build(shape, targets=None, **changes):
    torch.manual_seed(0)
    name, switches = SHAPES[shape]
    model = InkGPTForCausalLM(preset(name, num_attention_heads=4, **SIZES | switches | changes))
    disable_dropout(model)
    if targets:
        model = get_peft_model(model, LoraConfig(r=4, lora_alpha=6, target_modules=targets))
    for parameter in model.parameters():  # biases and LoRA's B start at 0, and norms at 1, which would hide mistakes
        parameter.data += 0.15 * torch.randn_like(parameter)
    return model.train()


def one_pass(model, seed, dtype=torch.float32):
    """Log-probabilities of some tokens in families with a shared prompt, and the gradients of a mix of them."""
    draw = random.Random(seed)

    def ids(least, most):
        return [draw.randrange(96) for _ in range(draw.randint(least, most))]

    opening = ids(5, 12) * (seed % 2)
    prompts = [opening + ids(0, 25) for _ in range(5)]
    families = [[prompt + ids(2, 9) for _ in range(draw.randint(1, 2))] for prompt in prompts]
    labels = [[token if draw.random() < 0.5 else -100 for token in row] for family in families for row in family]
    batch = scoring.build_batch(families, model)
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        log_probs = scoring.compute_log_probs_at(model, batch, *batch.locate_labels(labels))
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    if not trained:
        return log_probs, {}
    mix = log_probs @ torch.tensor([draw.gauss(0, 1) for _ in log_probs])
    return log_probs.detach(), dict(zip(trained, torch.autograd.grad(mix, [*trained.values()]), strict=True))


def fuse_blocks(models, dtype=torch.float32, compiles=False):
    blocks = FusedBlocks([optimize_model(model) for model in models], dtype)
    blocks.enable_packed_weights()
    if compiles:
        blocks.enable_compilation()
    return blocks


def fused_pass(model, seed, dtype=torch.float32, compiles=False):
    assert can_fuse(model)
    with fuse_blocks([model], dtype, compiles).activate():
        return one_pass(model, seed, dtype)


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("shape", SHAPES)
def test_in_float32_it_gives_autograds_outputs_and_gradients(shape, adapter):
    model = build(shape, ADAPTERS[adapter])
    for seed in range(3):
        torch.testing.assert_close(fused_pass(model, seed), one_pass(model, seed), atol=2e-4, rtol=1e-4)


def test_lora_on_an_int8_base():
    model = build("gpt2")
    place_model(model.requires_grad_(False), Placement(CPU, torch.float32), bits=8)
    model = get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    torch.testing.assert_close(fused_pass(model, 0), one_pass(model, 0), atol=2e-4, rtol=1e-4)


def test_the_blocks_own_layers_do_not_run_until_it_is_over():
    model, calls = optimize_model(build("qwen3")), []
    model.model.layers[0].mlp.register_forward_hook(lambda *_: calls.append(1))
    fused_pass(model, 0)
    assert not calls
    one_pass(model, 0)
    assert calls


@pytest.mark.parametrize("adapter", ["full", "lora"])
@pytest.mark.parametrize("shape", ["qwen3", "gpt2"])
def test_in_bfloat16_it_is_about_as_exact_as_autocast(shape, adapter):
    model = build(shape, ADAPTERS[adapter])

    def error(run):
        pairs = [(run(model, seed, torch.bfloat16)[1], one_pass(model, seed)[1]) for seed in range(4)]
        return sum((got[name] - exact[name]).square().sum() for got, exact in pairs for name in exact).sqrt()

    assert error(fused_pass) < 1.5 * error(one_pass)


@pytest.mark.parametrize("use_peft", [False, True])
def test_a_frozen_twin_gives_the_same_bits(use_peft):
    model = optimize_model(build("qwen3", tie_word_embeddings=False))
    twin = copy.deepcopy(model).requires_grad_(False)
    for each in (model.requires_grad_(not use_peft), twin):
        place_model(each, Placement(CPU, torch.bfloat16))
    if use_peft:
        model = get_peft_model(model, LoraConfig(r=4, target_modules="all-linear"))
    with fuse_blocks([model, twin], torch.bfloat16).activate():
        assert torch.equal(one_pass(model, 0, torch.bfloat16)[0], one_pass(twin, 0, torch.bfloat16)[0])


@pytest.mark.parametrize("adapter", ["full", "lora"])
def test_it_sees_each_update(adapter):
    model = build("llama", ADAPTERS[adapter])
    blocks = fuse_blocks([model])
    for _ in range(2):
        with blocks.activate():
            actual = one_pass(model, 0)
        torch.testing.assert_close(actual, one_pass(model, 0), atol=2e-4, rtol=1e-4)
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data.neg_()


def test_what_it_lacks_is_left_to_the_plain_blocks():
    dropping = build("qwen3")
    dropping.model.layers[1].self_attn.dropout.p = 0.1
    adapted = (
        get_peft_model(build("qwen3"), LoraConfig(target_modules=["up_proj"], **setting))
        for setting in ({"use_dora": True}, {"lora_dropout": 0.1})
    )
    others = (build("gpt2", norm_position="post"), build("qwen3", hidden_act="mish"), stock_model("llama"))
    assert not any(map(can_fuse, (dropping, *adapted, *others)))


@pytest.mark.skipif(not shutil.which(os.environ.get("CXX", "g++")), reason="needs a C++ compiler")
def test_compiled_chains_give_the_same_for_any_length_and_are_found_again(monkeypatch, tmp_path):
    model = build("llama")
    torch.testing.assert_close(fused_pass(model, 0, compiles=True), one_pass(model, 0), atol=2e-4, rtol=1e-4)
    names = {path.name.partition("-")[0] for path in tmp_path.iterdir()}
    assert names >= {"normalise", "normalise_backward", "activate", "activate_backward", "turn", "compute_probs"}
    monkeypatch.setattr(elementwise_fusion, "export", lambda *_: pytest.fail("it compiled again"))
    for seed in (1, 2):
        torch.testing.assert_close(fused_pass(model, seed, compiles=True), one_pass(model, seed), atol=2e-4, rtol=1e-4)
    runtime = TrainingRuntime(model, [], Placement(CPU, torch.float32), is_distributed=False, is_sharded=False)
    assert runtime.is_worth_compiling(10**9)
    assert not runtime.is_worth_compiling(10**6)


def test_without_a_compiler_it_tries_once_and_still_trains(monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr(elementwise_fusion, "export", fail)
    model = build("gpt2")
    torch.testing.assert_close(fused_pass(model, 0, compiles=True), fused_pass(model, 0), atol=0, rtol=0)
    assert caplog.text.count("No working C++ compiler") == 1
