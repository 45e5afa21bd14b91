"""Every recipe on the path that a GPU takes, against the plain float32 path."""

import copy
import json
import math

import pytest
import torch
from transformers import AutoModelForCausalLM

import inkgpt
from inkgpt.modeling import scoring
from inkgpt.modeling.kernels.cuda import compilation
from inkgpt.modeling.kernels.cuda import graphs as cuda_graphs
from inkgpt.modeling.kernels.fast_path import get_fast_path
from support.architectures import PACKED, build_architecture
from support.gpu import DEVICE, HAS_CUDA, KERNEL_DTYPE, assert_relative_error
from support.recipes import (
    build_trainer,
    preference_rows,
    results,
    run_recipe,
    save_tiny_model,
    saved_weights,
    write_rows,
)
from support.runs import Job, stop_after

pytestmark = pytest.mark.usefixtures("cuda_path")
needs_cuda = pytest.mark.skipif(not HAS_CUDA, reason="needs a GPU")
FLAGS = {"use_cpu": not HAS_CUDA, "bf16": True, "per_device_train_batch_size": 4 if HAS_CUDA else 2}
ONLINE = {"reward_funcs": "support.gpu.reward_length", "max_completion_length": 4}
METHODS = {"full": {}, "lora": {"use_peft": True}, "qlora": {"use_peft": True, "load_in_4bit": True}}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny_model(
        tmp_path_factory.mktemp("base"), hidden_size=64, intermediate_size=128, num_attention_heads=2
    )


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    rows = [row | {"text": str(row), "label": len(str(row)) % 2} for row in preference_rows(32)]
    directory = tmp_path_factory.mktemp("data")
    return {
        "pairs": write_rows(directory / "pairs.jsonl", preference_rows(32)),
        "pretrain": write_rows(directory / "text.jsonl", [{"text": row["text"]} for row in rows]),
        "classify": write_rows(directory / "labels.jsonl", [{x: row[x] for x in ("text", "label")} for row in rows]),
    }


def read_history(directory, name):
    history = json.loads((directory / "trainer_state.json").read_text(encoding="utf-8"))["log_history"]
    return [entry[name] for entry in history if name in entry]


def compute_step(trainer, examples):
    trainer.model.zero_grad()
    loss = trainer.training_step(trainer.model, {"examples": examples})
    return loss.item(), torch.cat(
        [x.grad.flatten().float().cpu() for x in trainer.model.parameters() if x.requires_grad]
    )


@pytest.mark.parametrize("model_type", PACKED if HAS_CUDA else ["gemma2", "gpt_oss"])
def test_an_architecture_in_16_bits_is_as_exact_as_its_plain_class(model_type):
    plain, generator = build_architecture(model_type).to(DEVICE), torch.Generator().manual_seed(0)
    rows = [torch.randint(336, (length,), generator=generator).tolist() for length in (70, 9, 30)]

    def compute_gradients(model, is_packed, dtype):
        with torch.autocast(DEVICE.type, KERNEL_DTYPE, enabled=dtype != torch.float32):
            if is_packed:
                assert get_fast_path(inkgpt.optimize_model(model)).packs
                loss = -scoring.compute_log_probs(model, rows, rows).sum()
            else:
                batches = [torch.tensor([ids], device=DEVICE) for ids in rows]
                loss = sum(model(ids, labels=ids).loss * (ids.shape[1] - 1) for ids in batches)
        gradients = torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)
        return torch.cat([x.flatten().float() for x in gradients])

    expected = compute_gradients(plain, False, torch.float32)
    assert_relative_error(compute_gradients(copy.deepcopy(plain), True, torch.float32), expected, 3e-3)
    plain_error = (compute_gradients(plain, False, KERNEL_DTYPE) - expected).norm() / expected.norm()
    assert_relative_error(compute_gradients(copy.deepcopy(plain), True, KERNEL_DTYPE), expected, 2.5 * plain_error)


@pytest.mark.parametrize(
    ("recipe", "flags"),
    [
        ("sft", {}),
        ("sft", {"max_tokens_per_micro_batch": 1}),
        ("sft", {"use_peft": True}),
        ("sft", {"activation_checkpointing": True}),
        ("reward", {}),
        ("dpo", {}),
        pytest.param("sft", {"torch_compile": True}, marks=needs_cuda),
        pytest.param("sft", {"torch_compile": True, "activation_checkpointing": True}, marks=needs_cuda),
        pytest.param("dpo", {"torch_compile": True, "use_peft": True}, marks=needs_cuda),
    ],
    ids=str,
)
def test_eager_and_replayed_steps_give_the_float32_gradients(monkeypatch, base, data, tmp_path, recipe, flags):
    arguments = (monkeypatch, recipe, base, data["pairs"], tmp_path)
    reference = build_trainer(*arguments, use_peft=flags.get("use_peft"))
    batches = [list(reference.train_dataset.select([index, index + 1])) for index in (0, 2, 4)]
    with monkeypatch.context() as patch:
        patch.setattr("inkgpt.modeling.kernels.hardware.has_triton", lambda _: False)
        expected = [compute_step(reference, batch) for batch in batches]
    reference.accelerator.state._reset_state(True)

    monkeypatch.setattr(
        cuda_graphs, "MIN_SIZE_STEP", 128 if recipe == "sft" else 192
    )  # so that these batches have one size
    trainer = build_trainer(*arguments, **FLAGS | flags)
    trainer.apply_plan()
    trainer.create_optimizer()
    for batch, (expected_loss, expected_gradient) in zip(batches, expected, strict=True):
        loss, gradient = compute_step(trainer, batch)
        assert loss == pytest.approx(expected_loss, rel=3e-3)
        assert_relative_error(gradient, expected_gradient, 0.05)
    assert trainer.compiles == flags.get("torch_compile", False)
    assert all(any(each.graphs.values()) for each in trainer.runtime.graphs)
    assert bool(trainer.runtime.graphs) != flags.get("activation_checkpointing", False)


@pytest.mark.parametrize("method", METHODS if HAS_CUDA else ["lora"])
@pytest.mark.parametrize("recipe", ["sft", "reward", "dpo", "ppo", "grpo", "classify", "pretrain"])
def test_a_recipe_trains_and_saves_float32_weights(base, data, tmp_path, recipe, method):
    flags = FLAGS | METHODS[method] | (ONLINE if recipe in ("ppo", "grpo") else {})
    flags |= {"grpo": {"num_generations": 2}, "pretrain": {"max_length": 32, "num_samples": 1}}.get(recipe, {})
    flags |= {"eval_strategy": "steps"} if HAS_CUDA else {}
    run_recipe(recipe, base, data.get(recipe, data["pairs"]), tmp_path, max_steps=3, logging_steps=1, **flags)
    before, after = (saved_weights(path)["model.layers.0.mlp.down_proj.weight"] for path in (base, tmp_path))
    assert after.dtype == torch.float32
    assert 0 < (after - before).abs().max() < 0.01
    if recipe == "dpo":
        assert read_history(tmp_path, "loss")[0] == pytest.approx(math.log(2), abs=1e-4)
    if recipe in ("ppo", "grpo"):
        assert read_history(tmp_path, "kl")[0] == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_run_follows_the_float32_run_and_resumes_exactly(monkeypatch, base, data, tmp_path, precision):
    flags = FLAGS | {"max_steps": 12 if HAS_CUDA else 4, "learning_rate": 2e-3, "logging_steps": 1}
    if precision == "fp16":  # as on a T4
        monkeypatch.setattr("inkgpt.modeling.kernels.hardware.has_triton", lambda _: False)
    job = Job("sft", base, data["pairs"], flags | {"bf16": precision == "bf16", "fp16": precision == "fp16"})
    unbroken, resumed = job(tmp_path / "unbroken"), job(stop_after(2, job, tmp_path / "resumed"))
    torch.testing.assert_close(saved_weights(resumed), saved_weights(unbroken), rtol=0, atol=0)
    monkeypatch.setattr("inkgpt.modeling.kernels.hardware.has_triton", lambda _: False)
    expected = read_history(job(tmp_path / "float32", bf16=False, fp16=False), "loss")
    assert read_history(unbroken, "loss") == pytest.approx(expected, rel=0.01)
    assert expected[-1] < expected[0] - 0.1


@pytest.mark.parametrize(("model_type", "use_peft"), [("qwen3", True), ("gemma3_text", False)])
def test_compiled_layers_share_their_programs_for_any_length(monkeypatch, data, tmp_path, model_type, use_peft):
    from torch._dynamo.testing import CompileCounterWithBackend

    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(compilation, "get_compiled_call", lambda: compiled)
    monkeypatch.setattr("inkgpt.modeling.kernels.runtime.has_cpp_compiler", lambda: True)  # this backend needs none
    torch.compiler.reset()
    compiled = torch.compile(compilation.call_layer, backend=counter, fullgraph=True)
    base = save_tiny_model(tmp_path / "base", build_architecture(model_type))
    flags = FLAGS | {"torch_compile": True, "use_peft": use_peft, "max_steps": 3}
    trainer = build_trainer(monkeypatch, "sft", base, data["pairs"], tmp_path / "run", **flags)
    assert trainer.compiles
    trainer.runtime.trade_memory_for_speed = lambda _: None  # no graphs, so that every step has its own length
    trainer.train()
    assert counter.frame_count == (1 if model_type == "qwen3" else 2)  # with and without a window


@needs_cuda
@pytest.mark.parametrize("recipe", ["sft", "reward", "dpo"])
def test_a_step_does_not_synchronize(monkeypatch, base, data, tmp_path, recipe):
    monkeypatch.setattr(cuda_graphs, "MIN_SIZE_STEP", 512)
    trainer = build_trainer(monkeypatch, recipe, base, data["pairs"], tmp_path, max_steps=8, logging_steps=100, **FLAGS)
    end_step = trainer.end_step

    def forbid_synchronization(waits):
        torch.cuda.set_sync_debug_mode("error" if 3 <= trainer.state.global_step < 7 else "default")
        end_step(waits)

    trainer.end_step = forbid_synchronization
    try:
        assert trainer.train().global_step == 8
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_cuda
@pytest.mark.parametrize("model_type", ["gemma2", "gemma3_text", "qwen3_moe", "gpt_oss", "qwen3_next"])
def test_an_architecture_goes_through_sft_compiled_and_ppo(data, tmp_path, model_type):
    base = save_tiny_model(tmp_path / "base", build_architecture(model_type))
    flags = FLAGS | {"max_steps": 8, "eval_strategy": "epoch", "learning_rate": 3e-3, "torch_compile": True}
    metrics = results(run_recipe("sft", base, data["pairs"], tmp_path / "sft", **flags))
    assert metrics["eval_loss"] < metrics["start_eval_loss"] - 0.3
    run_recipe("ppo", tmp_path / "sft", data["pairs"], tmp_path / "ppo", max_steps=2, use_peft=True, **FLAGS | ONLINE)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "ppo").config.model_type == model_type


@needs_cuda
def test_a_capture_that_fails_leaves_the_device_usable():
    with pytest.raises(RuntimeError):
        cuda_graphs.GraphPool(DEVICE).capture(lambda: torch.rand(1, device=DEVICE).item())
    assert 0 < torch.rand(1000, device=DEVICE).mean() < 1
    torch.cuda.empty_cache()
