"""The heavier dependencies are extras, and a missing one gets a message with the install command."""

from importlib.util import find_spec


def require_extra(extra: str, *modules: str) -> None:
    """Call before importing `modules`, which pyproject.toml lists under `extra`."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise ValueError(f'this needs {missing[0]}; in a clone of InkGPT, run: pip install ".[{extra}]"')
