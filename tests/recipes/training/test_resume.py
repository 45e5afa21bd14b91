"""However a run ends, the same command brings it to the weights of an unbroken one."""

import errno
import functools
import json
import os
import shutil
import signal
import sys
from types import SimpleNamespace

import pytest
import torch
from peft import AutoPeftModelForCausalLM, AutoPeftModelForSequenceClassification
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from inkgpt.recipes.training import checkpoint, interruptions
from inkgpt.recipes.training.base_model import fingerprint
from support.processes import in_own_process
from support.recipes import preference_rows, saved_weights, write_rows
from support.runs import Job, assert_same_weights, before_each_step, checkpoints, contents, run_until_killed, stop_after

STEPS = 5  # three to an epoch, so that a resumed run meets a new shuffle


@pytest.fixture(scope="module")
def unbroken(tiny_base, tmp_path_factory):
    """A job, and the folder in which it ran undisturbed."""
    root = tmp_path_factory.mktemp("unbroken")
    data = write_rows(root / "rows.jsonl", preference_rows(10))

    @functools.cache
    def run(recipe="sft", lora=False):
        flags = {"max_steps": STEPS, "per_device_train_batch_size": 4, "use_peft": lora, "lora_dropout": 0.1 * lora}
        if recipe == "ppo":  # with a target that moves the KL weight, which a checkpoint must then carry
            flags |= {"reward_model_name_or_path": run("reward", False)[1], "max_completion_length": 4}
            flags |= {"target_kl": 1e-4, "num_mini_batches": 2}
        job = Job(recipe, tiny_base, data, flags | {"learning_rate": 1e-3, "save_steps": 2})
        return job, job(root / f"{recipe}-{lora}", save_total_limit=STEPS)

    return run


def score_offset(folder):
    return json.loads((folder / "config.json").read_text(encoding="utf-8"))["score_offset"]


@pytest.mark.parametrize(
    ("recipe", "lora", "moment", "steps_left"),
    [
        ("sft", False, ("open", "carried_state.json", 3), [3, 4, 5]),  # the second checkpoint is half written
        ("sft", True, ("os.rename", "all_results.json", 1), []),  # the final files are being moved into place
        ("reward", False, ("os.remove", "optimizer.safetensors", 1), [5]),  # an old checkpoint is half deleted
        ("reward", True, ("os.rename", ".unfinished", 1), [1, 2, 3, 4, 5]),  # the adapter's base is nearly saved
        ("ppo", False, ("os.rename", ".unfinished", 2), [3, 4, 5]),  # a checkpoint is whole but has no name yet
        ("ppo", True, ("os.rename", "checkpoint-2", 1), [5]),  # there are two checkpoints
    ],
)
def test_a_killed_run_resumes_to_the_same_weights(unbroken, tmp_path, recipe, lora, moment, steps_left):
    (job, expected), folder = unbroken(recipe, lora), tmp_path / "run"
    assert in_own_process(tmp_path / "log", run_until_killed, job, folder, *moment) == -signal.SIGKILL
    assert not (folder / "config.json").exists()
    with before_each_step() as steps:
        job(folder)
    assert steps == steps_left
    assert_same_weights(folder, expected)
    assert score_offset(folder) == score_offset(expected)
    assert checkpoints(folder) == [f"checkpoint-{STEPS}"]


@pytest.mark.parametrize(("name", "step"), [("SIGINT", 1), ("SIGTERM", 3), ("SIGHUP", 1)])
def test_a_signal_saves_the_step_under_way(unbroken, tmp_path, name, step):
    (job, expected), number = unbroken(), getattr(signal, name)
    own_handler = signal.signal(number, signal.default_int_handler)
    try:
        stop_after(step, job, tmp_path, number)
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, own_handler)
    assert checkpoints(tmp_path) == [f"checkpoint-{step}"]
    assert_same_weights(job(tmp_path), expected)


def test_a_second_ctrl_c_stops_at_once(unbroken, tmp_path, monkeypatch):
    monkeypatch.setattr(interruptions, "ECHO_SECONDS", -1)
    with (
        before_each_step(lambda _, step: step == 3 and [signal.raise_signal(signal.SIGINT) for _ in range(2)]),
        pytest.raises(SystemExit, match="130"),
    ):
        unbroken()[0](tmp_path)
    assert checkpoints(tmp_path) == ["checkpoint-2"]


def test_ctrl_c_saves_although_it_also_ended_the_reader_of_the_output(unbroken, tmp_path, monkeypatch):
    def end_both(trainer, step):
        os.close(reading_end)
        signal.raise_signal(signal.SIGINT)

    reading_end, writing_end = os.pipe()
    job, _ = unbroken()
    with (
        pytest.raises(BrokenPipeError),
        os.fdopen(writing_end, "w", buffering=1) as pipe,
        monkeypatch.context() as patch,
    ):
        patch.setattr(sys, "stdout", pipe)
        with before_each_step(end_both), pytest.raises(SystemExit, match="130"):
            job(tmp_path, logging_steps=1)
    assert checkpoints(tmp_path) == ["checkpoint-1"]


def test_checkpoints_are_made_by_the_clock_by_default(unbroken, tmp_path):
    def ten_minutes_pass(trainer, step):
        trainer.interruptions.saved_at -= 600 * (step == 3)

    job, _ = unbroken()
    with before_each_step(ten_minutes_pass):
        job(tmp_path, save_steps=None, save_total_limit=9)
    assert checkpoints(tmp_path) == ["checkpoint-3", "checkpoint-5"]


def test_the_clock_and_the_end_of_an_epoch_can_ask_for_the_same_checkpoint(unbroken, tmp_path):
    job, expected = unbroken()
    assert_same_weights(job(tmp_path, save_strategy="epoch", save_minutes=0), expected)


@pytest.mark.parametrize("optim", ["sgd", "adafactor"])
def test_other_optimizers_resume(unbroken, tmp_path, optim):
    job, _ = unbroken()
    resumed = job(stop_after(2, job, tmp_path / "resumed", optim=optim), optim=optim)
    assert_same_weights(resumed, job(tmp_path / "unbroken", optim=optim))


@pytest.mark.parametrize(("recipe", "lora"), [("sft", False), ("reward", True)])
def test_a_longer_budget_continues(unbroken, tmp_path, recipe, lora):
    job, constant = unbroken(recipe, lora)[0], {"lr_scheduler_type": "constant"}
    (job(tmp_path / "extended", max_steps=3, **constant) / "README.md").write_text("My own notes.")
    with before_each_step() as steps:
        extended = job(tmp_path / "extended", **constant)
    assert steps == [4, 5]
    assert (extended / "README.before-step-5.md").read_text() == "My own notes."
    assert (extended / "README.md").read_text().startswith("---")
    assert_same_weights(extended, job(tmp_path / "unbroken", **constant))
    assert score_offset(extended) == score_offset(tmp_path / "unbroken")


def test_micro_batches_and_logging_may_change(unbroken, tmp_path):
    job, expected = unbroken()
    stop_after(2, job, tmp_path)
    smaller = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_tokens_per_micro_batch": 40}
    job(tmp_path, logging_steps=1, activation_checkpointing=True, **smaller)
    torch.testing.assert_close(saved_weights(tmp_path), saved_weights(expected), rtol=0, atol=1e-5)


@pytest.mark.parametrize("largest_file", [2_000, 50_000, 150_000])  # the model's code, its weights, the optimizer
def test_a_failed_write_keeps_the_last_checkpoint(unbroken, tmp_path, monkeypatch, largest_file):
    resource, save = pytest.importorskip("resource"), checkpoint.save

    def save_with_little_room(trainer):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, limits[1]))
        try:
            save(trainer)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    job, _ = unbroken()
    before = contents(stop_after(2, job, tmp_path))
    monkeypatch.setattr(checkpoint, "save", save_with_little_room)
    with pytest.raises(SystemExit, match=r"could not write .*checkpoint-2, is intact. Free some space"):
        job(tmp_path)
    assert contents(tmp_path) == before


def test_a_disk_that_fills_at_the_very_end_loses_nothing(unbroken, tmp_path, monkeypatch):
    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    job, expected = unbroken()
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=r"No space left.*checkpoint-5, is intact"):
        patch.setattr("inkgpt.recipes.training.final_model.write_model_card", full)
        job(tmp_path)
    with before_each_step() as steps:
        assert_same_weights(job(tmp_path), expected)
    assert not steps


def spoil_loss(trainer):
    trainer.model.model.norm.weight.data.fill_(torch.nan)


def spoil_gradient(trainer):
    trainer.model.model.norm.weight.register_hook(lambda gradient: gradient * torch.inf)


def spoil_update(trainer):
    trainer.optimizer.param_groups[0]["lr"] = torch.inf


@pytest.mark.parametrize(
    ("spoil", "what"), [(spoil_loss, "loss"), (spoil_gradient, "gradient"), (spoil_update, "sum of the weights")]
)
def test_nan_never_replaces_the_last_good_checkpoint(unbroken, tmp_path, spoil, what):
    job, expected = unbroken()
    with (
        before_each_step(lambda trainer, step: step == 4 and spoil(trainer)),
        pytest.raises(SystemExit, match=rf"the {what} became (nan|inf) at step 4.*checkpoint-2, is intact"),
    ):
        job(tmp_path)
    assert_same_weights(tmp_path / "checkpoint-2", expected / "checkpoint-2")
    assert checkpoints(tmp_path) == ["checkpoint-2"]


@pytest.mark.parametrize(
    ("file", "kept"),
    [("model.safetensors", 0.5), ("optimizer.safetensors", None), ("trainer_state.json", 0), ("tokenizer.json", 0.5)],
)
def test_a_damaged_checkpoint_is_named(unbroken, tmp_path, file, kept):
    job, expected = unbroken()
    folder = shutil.copytree(expected, tmp_path / "run")
    path = folder / "checkpoint-5" / file
    path.unlink() if kept is None else os.truncate(path, int(path.stat().st_size * kept))
    with pytest.raises(SystemExit, match=rf"checkpoint-5 is damaged: {file} (cannot be read|is missing)"):
        job(folder, max_steps=STEPS + 1)


def test_the_advice_for_a_damaged_checkpoint_works(unbroken, tmp_path):
    job, expected = unbroken()
    folder = shutil.copytree(expected, tmp_path / "run")
    shutil.move(folder / "checkpoint-5", tmp_path)
    with before_each_step() as steps:
        job(folder, max_steps=STEPS + 1)
    assert steps == [5, 6]


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("recipe", ["sft", "reward", "ppo"])
def test_a_checkpoint_loads_as_a_model_and_holds_no_pickle(unbroken, recipe, lora):
    folder = unbroken(recipe, lora)[1]
    if recipe == "reward":
        whole, adapted = AutoModelForSequenceClassification, AutoPeftModelForSequenceClassification
    else:
        whole, adapted = AutoModelForCausalLM, AutoPeftModelForCausalLM
    last = folder / f"checkpoint-{STEPS}"
    ids = AutoTokenizer.from_pretrained(last)("<|im_start|>hello", return_tensors="pt")["input_ids"]
    loaded = (adapted if lora else whole).from_pretrained(last).eval()
    torch.testing.assert_close(loaded(ids).logits, whole.from_pretrained(folder)(ids).logits, rtol=1e-4, atol=1e-5)
    assert {path.suffix for path in contents(folder)} <= {".json", ".safetensors", ".py", ".jinja", ".md", ".html"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_has_the_fingerprint_that_format_1_stored_in_any_dtype(dtype):
    model = torch.nn.Linear(1024, 300, bias=False)
    model.weight.data = (torch.arange(307_200.0) % 251).view(300, 1024).to(dtype)
    tokenizer = SimpleNamespace(get_vocab=lambda: {"a": 0}, chat_template=None)
    assert fingerprint(model, tokenizer) == "e2c05c5bb54b83d14fe5d10a9f80189c"
