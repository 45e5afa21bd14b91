"""Devices that the tests do not have, as mocks: older GPUs, several GPUs, Windows and a Mac."""

import json
import logging
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

from inkgpt.modeling import loading, preset, scoring
from inkgpt.modeling.kernels import attention, hardware, span_attention
from inkgpt.modeling.kernels.quantization import Int8Linear
from inkgpt.recipes import scratch
from inkgpt.recipes.training import arguments, process
from inkgpt.recipes.training.pretraining.arguments import PretrainConfig
from inkgpt.recipes.training.pretraining.start import settle
from inkgpt.recipes.training.sft_trainer import SFTConfig
from support.architectures import build_architecture
from support.live_tensors import LiveTensorBytes
from support.recipes import build_trainer, run_recipe, save_tiny_model

CUDA = torch.device("cuda", 0)


def mock_gpu(monkeypatch, capability):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: {0: capability, 1: (9, 0)}[device.index])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla V100")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120", "compute_120"])


@pytest.mark.parametrize(
    ("capability", "dtype"), [((6, 1), torch.float32), ((7, 5), torch.float16), ((8, 6), torch.bfloat16)]
)
def test_the_dtype_follows_the_gpu_that_is_named(monkeypatch, capability, dtype):
    mock_gpu(monkeypatch, capability)
    assert (hardware.pick_dtype(CUDA), hardware.pick_dtype(torch.device("cuda", 1))) == (dtype, torch.bfloat16)
    assert hardware.pick_dtype(torch.device("mps")) == torch.float32


@pytest.mark.parametrize(
    ("flags", "dtype"), [({}, torch.float16), ({"fp16": False}, torch.float32), ({"bf16": False}, torch.float32)]
)
def test_a_gpu_without_bfloat16_trains_in_float16_with_no_flag(monkeypatch, tmp_path, flags, dtype):
    monkeypatch.delenv("ACCELERATE_MIXED_PRECISION", raising=False)
    monkeypatch.setattr(arguments, "pick_dtype", lambda _: torch.float16)
    assert SFTConfig(output_dir=tmp_path, use_cpu=True, **flags).compute_dtype == dtype


def test_a_gpu_that_torch_has_no_kernels_for_is_named(monkeypatch):
    mock_gpu(monkeypatch, (7, 0))
    hardware.check_device_support(torch.device("cuda", 1))
    with pytest.raises(ValueError, match=r"no kernels for Tesla V100 \(compute capability 7.0; the oldest .* is 7.5"):
        hardware.check_device_support(CUDA)


def test_cuda_without_triton_takes_the_plain_kernels_and_is_not_compiled(monkeypatch, tiny_base, chat_data, tmp_path):
    runtime = build_trainer(monkeypatch, "sft", tiny_base, chat_data, tmp_path).runtime
    runtime.device, runtime.dtype, runtime.fused_blocks = CUDA, torch.bfloat16, None
    mock_gpu(monkeypatch, (8, 9))
    monkeypatch.setattr(attention, "verify_triton_attention", lambda *_: True)
    monkeypatch.setattr("importlib.util.find_spec", lambda _: object())
    assert runtime.is_worth_compiling(10**12)
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    assert not runtime.is_worth_compiling(10**12)


def test_a_compiler_that_fails_is_logged_and_the_run_goes_on(monkeypatch, chat_data, tmp_path, caplog):
    def fail(*_, **__):
        raise ImportError("Cannot find a working triton installation")

    monkeypatch.setattr("inkgpt.modeling.kernels.cuda.compilation.get_compiled_call", lambda: fail)
    monkeypatch.setattr("inkgpt.modeling.kernels.runtime.has_cpp_compiler", lambda: True)
    base = save_tiny_model(tmp_path / "base", build_architecture("mistral"))
    run_recipe("sft", base, chat_data, tmp_path / "run", max_steps=1, torch_compile=True)
    assert "not compiled, and is slower: ImportError: Cannot find a working triton" in caplog.text


def test_idle_gpus_are_named_with_the_command_that_uses_them(monkeypatch, caplog):
    mock_gpu(monkeypatch, (9, 0))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(process, "use_expandable_segments", lambda _: None)
    settings = {"world_size": 1, "process_index": 0, "disable_tqdm": False, "compute_dtype": torch.bfloat16}
    with caplog.at_level(logging.INFO, "inkgpt"):
        process.prepare_process(SimpleNamespace(device=CUDA, recipe="dpo", **settings))
    assert "accelerate launch --multi_gpu --num_processes 2 -m inkgpt.recipes.dpo" in caplog.text


def test_a_mac_gets_the_budget_and_the_batch_of_a_cpu(monkeypatch, tmp_path):
    def get_settings(device_type):
        args = PretrainConfig(output_dir=tmp_path, use_cpu=True)
        with monkeypatch.context() as patch:
            patch.setattr(PretrainConfig, "device", torch.device(device_type))
            patch.setattr(scratch, "pick_device", lambda: torch.device(device_type))
            settle(args, SimpleNamespace(config=preset("tiny")), is_new=True)
            return args.max_length, args.batch_size, scratch.read_stages(None)

    assert get_settings("mps") == get_settings("cpu") != get_settings("cuda")


def test_grouped_queries_do_not_ask_sdpa_for_its_quadratic_kernel(monkeypatch):
    calls = []
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda *args, **kwargs: calls.append((args, kwargs)) or args[0]
    )
    query, key = (torch.empty(9, heads, 16, device="meta") for heads in (4, 2))
    span_attention.compute_sdpa(query, key, key, torch.empty(9, 9, dtype=torch.bool, device="meta"))
    ((args, kwargs),) = calls
    assert args[0].shape == args[1].shape == args[2].shape
    assert not kwargs["enable_gqa"]


@pytest.mark.parametrize("model_type", ["mistral", "gemma2"])
def test_a_long_pair_saves_memory_linear_in_its_length(monkeypatch, model_type):
    monkeypatch.setattr(span_attention, "CHUNK_TOKENS", 128)
    model = build_architecture(model_type, max_position_embeddings=4096)

    def measure_peak(length):
        rows = [[1, 2, 3, 4, *[token] * length] for token in (5, 6)]
        batch = scoring.build_batch([rows], model)
        with LiveTensorBytes() as live:
            scoring.compute_log_probs_at(model, batch, *batch.locate_labels(rows)).sum().backward()
        return live.peak

    assert measure_peak(1600) < 4.2 * measure_peak(400)


@pytest.mark.parametrize("model_type", ["gemma2", "lfm2"])
def test_logits_are_made_only_for_labelled_tokens(model_type):
    model = build_architecture(model_type, vocab_size=20_000).requires_grad_(False)
    scoring.compute_log_probs(model, [[1, 2]], [[1, 2]])
    with LiveTensorBytes(model.parameters()) as live:
        weight_bytes = live.current
        scoring.compute_log_probs(model, [[7] * 200], [[-100] * 198 + [7] * 2])
    assert live.peak - weight_bytes < 200 * 20_000 * 4 / 4


def test_the_batch_goes_to_the_device_of_the_run_and_not_of_a_parameter(monkeypatch, tiny_base, chat_data, tmp_path):
    trainer = build_trainer(monkeypatch, "sft", tiny_base, chat_data, tmp_path)
    trainer.runtime.model.to("meta")  # as FSDP2 offloads them
    assert scoring.build_batch([[[1, 2]]], trainer.model).device == trainer.args.device


def build_float16_trainer(monkeypatch, base, data, output_dir, **flags):
    """accelerate scales the loss only on an accelerator."""
    trainer = build_trainer(monkeypatch, "sft", base, data, output_dir, fp16=True, **flags)
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30)
    trainer.accelerator.native_amp = True
    return trainer


def test_a_float16_step_that_overflows_is_repeated_and_not_skipped(monkeypatch, tiny_base, chat_data, tmp_path):
    flags = {"max_steps": 3, "learning_rate": 1e-2, "logging_steps": 1}
    trainer = build_float16_trainer(monkeypatch, tiny_base, chat_data, tmp_path / "float16", **flags)
    actual = trainer.train().training_loss
    assert trainer.accelerator.scaler.get_scale() < 2.0**30
    assert (
        {int(state["step"]) for state in trainer.optimizer.state.values()} == {trainer.lr_scheduler.last_epoch} == {3}
    )
    trainer.accelerator.state._reset_state(True)
    expected = build_trainer(monkeypatch, "sft", tiny_base, chat_data, tmp_path / "float32", **flags).train()
    assert actual == pytest.approx(expected.training_loss, rel=1e-3)


def test_a_float16_gradient_that_overflows_at_every_scale_stops_the_run(monkeypatch, tiny_base, chat_data, tmp_path):
    trainer = build_float16_trainer(
        monkeypatch, tiny_base, chat_data, tmp_path, max_steps=1, per_device_train_batch_size=1
    )
    trainer.model.model.norm.weight.register_hook(lambda gradient: gradient * torch.inf)
    with pytest.raises(ValueError, match=r"the gradient became .* at step 1.*--bf16 false"):
        trainer.train()


def test_a_float16_dry_run_reports_no_false_nan(monkeypatch, tiny_base, chat_data, tmp_path):
    from inkgpt.recipes.training.dry_run import costs

    trainer = build_float16_trainer(monkeypatch, tiny_base, chat_data, tmp_path)
    assert "Estimated time" in "".join(costs(trainer))
    assert all(weight.isfinite().all() for weight in trainer.model.parameters())


def test_an_int8_layer_does_not_overflow_float16():
    layer, x = Int8Linear(torch.full((4, 1024), 0.01), None), torch.ones(2, 1024, requires_grad=True)
    with torch.autocast("cpu", torch.float16):
        torch.testing.assert_close(layer(x).float(), torch.full((2, 4), 10.24), atol=0.05, rtol=0)


def test_a_model_that_overflows_float16_generates_in_float32(monkeypatch, tmp_path):
    monkeypatch.setattr(loading, "pick_dtype", lambda _: torch.float16)
    model = build_architecture("gemma2")
    model.save_pretrained(tmp_path / "plain")
    model.model.layers[0].post_feedforward_layernorm.weight.data.fill_(6e4)
    model.save_pretrained(tmp_path / "overflowing")
    dtypes = [
        loading.load_for_inference(tmp_path / name, torch.device("cpu")).dtype for name in ("plain", "overflowing")
    ]
    assert dtypes == [torch.float16, torch.float32]


def test_an_fp8_checkpoint_trains_in_full_on_a_gpu_that_could_multiply_it(monkeypatch, chat_data, tmp_path):
    base = save_tiny_model(tmp_path / "base", build_architecture("mistral"))
    weights, config = load_file(base / "model.safetensors"), json.loads((base / "config.json").read_text("utf-8"))
    for name in [name for name in weights if name.endswith("proj.weight")]:
        weights[f"{name}_scale_inv"] = torch.full([size // 16 for size in weights[name].shape], 0.01)
        weights[name] = (weights[name] / 0.01).to(torch.float8_e4m3fn)
    save_file(weights, base / "model.safetensors")
    config["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [16, 16],
    }
    (base / "config.json").write_text(json.dumps(config), "utf-8")
    # On a CPU this check is what turns dequantization on.
    monkeypatch.setattr(
        "transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer.validate_environment",
        lambda *_, **__: None,
    )
    trained = AutoModelForCausalLM.from_pretrained(run_recipe("sft", base, chat_data, tmp_path / "run", max_steps=1))
    name = "model.layers.0.mlp.up_proj.weight"
    assert not hasattr(trained.config, "quantization_config")
    assert 0 < (trained.get_parameter(name) - weights[name].float() * 0.01).abs().max() < 2e-3
