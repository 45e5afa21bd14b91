"""Whether a push will be allowed, asked before the work that leads up to it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from httpx2 import TransportError
from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError, LocalTokenNotFoundError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

logger = logging.getLogger(__name__)


def check_push(hub_model_id: str, *, token: str | None = None, private: bool | None = None) -> str:
    """The full repo id, if this login may write there with the visibility asked for. Creates nothing.

    `private=False` is the consent that a public repo needs.
    """
    validate_repo_id(hub_model_id)
    api = HfApi(token=token)
    with reaching_the_hub():
        try:
            account = api.whoami()
        except LocalTokenNotFoundError:
            raise PermissionError("pushing needs a Hub login: run `hf auth login`, or set HF_TOKEN") from None
        repo_id = hub_model_id if "/" in hub_model_id else f"{account['name']}/{hub_model_id}"
        try:
            is_private = api.model_info(repo_id).private
        except RepositoryNotFoundError:
            check_may_create(account, repo_id)
            return repo_id
        try:
            api.auth_check(repo_id, write=True)
        except HfHubHTTPError as error:
            if error.response.status_code not in (401, 403):
                raise
            raise PermissionError(f"this Hub token of {account['name']} may not write to {repo_id}") from error

    if not is_private and private is None:
        raise ValueError(f"{repo_id} is public: add `--hub_private_repo false` to publish there, or choose another id")
    if not is_private and private:
        raise ValueError(f"{repo_id} is public, so the push cannot be private: make it private, or choose another id")
    if is_private and private is False:
        logger.warning("%s is private and stays so; its settings page can make it public", repo_id)
    return repo_id


def check_may_create(account: dict[str, Any], repo_id: str) -> None:
    """The Hub has no dry run for a new repo, so this reads the rights that `whoami` lists."""
    user, owner = account["name"], repo_id.split("/")[0]
    roles = {org["name"].lower(): org.get("roleInOrg") for org in account.get("orgs", [])} | {user.lower(): "admin"}
    if roles.get(owner.lower(), "read") == "read":
        raise PermissionError(f"{user} may not create {repo_id}: that needs write access to {owner}")

    token = (account.get("auth") or {}).get("accessToken") or {}
    may_write = token.get("role") != "read"
    if token.get("role") == "fineGrained":
        may_write = any(
            permission.startswith("repo.") and permission.endswith(".write")
            for scope in token["fineGrained"]["scoped"]
            if scope["entity"].get("name", "").lower() == owner.lower()
            for permission in scope["permissions"]
        )
    if not may_write:
        raise PermissionError(f"this Hub token may not create {repo_id}: log in with one that has write access")


@contextmanager
def reaching_the_hub() -> Iterator[None]:
    """The Hub client's network errors are not OSErrors, which is what commands report."""
    try:
        yield
    except TransportError as error:
        raise ConnectionError(f"cannot reach the Hugging Face Hub: {error}") from error
