"""The shipped configs, through the real `accelerate launch`."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from accelerate.commands.config.config_args import load_config_from_file
from accelerate.commands.launch import launch_command_parser
from transformers import AutoModelForCausalLM

from support.processes import CONFIGS, ENVIRONMENT, PATIENCE, free_port, launch_variables, launched
from support.recipes import preference_rows, recipe_flags, saved_weights, write_rows
from support.runs import Job, checkpoints

LOAD_WITHOUT_INKGPT = """
import json, sys
sys.modules["inkgpt"] = None
import torch, transformers
for folder in sys.argv[1:]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    print(json.dumps(model(torch.tensor([[5, 6, 7]])).logits.tolist()))
"""


@pytest.fixture(scope="module")
def job(tiny_base, tmp_path_factory):
    data = write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", preference_rows(9))
    return Job("sft", tiny_base, data, {"per_device_train_batch_size": 4})


def launch(log, config, options, job, folder, **flags):
    script = ["-m", "inkgpt.recipes.sft", *recipe_flags(job.model, job.data, folder, use_cpu=None, **flags)]
    return launched(log, "accelerate.commands.launch", "--config_file", CONFIGS / f"{config}.yaml", *options, *script)


@pytest.fixture(scope="module")
def on_two_machines(job, tmp_path_factory):
    root = tmp_path_factory.mktemp("machines")
    meeting = ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    run = {"job": job, "folder": root / "run", "per_device_train_batch_size": 2}
    with (
        launch(root / "log", "multi_machine", [*meeting, "--machine_rank=0"], **run) as first,
        launch(root / "log", "multi_machine", [*meeting, "--machine_rank=1"], **run) as second,
    ):
        assert [first.wait(PATIENCE), second.wait(PATIENCE)] == [0, 0], (root / "log").read_text(encoding="utf-8")
    return root


@pytest.fixture(scope="module")
def interrupted_under_fsdp(job, tmp_path_factory):
    root = tmp_path_factory.mktemp("fsdp")
    port, log = [f"--main_process_port={free_port()}"], root / "log"
    with launch(log, "fsdp2", port, job, root / "run", max_steps=5000, logging_steps=1) as launcher:
        while launcher.poll() is None and "'loss'" not in log.read_text(encoding="utf-8"):
            time.sleep(0.05)
        os.killpg(launcher.pid, signal.SIGINT)  # as a terminal does
        assert launcher.wait(PATIENCE) == 130, log.read_text(encoding="utf-8")
    return root


def test_two_launchers_train_as_two_machines(job, on_two_machines, tmp_path):
    assert "Processes: 2" in (on_two_machines / "log").read_text(encoding="utf-8")
    torch.testing.assert_close(saved_weights(on_two_machines / "run"), saved_weights(job(tmp_path)), rtol=0, atol=5e-6)


def test_ctrl_c_under_a_launcher_saves(interrupted_under_fsdp):
    (saved,) = checkpoints(interrupted_under_fsdp / "run")
    log = (interrupted_under_fsdp / "log").read_text(encoding="utf-8")
    assert "Processes: 2" in log
    assert f"Stopped at step {saved.removeprefix('checkpoint-')} of 5000" in log


def test_what_they_save_loads_where_inkgpt_is_not_installed(on_two_machines, interrupted_under_fsdp, tmp_path):
    folders = [on_two_machines / "run", *(interrupted_under_fsdp / "run").glob("checkpoint-*")]
    command = [sys.executable, "-c", LOAD_WITHOUT_INKGPT, *folders]
    printed = subprocess.check_output(command, env=os.environ | ENVIRONMENT | {"HF_HOME": str(tmp_path)}, text=True)
    for folder, line in zip(folders, printed.splitlines(), strict=True):
        expected = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([[5, 6, 7]])).logits
        torch.testing.assert_close(torch.tensor(json.loads(line)), expected)


@pytest.mark.parametrize("config", sorted(path.name for path in CONFIGS.iterdir()))
def test_accelerate_knows_every_key_of_a_shipped_config(config):
    parsed, flags = load_config_from_file(str(CONFIGS / config)), vars(launch_command_parser().parse_args(["script"]))
    assert parsed.num_processes > 1
    assert {*parsed.fsdp_config, *parsed.deepspeed_config} <= flags.keys()


@pytest.mark.parametrize(
    "flags",
    [
        ["--cpu", "--num_processes=2"],
        ["--num_processes=2"],
        ["--cpu", "--num_machines=2", "--main_process_ip=127.0.0.1", "--main_process_port=29500"],
    ],
)
def test_a_launch_that_starts_one_lone_process_is_refused(job, tmp_path, monkeypatch, flags):
    monkeypatch.setattr("accelerate.commands.launch.default_config_file", str(tmp_path / "none.yaml"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    for name, value in launch_variables(None, *flags).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit, match=r"started alone.*--multi_gpu"):
        job(tmp_path / "run")
    assert not (tmp_path / "run").exists()
