"""Upload what a model needs, and nothing else that lies in its folder."""

import json
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token

from inkgpt.recipes.publishing.access import check_push, reaching_the_hub
from inkgpt.recipes.publishing.model_card import MODEL_PLACEHOLDER
from inkgpt.recipes.publishing.origin import could_be_hub_id
from inkgpt.recipes.publishing.redaction import numbers_only, redact_settings, redact_text

logger = logging.getLogger(__name__)

WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json")
CODE = ("*_inkgpt.py", "configuration_*.py", "modeling_*.py", "tokenization_*.py")
VOCABULARY = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json")
TEMPLATES = ("special_tokens_map.json", "chat_template.jinja", "additional_chat_templates/*.jinja")
ADAPTER = ("adapter/adapter_config.json", "adapter/adapter_model.safetensors")
REDACTED: dict[str, Callable[[Any], Any]] = {
    "config.json": redact_settings,
    "generation_config.json": redact_settings,
    "tokenizer_config.json": redact_settings,
    "adapter/adapter_config.json": redact_settings,
    "trainer_state.json": numbers_only,
    "all_results.json": numbers_only,
}
MODEL_FILES = (*WEIGHTS, *CODE, *VOCABULARY, *TEMPLATES, *ADAPTER, *REDACTED)
ALLOWED = (*MODEL_FILES, "README.md", "LICENSE")
# Left in the repo by an earlier model, these could be loaded in place of the new one, or on top of it.
REPLACED = (
    *MODEL_FILES,
    "pytorch_model*.bin",
    "pytorch_model.bin.index.json",
    "adapter_config.json",
    "adapter_model.*",
)


def push_folder(
    folder: str | Path,
    hub_model_id: str,
    *,
    token: str | None = None,
    private: bool | None = None,
    revision: str | None = None,
) -> str:
    """Publish the model in `folder` as one commit, and return the full repo id. The folder is not changed."""
    folder = Path(folder).expanduser()
    names = sorted({path.relative_to(folder).as_posix() for pattern in ALLOWED for path in folder.glob(pattern)})
    if "config.json" not in names or not any(matches(name, WEIGHTS) for name in names):
        raise FileNotFoundError(f"{folder} holds no model: it needs config.json and weights in safetensors")
    repo_id = check_push(hub_model_id, token=token, private=private)
    api = HfApi(token=token)
    with reaching_the_hub():
        if ADAPTER[0] in names and not adapter_base_is_on_hub(folder, repo_id, api):
            logger.info("adapter/ stays here, because its base is not another model on the Hub")
            names = [name for name in names if name not in ADAPTER]
        contents = {name: public_content(folder, name, repo_id, token or get_token()) for name in names}

        api.create_repo(repo_id, private=private is not False, exist_ok=True)
        if revision is not None:
            api.create_branch(repo_id, branch=revision, exist_ok=True)
        old_names = api.list_repo_files(repo_id, revision=revision)
        stale = [CommitOperationDelete(name) for name in old_names if name not in names and matches(name, REPLACED)]
        new = [CommitOperationAdd(name, content) for name, content in contents.items()]
        api.create_commit(repo_id, [*stale, *new], commit_message="Upload with InkGPT", revision=revision)
    logger.info("pushed %d files to %s/%s", len(names), api.endpoint, repo_id)
    return repo_id


def matches(name: str, patterns: tuple[str, ...]) -> bool:
    """As `glob` would: `*` does not cross into a sub-folder."""
    return any(re.fullmatch(re.escape(pattern).replace(r"\*", "[^/]*"), name) for pattern in patterns)


def adapter_base_is_on_hub(folder: Path, repo_id: str, api: HfApi) -> bool:
    """The Hub is asked, because a path such as `runs/sft` reads like a Hub id from any other directory."""
    base = read_json(folder / ADAPTER[0]).get("base_model_name_or_path")
    # After the push, `repo_id` holds weights with the adapter already merged in.
    return could_be_hub_id(base) and base != repo_id and api.repo_exists(base)


def public_content(folder: Path, name: str, repo_id: str, token: str | None) -> bytes | Path:
    path = folder / name
    if path.suffix == ".safetensors":
        return path
    if name in REDACTED:
        content = (json.dumps(REDACTED[name](read_json(path)), indent=2) + "\n").encode()
    elif name == "README.md":
        content = redact_text(path.read_text(encoding="utf-8-sig")).replace(MODEL_PLACEHOLDER, repo_id).encode()
    else:
        content = path.read_bytes()
    if token and token.encode() in content:
        raise ValueError(f"{path} holds your Hub token, so nothing was pushed")
    return content


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
