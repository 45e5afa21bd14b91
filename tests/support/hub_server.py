"""A Hugging Face Hub on the loopback interface, for the real huggingface_hub client.

with running_hub(tmp_path) as hub:   # this process is now logged in to it as `user`
    ...                              # and so is a subprocess given `env=hub.env`
    hub.repos["user/name"].files     # path -> bytes, on the main branch
"""

import base64
import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import yaml
from huggingface_hub import ModelCard, close_session, constants, hf_api
from transformers.utils.hub import hf_api as transformers_hf_api

USER = "user"
TOKEN = "hf_" + "w" * 34
READ_TOKEN = "hf_" + "r" * 34
SCOPED_TOKEN = "hf_" + "s" * 34  # may write under `team` only
ORGS = {"team": "write", "readers": "read"}
SCOPES = [{"entity": {"type": "org", "name": "team"}, "permissions": ["repo.content.read", "repo.write"]}]
TOKENS = {
    TOKEN: {"role": "write"},
    READ_TOKEN: {"role": "read"},
    SCOPED_TOKEN: {"role": "fineGrained", "fineGrained": {"scoped": SCOPES}},
}
WRITABLE = {TOKEN: (USER, "team"), SCOPED_TOKEN: ("team",)}
REPO = r"(?P<repo_id>[^/]+/[^/]+)"
ROUTES = [  # method, path, handler, whether it needs the right to write
    ("GET", "/api/whoami-v2", "whoami", False),
    ("POST", "/api/validate-yaml", "validate_yaml", False),
    ("POST", "/api/repos/create", "create_repo", False),
    ("GET", rf"/api/models/{REPO}(?:/revision/(?P<revision>[^/]+))?", "model_info", False),
    ("GET", rf"/api/models/{REPO}/auth-check/write", "model_info", True),
    ("GET", rf"/api/models/{REPO}/tree/(?P<revision>[^/]+)(?:/(?P<path>.*))?", "tree", False),
    ("POST", rf"/api/models/{REPO}/branch/(?P<name>.+)", "create_branch", True),
    ("POST", rf"/api/models/{REPO}/preupload/(?P<revision>.+)", "preupload", True),
    ("POST", rf"/api/models/{REPO}/commit/(?P<revision>.+)", "commit", True),
    ("POST", rf"/{REPO}\.git/info/lfs/objects/batch", "lfs_batch", True),
    ("PUT", r"/lfs/(?P<oid>\w+)", "lfs_put", False),
    ("GET", rf"/{REPO}/resolve/(?P<revision>[^/]+)/(?P<path>.+)", "resolve", False),
]


class Refusal(Exception):
    """The HTTP status, and the Hub's error code."""


@dataclass
class Repo:
    private: bool
    files: dict = field(default_factory=dict)
    branches: dict = field(default_factory=dict)  # those other than main

    def at(self, revision):
        for name, files in {"main": self.files, **self.branches}.items():
            if (revision or "main") in (name, commit_hash(files)):
                return files
        raise Refusal(404, "RevisionNotFound")


def sha1(content):
    return hashlib.sha1(content).hexdigest()


def commit_hash(files):
    return sha1(repr(sorted((path, sha1(content)) for path, content in files.items())).encode())


class Handler(BaseHTTPRequestHandler):
    def respond(self):
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.reply_headers = {}
        try:
            status, reply = 200, self.route()
        except Refusal as refusal:
            status, code = refusal.args
            reply = {"error": code, "errors": [{"message": code}], "url": self.server.url + "/owner/existing"}
            self.reply_headers["X-Error-Code"] = code
        content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **self.reply_headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = respond

    def log_message(self, *args):
        pass

    def route(self):
        for method, pattern, handler, writes in ROUTES:
            if method == self.command.replace("HEAD", "GET") and (
                match := re.fullmatch(pattern, urlsplit(self.path).path)
            ):
                parts = {name: unquote(value) for name, value in match.groupdict().items() if value}
                if "repo_id" in parts:
                    self.open_repo(parts.pop("repo_id"), parts.pop("revision", None), writes)
                return getattr(self, handler)(**parts)
        raise Refusal(404, "NoSuchRoute")

    def open_repo(self, repo_id, revision, writes):
        self.repo_id, self.repo = repo_id, self.server.repos.get(repo_id)
        is_member = self.token in TOKENS and repo_id.split("/")[0] in (USER, *ORGS)
        if self.repo is None or (self.repo.private and not is_member):
            raise Refusal(404, "RepoNotFound")
        if writes:
            self.require_write(repo_id.split("/")[0])
        self.files = self.repo.at(revision)

    def require_write(self, owner):
        if owner not in WRITABLE.get(self.token, ()):
            raise Refusal(403, "Forbidden")

    def whoami(self):
        if self.token not in TOKENS:
            raise Refusal(401, "Unauthorized")
        orgs = [{"name": name, "roleInOrg": role} for name, role in ORGS.items()]
        return {"name": USER, "orgs": orgs, "auth": {"type": "access_token", "accessToken": TOKENS[self.token]}}

    def validate_yaml(self):
        try:
            base = ModelCard(json.loads(self.body)["content"]).data.base_model
        except (ValueError, yaml.YAMLError):
            raise Refusal(400, "BadYaml") from None
        if isinstance(base, str) and not re.fullmatch(REPO, base):
            raise Refusal(400, "BadBaseModel")
        return {}

    def create_repo(self):
        request = json.loads(self.body)
        owner = request["organization"] or USER
        self.require_write(owner)
        if (repo_id := f"{owner}/{request['name']}") in self.server.repos:
            raise Refusal(409, "Conflict")
        self.server.repos[repo_id] = Repo(request.get("visibility") == "private", {".gitattributes": b""})
        return {"url": f"{self.server.url}/{repo_id}"}

    def model_info(self):
        card = ModelCard(self.files["README.md"].decode()).data.to_dict() if "README.md" in self.files else None
        return {
            "id": self.repo_id,
            "private": self.repo.private,
            "sha": commit_hash(self.files),
            "cardData": card,
            "siblings": [{"rfilename": path} for path in self.files],
        }

    def tree(self, path=""):
        names = [name for name in self.files if name.startswith(path)]
        if path and not names:
            raise Refusal(404, "EntryNotFound")
        return [{"type": "file", "path": n, "size": len(self.files[n]), "oid": sha1(self.files[n])} for n in names]

    def create_branch(self, name):
        if name == "main" or name in self.repo.branches:
            raise Refusal(409, "Conflict")
        self.repo.branches[name] = dict(self.files)
        return {}

    def preupload(self):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith((".safetensors", ".bin")) else "regular" for path in paths}
        return {"files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]}

    def lfs_batch(self):
        objects = json.loads(self.body)["objects"]
        return {
            "objects": [o | {"actions": {"upload": {"href": f"{self.server.url}/lfs/{o['oid']}"}}} for o in objects]
        }

    def lfs_put(self, oid):
        self.server.blobs[oid] = self.body
        return {}

    def commit(self):
        for line in map(json.loads, self.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "file":
                self.files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                self.files[value["path"]] = self.server.blobs[value["oid"]]
            elif kind == "deletedFile":
                del self.files[value["path"]]
        oid = commit_hash(self.files)
        return {"commitOid": oid, "commitUrl": f"{self.server.url}/{self.repo_id}/commit/{oid}"}

    def resolve(self, path):
        self.reply_headers["X-Repo-Commit"] = commit_hash(self.files)
        if path not in self.files:
            raise Refusal(404, "EntryNotFound")
        self.reply_headers["ETag"] = f'"{sha1(self.files[path])}"'
        return self.files[path]


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.env = {}, {}, {}


@contextmanager
def running_hub(tmp_path):
    with Hub() as hub, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        shared_clients = (hf_api.api, transformers_hf_api())  # made before the patch, or they would keep its endpoint
        home = tmp_path / "hf_home"
        paths = {"HF_HOME": home, "HF_HUB_CACHE": home / "hub", "HF_TOKEN_PATH": home / "token"}
        # The client reads these when it is imported, so this process needs its constants set as well.
        for name, value in {**paths, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}.items():
            patch.setenv(name, str(value))
            patch.setattr(constants, name, value if isinstance(value, bool) else str(value))
        for name, value in {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN, "no_proxy": "127.0.0.1"}.items():
            patch.setenv(name, value)
        patch.delenv("TRANSFORMERS_OFFLINE", raising=False)
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
        for api in shared_clients:
            patch.setattr(api, "endpoint", hub.url)
        hub.env = dict(os.environ)
        close_session()
        try:
            yield hub
        finally:
            close_session()
            hub.shutdown()
