"""Which Hub model a model comes from, and under which licence."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from httpx2 import TransportError
from huggingface_hub import HfApi, ModelCard, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from yaml import YAMLError

LICENCE_KEYS = ("license", "license_name", "license_link")
LOOKUP_SECONDS = 3


@dataclass(frozen=True)
class Origin:
    hub_id: str | None = None
    licence: dict[str, Any] = field(default_factory=dict)  # under the Hub's metadata keys
    is_direct: bool = False  # False: the base is a local model, which may itself come from `hub_id`
    dataset_ids: list[str] = field(default_factory=list)  # what earlier InkGPT stages trained on


def find_origin(base_model: str) -> Origin:
    """Never fails: what cannot be found out is left empty."""
    folder = Path(base_model).expanduser()
    if not folder.is_dir():
        return hub_origin(base_model)
    metadata = read_metadata(folder / "README.md")
    parent = next((name for name in listed(metadata.get("base_model")) if could_be_hub_id(name)), None)
    origin = Origin(parent, licence_in(metadata))
    if "inkgpt" not in listed(metadata.get("tags")):
        return origin
    # The earlier stage may have run offline.
    licence = origin.licence or hub_origin(parent).licence
    return replace(origin, licence=licence, dataset_ids=listed(metadata.get("datasets")))


def hub_origin(name: str | None) -> Origin:
    if name is None or not could_be_hub_id(name):
        return Origin()
    card = try_to_load_from_cache(name, "README.md")
    cached = Origin(name, licence_in(read_metadata(Path(card))) if isinstance(card, str) else {}, is_direct=True)
    if cached.licence and "/" in name:  # a card needs the full id for `gpt2`, which only the Hub knows
        return cached
    try:
        info = HfApi().model_info(name, timeout=LOOKUP_SECONDS)
    except (OSError, TransportError, ValueError):
        # A model that was never downloaded is no Hub id, but a folder that has gone.
        return cached if isinstance(try_to_load_from_cache(name, "config.json"), str) else Origin()
    return Origin(info.id, licence_in(info.card_data.to_dict() if info.card_data else {}), is_direct=True)


def could_be_hub_id(name: Any) -> bool:
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return name is not None and not Path(name).exists()


def read_metadata(card: Path) -> dict[str, Any]:
    try:
        return ModelCard(card.read_text(encoding="utf-8-sig"), ignore_metadata_errors=True).data.to_dict()
    except (OSError, ValueError, YAMLError):
        return {}


def licence_in(metadata: dict[str, Any]) -> dict[str, Any]:
    licence = {key: metadata[key] for key in LICENCE_KEYS if metadata.get(key)}
    if not str(licence.get("license_link")).startswith("https://"):
        licence.pop("license_link", None)  # a file in the base's repo, which this one lacks
    return licence if "license" in licence else {}


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
