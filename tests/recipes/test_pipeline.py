"""The three recipes chained, and what they wrote used elsewhere."""

import json
import os
import subprocess
import sys

import pytest
import torch
import transformers

from inkgpt.__main__ import main
from support.hub_server import running_hub
from support.recipes import run_recipe

TOKENS = [[5, 320, 7, 321]]
LOAD_ELSEWHERE = """
import json, sys
jobs, tokens, installed = json.loads(sys.argv[1])
if installed:
    import inkgpt
else:
    sys.modules["inkgpt"] = None  # any import of it fails
import torch, transformers
outputs = []
for name, auto_class in jobs:
    options = {} if installed else {"trust_remote_code": True}
    model, report = getattr(transformers, auto_class).from_pretrained(name, output_loading_info=True, **options)
    assert not report["missing_keys"] and type(model).__module__.startswith("inkgpt") == installed
    assert name.endswith("critic") or transformers.AutoTokenizer.from_pretrained(name, **options).chat_template
    outputs.append(model(torch.tensor(tokens))[0].tolist())
if not installed:
    model.save_pretrained("resaved")
    assert torch.equal(type(model).from_pretrained("resaved")(torch.tensor(tokens))[0], torch.tensor(outputs[-1]))
print(json.dumps(outputs))
"""


@pytest.fixture(scope="module")
def demo(tiny_base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    main(["demo", f"--model_name_or_path={tiny_base}", f"--output_dir={folder}", "--max_steps=1"])
    return folder


def outputs_elsewhere(jobs, folder, *, installed, environment=None):
    environment = os.environ | {"HF_HOME": str(folder / "cache")} | (environment or {})
    command = [sys.executable, "-c", LOAD_ELSEWHERE, json.dumps([jobs, TOKENS, installed])]
    done = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, stdin=subprocess.DEVNULL
    )
    assert done.returncode == 0, done.stderr
    return [torch.tensor(output) for output in json.loads(done.stdout.splitlines()[-1])]


def outputs_here(jobs):
    return [getattr(transformers, auto).from_pretrained(name)(torch.tensor(TOKENS))[0] for name, auto in jobs]


def test_the_demo_run_again_trains_nothing_and_shows_its_results(demo, tiny_base, capsys):
    written = (demo / "ppo" / "model.safetensors").stat().st_mtime_ns
    main(["demo", f"--model_name_or_path={tiny_base}", f"--output_dir={demo}", "--max_steps=1"])
    assert (demo / "ppo" / "model.safetensors").stat().st_mtime_ns == written
    assert "After PPO" in capsys.readouterr().out
    assert (demo / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("installed", [True, False])
def test_every_folder_loads_in_a_fresh_process(demo, tiny_base, chat_data, tmp_path, installed):
    lora = run_recipe("sft", tiny_base, chat_data, tmp_path / "lora", use_peft=True, max_steps=1)
    heads = {
        demo / "reward": "ForSequenceClassification",  # first: loading the backbone first can hide a fault in a head
        demo / "ppo" / "checkpoint-1" / "critic": "ForTokenClassification",
        **dict.fromkeys([demo / "sft", demo / "sft" / "checkpoint-1", demo / "ppo", lora], "ForCausalLM"),
    }
    jobs = [(str(folder), f"AutoModel{kind}") for folder, head in heads.items() for kind in (head, "")]
    torch.testing.assert_close(outputs_elsewhere(jobs, tmp_path, installed=installed), outputs_here(jobs))
    if not installed:
        assert {"modeling_inkgpt.py", "layers_inkgpt.py"} <= {path.name for path in (tmp_path / "resaved").iterdir()}


def test_push_to_hub_round_trips(tiny_base, chat_data, tmp_path):
    with running_hub(tmp_path) as hub:
        flags = {"max_steps": 1, "use_peft": True, "push_to_hub": True, "hub_model_id": "chat"}
        out = run_recipe("sft", tiny_base, chat_data, tmp_path / "out", **flags)
        ((repo_id, repo),) = hub.repos.items()
        loaded = outputs_elsewhere([(repo_id, "AutoModelForCausalLM")], tmp_path, installed=False, environment=hub.env)
    torch.testing.assert_close(loaded, outputs_here([(out, "AutoModelForCausalLM")]))
    assert repo.private
    assert not [name for name in repo.files if "/" in name or name == "run.json"]
    assert not [name for name, content in repo.files.items() if str(tmp_path.parent).encode() in content]


def test_the_login_is_checked_before_anything_is_loaded(tmp_path):
    with running_hub(tmp_path), pytest.raises(SystemExit, match="token"):
        run_recipe("sft", "no/model", "no data", tmp_path / "out", push_to_hub=True, hub_token="hf_wrong")
    assert not (tmp_path / "out").exists()
