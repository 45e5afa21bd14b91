"""Which commands an output folder accepts, and what a run tells its user."""

import shutil
from dataclasses import replace

import pytest
import torch

from support.hub_server import TOKEN, running_hub
from support.processes import in_own_process
from support.recipes import preference_rows, run_recipe, save_tiny_model, saved_weights, write_rows
from support.runs import Job, assert_same_weights, before_each_step, checkpoints, contents, stop_after


@pytest.fixture(scope="module")
def job(tiny_base, tmp_path_factory):
    data = write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", preference_rows(10))
    return Job("sft", tiny_base, data, {"max_steps": 3, "per_device_train_batch_size": 4})


@pytest.fixture(scope="module")
def original(job, tmp_path_factory):
    return job(tmp_path_factory.mktemp("finished"))


@pytest.fixture
def finished(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def assert_refused(job, folder, message, **changes):
    before = contents(folder)
    with pytest.raises(SystemExit, match=message):
        job(folder, **changes)
    assert contents(folder) == before


def test_a_finished_run_is_left_alone_wherever_its_inputs_now_lie(job, finished, tmp_path, capsys):
    model, data = shutil.copytree(job.model, tmp_path / "model"), shutil.copy(job.data, tmp_path / "renamed.jsonl")
    written = (finished / "model.safetensors").stat().st_ctime_ns
    replace(job, model=model, data=data)(finished)
    assert "This run is finished" in capsys.readouterr().err
    assert (finished / "model.safetensors").stat().st_ctime_ns == written


def test_a_deleted_model_is_written_again(job, finished, original):
    (finished / "model.safetensors").unlink()
    assert_same_weights(job(finished), original)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"learning_rate": 0.5, "seed": 7}, "learning_rate was 0.0001 and is now 0.5; seed was 42 and is now 7"),
        ({"per_device_train_batch_size": 2}, "batch_size was 4 and is now 2"),
        ({"use_peft": True}, "use_peft was False and is now True"),
        ({"max_length": 100}, "max_length was 1024 and is now 100"),
        ({"max_steps": 2}, "at step 3, past this budget of 2"),
    ],
)
def test_other_settings_are_refused_by_name(job, finished, changes, message):
    assert_refused(job, finished, message, **changes)


def test_another_model_other_data_or_another_recipe_is_refused(job, finished, tmp_path):
    rows = preference_rows(10)
    rows[7]["chosen"][0]["content"] += "!"
    assert_refused(replace(job, data=write_rows(tmp_path / "rows.jsonl", rows)), finished, "the data differs")
    other_model = save_tiny_model(tmp_path / "model", initializer_range=0.03)
    assert_refused(replace(job, model=other_model), finished, "the model differs")
    assert_refused(replace(job, model=finished), finished, "the model differs")
    assert_refused(replace(job, recipe="reward"), finished, "it is a run of sft")


def test_a_budget_cannot_end_on_a_step_already_taken(job, tmp_path):
    assert_refused(job, stop_after(2, job, tmp_path), "already at step 2 of a longer run", max_steps=2)


def test_without_checkpoints_a_run_still_stops_safely_and_ends_as_a_model(job, original, tmp_path):
    job(stop_after(1, job, tmp_path, save_strategy="no"), save_strategy="no")
    assert_same_weights(tmp_path, original)
    assert not checkpoints(tmp_path)
    assert_refused(job, tmp_path, "no checkpoint", max_steps=4)


@pytest.mark.parametrize(("name", "message"), [("thesis.txt", "holds thesis.txt"), ("run.json", "not the record")])
def test_a_foreign_folder_is_refused(job, tmp_path, name, message):
    (tmp_path / name).write_text('{"mine": true}')
    assert_refused(job, tmp_path, message)
    assert len([*tmp_path.iterdir()]) == 1


def test_a_second_run_on_a_folder_is_refused_and_the_first_goes_on(job, original, tmp_path):
    def second_run(trainer, step):
        if step == 2:
            assert in_own_process(tmp_path / "log", run_recipe, "sft", job.model, job.data, tmp_path / "run") == 1

    with before_each_step(second_run):
        assert_same_weights(job(tmp_path / "run"), original)
    assert "another run is writing" in (tmp_path / "log").read_text(encoding="utf-8")


def test_out_of_memory_says_what_to_change_and_the_folder_stays_free(job, tmp_path):
    with (
        before_each_step(lambda *_: torch.empty(2**60, dtype=torch.uint8)),
        pytest.raises(SystemExit, match=r"out of memory. Lower --max_tokens_per_micro_batch.*--use_peft"),
    ):
        job(tmp_path)
    assert (job(tmp_path, use_peft=True) / "adapter").exists()


def test_pickled_weights_are_refused(job, tmp_path):
    model = shutil.copytree(job.model, tmp_path / "model")
    torch.save(saved_weights(model), model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    with pytest.raises(SystemExit, match=r"error: .*safetensors"):
        replace(job, model=model)(tmp_path / "run")


def test_pushing_may_be_added_later_and_no_file_holds_the_token(job, original, tmp_path, capsys):
    folder = stop_after(1, job, tmp_path / "run", hub_token=TOKEN)
    with running_hub(tmp_path) as hub:
        job(folder, push_to_hub=True, hub_token=TOKEN)
        job(folder, push_to_hub=True, hub_model_id="user/again")
    for name in ("user/run", "user/again"):
        assert hub.repos[name].files["model.safetensors"] == (original / "model.safetensors").read_bytes()
    assert not any(TOKEN.encode() in content for content in contents(folder).values())
    assert TOKEN not in "".join(capsys.readouterr())


@pytest.mark.parametrize(("capabilities", "precision"), [({}, "float32"), ({"avx512_bf16": True}, "bfloat16")])
def test_a_cpu_needs_no_flags(job, tmp_path, monkeypatch, capsys, capabilities, precision):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: None)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    job(tmp_path, bf16=None, use_cpu=None)
    assert f"Device: cpu. Precision: {precision}" in capsys.readouterr().err
    assert {weight.dtype for weight in saved_weights(tmp_path).values()} == {torch.float32}
