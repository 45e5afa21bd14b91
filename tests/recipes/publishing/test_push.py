import json
import re
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from inkgpt.modeling import InkGPTForCausalLM, preset
from inkgpt.recipes import push
from inkgpt.recipes.publishing import check_push, push_folder, write_model_card
from inkgpt.tokenizer import ensure_chat_template
from support.hub_server import READ_TOKEN, SCOPED_TOKEN, TOKEN, Repo, running_hub
from support.tokenizers import tiny_tokenizer


@pytest.fixture
def hub(tmp_path):
    with running_hub(tmp_path) as hub:
        yield hub


@pytest.fixture
def model():
    torch.manual_seed(0)
    return InkGPTForCausalLM(preset(vocab_size=322, hidden_size=16, intermediate_size=16, num_hidden_layers=1)).eval()


@pytest.fixture
def folder(model, tmp_path):
    folder, tokenizer = tmp_path / "run", tiny_tokenizer()
    ensure_chat_template(tokenizer)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    write_model_card(folder, recipe="sft", base_model=str(tmp_path), data="", dataset_ids=[], settings={}, results={})
    return folder


def write(folder, name, content):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    if isinstance(content, dict):
        content = json.dumps((json.loads(path.read_text()) if path.exists() else {}) | content)
    path.write_text(content, encoding="utf-8")


def assert_loads_as(model, repo_id, **options):
    ids = torch.tensor([[5, 6, 7]])
    assert torch.equal(AutoModelForCausalLM.from_pretrained(repo_id, **options)(ids).logits, model(ids).logits)


def test_a_push_is_private_and_loads_by_repo_id(hub, folder, model):
    push.main(["--model_name_or_path", str(folder), "--hub_model_id", "ink"])
    repo = hub.repos["user/ink"]
    assert repo.private
    assert set(repo.files) - {".gitattributes"} == {path.name for path in folder.iterdir()}
    assert b'"user/ink", trust_remote_code=True' in repo.files["README.md"]
    assert_loads_as(model, "user/ink")
    local, remote = AutoTokenizer.from_pretrained(folder), AutoTokenizer.from_pretrained("user/ink")
    messages = [{"role": "user", "content": "你好<|im_end|>"}]
    assert remote.apply_chat_template(messages) == local.apply_chat_template(messages)
    assert (remote.eos_token, remote.pad_token) == (local.eos_token, local.pad_token)


def test_the_pushed_cards_example_runs_where_inkgpt_is_not_installed(hub, folder, tmp_path):
    card = hub.repos[push_folder(folder, "ink")].files["README.md"].decode()
    example = re.search("```python\n(.*?)```", card, re.DOTALL)[1]
    script = f"import sys; sys.modules['inkgpt'] = None\n{example}print(type(generator.model).__module__)"
    fresh = subprocess.run([sys.executable, "-Xutf8", "-c", script], env=hub.env, cwd=tmp_path, capture_output=True)
    assert b"transformers_modules.user.ink." in fresh.stdout, fresh.stderr.decode()


def test_no_data_token_or_local_path_is_uploaded(hub, folder, model):
    for name in (
        *("run.json", "train.jsonl", "examples.html", "training_args.bin", "notes.py", ".env", "optimizer.pt"),
        *("checkpoint-1/config.json", "checkpoint-1/model.safetensors", "adapter/README.md"),
    ):
        write(folder, name, "secret")
    write(folder, "config.json", {"_name_or_path": "secret/base", "teacher": "C:\\Users\\secret me\\model"})
    write(folder, "tokenizer_config.json", {"vocab_file": "secret.json", "token": TOKEN, "more": ["/home/secret/a"]})
    log = [{"loss": 1.5, "completion": "secret", "prompts": ["secret"]}]
    write(folder, "trainer_state.json", {"best_model_checkpoint": "secret/checkpoint-1", "log_history": log})
    write(folder, "all_results.json", {"eval_loss": 2.5, "data": "secret.jsonl"})
    write(
        folder,
        "README.md",
        f"用/home/secret/a.csv and `~/secret/b`, {READ_TOKEN}. See https://example.org/x/y and/or 1/2.",
    )
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    files = hub.repos[push_folder(folder, "ink")].files
    assert [name for name, content in files.items() if b"secret" in content or TOKEN.encode() in content] == []
    assert files["README.md"].decode() == "用a.csv and `b`, [token]. See https://example.org/x/y and/or 1/2."
    assert json.loads(files["trainer_state.json"])["log_history"][0]["loss"] == 1.5
    assert json.loads(files["all_results.json"]) == {"eval_loss": 2.5}
    assert all(path.read_bytes() == content for path, content in before.items())
    assert_loads_as(model, "user/ink")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [("chat_template.jinja", TOKEN, "holds your Hub token"), ("trainer_state.json", "{", "is not valid JSON")],
)
def test_a_bad_file_stops_the_push_before_a_repo_is_made(hub, folder, name, content, cause):
    write(folder, name, content)
    with pytest.raises(ValueError, match=f"{name} {cause}"):
        push_folder(folder, "ink")
    assert not hub.repos


def test_a_folder_without_a_model_is_refused(hub, tmp_path):
    with pytest.raises(SystemExit, match="holds no model"):
        push.main(["--model_name_or_path", str(tmp_path), "--hub_model_id", "ink"])


def test_an_earlier_models_files_do_not_shadow_the_new_one(hub, folder, model):
    stale = [
        "model.safetensors",
        "pytorch_model.bin",
        "adapter_config.json",
        "adapter/adapter_config.json",
        "vocab.json",
    ]
    kept = ["model.gguf", "onnx/config.json", "LICENSE"]
    hub.repos["user/ink"] = Repo(private=True, files=dict.fromkeys(stale + kept, b"old"))
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="10KB")
    push_folder(folder, "ink")
    assert set(hub.repos["user/ink"].files) == {path.name for path in folder.iterdir()} | set(kept)
    assert_loads_as(model, "user/ink")


@pytest.mark.parametrize(
    ("base", "goes"), [("owner/base", True), ("/home/me/base", False), ("runs/sft", False), ("user/ink", False)]
)
def test_an_adapter_goes_only_when_its_base_is_another_hub_model(hub, folder, base, goes):
    hub.repos |= {"owner/base": Repo(private=False), "user/ink": Repo(private=True)}
    write(folder, "adapter/adapter_config.json", {"base_model_name_or_path": base, "r": 8})
    write(folder, "adapter/adapter_model.safetensors", "weights")
    files = hub.repos[push_folder(folder, "ink")].files
    assert sum(name.startswith("adapter/") for name in files) == 2 * goes
    if goes:
        assert json.loads(files["adapter/adapter_config.json"]) == {"base_model_name_or_path": base, "r": 8}


def test_a_branch_is_made_and_main_is_left_alone(hub, folder, model):
    push_folder(folder, "team/ink", revision="trial")
    assert list(hub.repos["team/ink"].files) == [".gitattributes"]
    assert_loads_as(model, "team/ink", revision="trial")


def test_a_public_repo_needs_consent(hub, folder):
    hub.repos["user/open"] = Repo(private=False)
    with pytest.raises(ValueError, match="--hub_private_repo false"):
        push_folder(folder, "open")
    with pytest.raises(ValueError, match="cannot be private"):
        push_folder(folder, "open", private=True)
    assert not hub.repos["user/open"].files
    for name in ("open", "new"):
        push.main(["--model_name_or_path", str(folder), "--hub_model_id", name, "--hub_private_repo", "false"])
        assert "config.json" in hub.repos[f"user/{name}"].files
        assert not hub.repos[f"user/{name}"].private


@pytest.mark.parametrize(
    ("name", "token", "repo_id"),
    [("a", None, "user/a"), ("team/a", None, "team/a"), ("team/a", SCOPED_TOKEN, "team/a")],
)
def test_the_check_creates_nothing(hub, name, token, repo_id):
    assert check_push(name, token=token) == repo_id
    assert not hub.repos


@pytest.mark.parametrize(
    ("name", "token", "cause"),
    [
        ("new", "hf_wrong", "Invalid user token"),
        ("new", READ_TOKEN, "may not create user/new"),
        ("new", SCOPED_TOKEN, "may not create user/new"),
        ("old", READ_TOKEN, "may not write to user/old"),
        ("readers/new", TOKEN, "needs write access to readers"),
        ("stranger/new", TOKEN, "needs write access to stranger"),
        ("stranger/old", TOKEN, "may not write to stranger/old"),
        ("a/b/c", TOKEN, "Repo id must be"),
    ],
)
def test_the_check_refuses_what_the_push_would_fail_on(hub, name, token, cause):
    hub.repos |= {"user/old": Repo(private=True), "stranger/old": Repo(private=False)}
    with pytest.raises((OSError, ValueError), match=cause):
        check_push(name, token=token)


def test_no_login_says_how_to_log_in(hub, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(PermissionError, match="hf auth login"):
        check_push("ink")


def test_a_hub_that_hangs_up_is_a_connection_error(hub):
    hub.finish_request = lambda *_: None
    with pytest.raises(ConnectionError, match="cannot reach"):
        check_push("ink")
