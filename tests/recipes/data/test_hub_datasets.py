"""Hub ids, through the real `datasets` client against a server on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import datasets
import huggingface_hub
import pytest

from inkgpt.recipes.data import DataArguments, load_records, load_splits
from support.conversations import assistant, user
from support.recipes import results, run_recipe
from support.tokenizers import tiny_tokenizer

COMMIT = "c" * 40


def lines(*questions):
    return "".join(json.dumps({"question": question, "answer": "yes"}) + "\n" for question in questions).encode()


REPOS = {
    "owner/chats": {"train-0.jsonl": lines("a", "b", "c"), "train-1.jsonl": lines("d"), "test.jsonl": lines("t")},
    "owner/books": {f"train-{part}.jsonl": b'{"text": "one plus two"}\n' * 40 for part in range(2)},
    "owner/table": {"train.csv": b"question,answer\nNA,007\n"},
}


class Handler(BaseHTTPRequestHandler):
    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        parts = urlsplit(self.path).path.removeprefix("/api").split("/")[2:]
        files, route, rest = REPOS.get("/".join(parts[:2])), parts[2:3], "/".join(parts[4:])
        listing = [{"type": "file", "path": n, "size": len(x), "oid": n} for n, x in (files or {}).items()]
        if files is None:
            self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif route == ["resolve"] and rest in files:
            self.server.downloads |= {rest} if self.command == "GET" else set()
            self.reply(200, files[rest], {"ETag": hashlib.sha1(files[rest]).hexdigest()})
        elif rest:
            self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        elif route == ["paths-info"]:
            self.reply(200, json.dumps([f for f in listing if f["path"] in parse_qs(body)["paths"]]).encode(), {})
        else:
            info = {"id": "/".join(parts[:2]), "sha": COMMIT}
            self.reply(200, json.dumps(listing if route == ["tree"] else info).encode(), {})

    do_GET = do_HEAD = do_POST = respond

    def reply(self, status, content, headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), "X-Repo-Commit": COMMIT, **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.downloads, url = set(), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        client = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        library = {
            "HF_ENDPOINT": url,
            "HF_HUB_OFFLINE": False,
            "DOWNLOADED_DATASETS_PATH": tmp_path / "downloads",
            "HF_UPDATE_DOWNLOAD_COUNTS": False,  # these two would call other hosts
            "USE_PARQUET_EXPORT": False,
        }
        for module, settings in ((huggingface_hub.constants, client), (datasets.config, library)):
            for name, value in settings.items():
                monkeypatch.setattr(module, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        huggingface_hub.close_session()
        huggingface_hub.HfFileSystem.clear_instance_cache()
        yield server
        huggingface_hub.close_session()
        huggingface_hub.HfFileSystem.clear_instance_cache()
        server.shutdown()


def test_a_hub_dataset_keeps_its_splits_and_is_read_again_offline(hub, monkeypatch):
    result = load_splits(DataArguments("owner/chats"), "chat")
    assert [row["messages"][0]["content"] for row in result.train] == ["a", "b", "c", "d"]
    assert list(result.eval) == [{"messages": [user("t"), assistant("yes")], "origin": "owner/chats, test, row 1"}]
    assert (result.description, result.hub_ids) == ("owner/chats", ["owner/chats"])
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    assert load_splits(DataArguments("owner/chats"), "chat").fingerprint == result.fingerprint


def test_streaming_downloads_only_what_it_needs(hub):
    prompts = load_records("owner/chats", "prompt", streaming=True, max_samples=2)
    assert list(prompts["prompt"]) == [[user("a")], [user("b")]]
    assert hub.downloads == {"train-0.jsonl"}


def test_pretraining_streams_only_the_rows_that_it_was_asked_for(hub, tiny_base, tmp_path):
    flags = {"dataset_streaming": True, "max_samples": 30, "max_length": 1, "per_device_train_batch_size": 30}
    run = run_recipe("pretrain", tiny_base, "owner/books", tmp_path / "run", **flags)
    assert results(run)["train_step"] == len(tiny_tokenizer().encode("one plus two<|endoftext|>"))
    assert hub.downloads == {"train-0.jsonl"}
    assert "https://huggingface.co/datasets/owner/books" in (run / "README.md").read_text(encoding="utf-8")


def test_cells_of_a_hub_table_are_not_retyped(hub):
    assert list(load_records("owner/table", "chat")["messages"]) == [[user("NA"), assistant("007")]]


def test_an_unknown_id_says_both_things_that_it_is_not(hub):
    with pytest.raises(ValueError, match=r"owner/missing is not a local path.*doesn't exist on the Hub"):
        load_records("owner/missing", "chat")
