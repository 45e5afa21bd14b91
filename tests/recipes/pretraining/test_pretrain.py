import itertools
import json
import math
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer, GPTNeoXConfig, GPTNeoXForCausalLM

from inkgpt.__main__ import main
from inkgpt.modeling.checkpoints import to_stock
from inkgpt.modeling.loading import load_model
from inkgpt.recipes.command_line import as_flags, parse_arguments
from inkgpt.recipes.scratch import read_stages
from inkgpt.recipes.training.pretraining import trainer as trainer_module
from inkgpt.recipes.training.pretraining.arguments import PretrainConfig, StartArguments
from inkgpt.recipes.training.pretraining.trainer import PretrainTrainer
from support.processes import launch_variables, on_two_processes
from support.recipes import SHAPE, results, save_tiny_model, saved_weights, write_rows
from support.runs import Job, assert_same_weights, before_each_step, stop_after

HELD_OUT = ["one plus two hello 你好", "of France is one"]


def history(folder, name):
    entries = json.loads((folder / "trainer_state.json").read_text(encoding="utf-8"))["log_history"]
    return [entry[name] for entry in entries if "loss" in entry]


@pytest.fixture(scope="module")
def trained(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    held_out = write_rows(folder / "held_out.jsonl", [{"text": text} for text in HELD_OUT])
    flags = {"eval_strategy": "steps", "eval_dataset_name": held_out, "max_steps": 40, "bf16": True}
    return job(folder / "run", **flags)


def test_it_learns_and_stock_qwen3_gives_the_reported_figures(trained, tmp_path):
    main(["export", f"--model_name_or_path={trained}", f"--output_dir={tmp_path}"])
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    assert type(model).__name__ == "Qwen3ForCausalLM"
    torch.testing.assert_close(saved_weights(tmp_path), saved_weights(trained), rtol=0, atol=0)
    rows = [torch.tensor([[0, *tokenizer.encode(text)]]) for text in HELD_OUT]
    nats = sum(model(ids, labels=ids).loss.item() * (ids.shape[1] - 1) for ids in rows)
    figures = results(trained)
    assert figures["eval_bits_per_byte"] == pytest.approx(nats / math.log(2) / len("".join(HELD_OUT).encode()), 0.02)
    assert figures["eval_loss"] < figures["start_eval_loss"] / 2
    assert "from random weights" in (trained / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_a_resumed_run_equals_an_unbroken_one(job, text, chat_data, tmp_path, optimizer):
    sources = {"dataset_name": [str(text), str(chat_data)], "dataset_weights": [3, 1], "final_dataset_weights": [1, 2]}
    (tmp_path / "sources.yaml").write_text(yaml.safe_dump(sources))
    flags = {"optimizer": optimizer, "config": tmp_path / "sources.yaml", "dataset_name": None}
    stop_after(3, job, tmp_path / "resumed", **flags)
    assert_same_weights(job(tmp_path / "resumed", **flags), job(tmp_path / "unbroken", **flags))


def test_minutes_count_over_sittings_and_can_be_raised(job, tmp_path, monkeypatch):
    ticks = itertools.count(step=6)
    monkeypatch.setattr(trainer_module, "time", SimpleNamespace(monotonic=lambda: next(ticks)))  # a step is 6 s
    minute = {"max_steps": None, "max_minutes": 1}
    stop_after(4, job, tmp_path, **minute)
    with before_each_step() as steps:
        job(tmp_path, **minute)
        job(tmp_path, **minute)
    assert steps == [5, 6, 7, 8, 9, 10]
    assert history(tmp_path, "learning_rate")[-3:] == pytest.approx([0.02 * left / 7 for left in (3, 2, 1)])
    assert history(job(tmp_path, **minute | {"max_minutes": 1.2}), "step")[-1] == 12


def test_evaluations_and_logs_follow_the_clock_over_sittings(job, tmp_path, monkeypatch):
    ticks = itertools.count(step=6)  # far slower than the first forecast
    monkeypatch.setattr(trainer_module, "time", SimpleNamespace(monotonic=lambda: next(ticks)))
    flags = {"max_steps": None, "max_minutes": 1, "eval_strategy": "steps", "logging_steps": 0.5, "num_samples": 0}
    stop_after(4, job, tmp_path, **flags)
    entries = json.loads((job(tmp_path, **flags) / "trainer_state.json").read_bytes())["log_history"]
    assert [entry["seconds"] for entry in entries if "eval_loss" in entry] == [0, 18, 30, 48, 60]
    assert history(tmp_path, "seconds") == [30, 60]


def test_a_source_that_comes_in_later_is_in_the_new_tokenizer(job, text, tmp_path):
    late = write_rows(tmp_path / "late.jsonl", [{"text": "zebra " * 50}])
    sources = {"dataset_name": [str(text), str(late)], "dataset_weights": [1, 0], "final_dataset_weights": [1, 1]}
    (tmp_path / "sources.yaml").write_text(yaml.safe_dump(sources))
    run = job(tmp_path / "run", config=tmp_path / "sources.yaml", dataset_name=None, tokenizer_name_or_path=None)
    assert len(AutoTokenizer.from_pretrained(run).tokenize(" zebra")) == 1


def test_the_first_budget_to_run_out_ends_the_run(job, tmp_path):
    assert history(job(tmp_path, max_tokens=300, max_minutes=60), "tokens") == [128, 256, 384]


def spoil(monkeypatch, factors):
    objective = PretrainTrainer.objective

    def spoiled(trainer, *args):
        return {"loss": objective(trainer, *args)["loss"] * factors.get(trainer.state.global_step + 1, 1)}

    monkeypatch.setattr(PretrainTrainer, "objective", spoiled)


def test_spikes_leave_the_weights_alone_and_the_run_goes_on(job, tmp_path, monkeypatch):
    spoil(monkeypatch, {3: math.nan, 19: 100})
    sums = []
    with before_each_step(lambda trainer, _: sums.append(sum(w.sum().item() for w in trainer.model.parameters()))):
        job(tmp_path, max_steps=21)
    assert [step for step in range(1, 21) if sums[step] == sums[step - 1]] == [3, 19]
    assert results(tmp_path)["train_skipped_steps"] == 2


def test_a_loss_that_stays_infinite_stops_the_run(job, tmp_path, monkeypatch):
    spoil(monkeypatch, dict.fromkeys(range(2, 20), math.inf))
    with pytest.raises(SystemExit, match="the loss became nan at step 7"):
        job(tmp_path, max_steps=20)


@pytest.mark.parametrize("kind", ["own", "lora", "stock"])
def test_a_trained_model_is_continued(job, trained, tmp_path, kind):
    stock = GPTNeoXForCausalLM(GPTNeoXConfig(vocab_size=320, eos_token_id=0, **SHAPE))
    start = save_tiny_model(tmp_path / "stock", stock) if kind == "stock" else trained
    flags = {"model_name_or_path": start, "depth": None, "tokenizer_name_or_path": None, "use_peft": kind == "lora"}
    figures = results(job(tmp_path / "run", **flags, eval_strategy="epoch"))
    assert figures["eval_loss"] < figures["start_eval_loss"] < (6 if kind == "stock" else 3)


def test_a_window_is_cut_to_a_table_of_positions_and_may_fill_it(job, tmp_path, capsys):
    start = save_tiny_model(tmp_path / "start", position_embedding_type="learned", max_position_embeddings=32)
    flags = {"model_name_or_path": start, "depth": None, "tokenizer_name_or_path": None, "optimizer": "muon"}
    figures = results(job(tmp_path / "run", **flags, max_length=50, eval_strategy="epoch"))
    assert figures["eval_loss"] < figures["start_eval_loss"]
    assert "Windows have 32 tokens and not 50" in capsys.readouterr().err


def on_each_wrapper(root, text, flags):
    job = Job("pretrain", None, text, flags | {"per_device_train_batch_size": 2})
    for wrapper in ("multi_gpu", "fsdp2"):
        with pytest.MonkeyPatch.context() as patch:
            for variable, value in launch_variables(wrapper).items():
                patch.setenv(variable, value)
            stop_after(2, job, root / wrapper)
            job(root / wrapper)
            job(root / f"{wrapper}-timed", max_steps=None, max_minutes=0.002)


def test_two_processes_stop_resume_and_learn_what_one_does(job, text, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    on_two_processes(tmp_path / "log", on_each_wrapper, tmp_path, text, job.flags)
    alone = saved_weights(job(tmp_path / "alone"))
    for wrapper in ("multi_gpu", "fsdp2"):
        torch.testing.assert_close(saved_weights(tmp_path / wrapper), alone, atol=1e-3, rtol=0)
        assert results(tmp_path / f"{wrapper}-timed")["train_seconds"] >= 0.12


def test_a_dry_run_shows_the_windows_and_writes_nothing(job, tmp_path, capsys):
    job(tmp_path / "run", dry_run=True)
    assert "[input] <|endoftext|>0 " in capsys.readouterr().out and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"preset": "tiny"}, "only one of --preset and --depth"),
        ({"use_peft": True}, "needs a trained model"),
        ({"max_minutes": 0, "optim": "sgd"}, "--max_minutes must be above 0.*use --optimizer"),
        ({"final_dataset_weights": 0}, "nor all 0"),
    ],
)
def test_bad_flags_are_explained(job, tmp_path, flags, message):
    with pytest.raises(SystemExit, match=message):
        job(tmp_path, **flags)


def test_scaling_fits_the_ladder_and_checks_a_larger_model(text, tiny_base, tmp_path):
    config = {"max_length": 32, "per_device_train_batch_size": 2, "bf16": False, "save_strategy": "no"}
    (tmp_path / "each.yaml").write_text(yaml.safe_dump(config))
    flags = {"dataset_name": text, "tokenizer_name_or_path": tiny_base, "pretrain_config": tmp_path / "each.yaml"}
    main(["scaling", *as_flags(flags | {"tokens": [64, 128, 192], "output_dir": tmp_path, "max_eval_bytes": 2000})])
    found = json.loads((tmp_path / "results.json").read_text(encoding="utf-8"))
    assert [(rung["depth"], rung["tokens"]) for rung in found["fitted"]] == [
        *itertools.product((1, 2, 3), (64, 128, 192))
    ]
    assert found["checks"][0]["loss"] == results(tmp_path / "depth-4-tokens-192")["eval_loss"]
    assert len(found["advice"]) == 2 and (tmp_path / "scaling.png").exists()


def test_scratch_goes_from_text_to_a_chat_model_and_does_not_start_again(tiny_base, tmp_path):
    quick = {"max_steps": 1, "bf16": False, "use_cpu": True}
    stages = {name: flags | quick for name, flags in read_stages("cpu").items()}
    stages["train_tokenizer"] = {"vocab_size": 600, "compare_with": [str(tiny_base)]}
    stages["pretrain"] |= {"preset": None, "depth": 1}
    stages["ppo"] |= {"max_completion_length": 4}
    (tmp_path / "stages.yaml").write_text(yaml.safe_dump(stages))
    command = ["scratch", f"--stages={tmp_path / 'stages.yaml'}", f"--output_dir={tmp_path / 'run'}"]
    with before_each_step() as steps:
        main(command)
        main(command)
    assert steps == [1, 1, 1, 1]
    base, chat = (AutoTokenizer.from_pretrained(tmp_path / "run" / stage) for stage in ("pretrain", "ppo"))
    assert (base.eos_token, base.chat_template, chat.eos_token) == ("<|endoftext|>", None, "<|im_end|>")
    assert base.get_vocab() == chat.get_vocab()


def test_the_gpu_stages_name_real_flags():
    from inkgpt.recipes.training.ppo_trainer import PPOConfig
    from inkgpt.recipes.training.reward_trainer import RewardConfig
    from inkgpt.recipes.training.sft_trainer import SFTConfig

    stages = read_stages("gpu")
    for config in (PretrainConfig, SFTConfig, RewardConfig, PPOConfig):
        assert parse_arguments(StartArguments, config, argv=as_flags(stages[config.recipe]))[1].recipe in stages


GAINS = {
    "depth": 2,
    "tie_word_embeddings": False,
    "sliding_window": 8,
    "batch_size_warmup": 0.5,
    "weight_averaging": 0.5,
}


def test_a_run_with_every_option_resumes_exactly_and_exports(job, tmp_path):
    output = job(tmp_path / "unbroken", **GAINS)
    assert_same_weights(job(stop_after(5, job, tmp_path / "resumed", **GAINS), **GAINS), output)
    stock = to_stock(load_model(output))
    assert (stock.config.layer_types, stock.config.sliding_window) == (["sliding_attention", "full_attention"], 8)
    assert not torch.equal(stock.lm_head.weight, stock.model.embed_tokens.weight)
    with pytest.raises(SystemExit, match="belongs to another run: shape was"):
        job(output, **GAINS | {"sliding_window": 9})


def test_the_final_weights_are_the_mean_over_the_last_steps(job, tmp_path):
    plain = job(tmp_path / "plain", save_steps=1, save_total_limit=9)
    last = [saved_weights(plain / f"checkpoint-{step}") for step in (4, 5, 6)]
    expected = {name: torch.stack([weights[name] for weights in last]).mean(0) for name in last[0]}
    torch.testing.assert_close(saved_weights(job(tmp_path / "averaged", weight_averaging=0.5)), expected)


def test_a_growing_batch_spends_the_same_tokens_in_more_steps(job, tmp_path):
    flags = {"max_steps": -1, "max_tokens": 16 * 32 * 13, "per_device_train_batch_size": 16, "batch_size_warmup": 0.5}
    history = json.loads((job(tmp_path, **flags) / "trainer_state.json").read_text(encoding="utf-8"))["log_history"]
    totals = [0, *(entry["tokens"] for entry in history if "loss" in entry)]
    window_counts = [round((after - before) / 32) for before, after in pairwise(totals)]
    assert (len(window_counts), window_counts[0], window_counts[4], window_counts[8:]) == (16, 4, 10, [16] * 8)
    assert totals[-1] == pytest.approx(flags["max_tokens"], rel=0.05)
