"""What every command shares: flags and YAML in, one clear line out when the input is at fault."""

import argparse
import functools
import io
import json
import logging
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import field, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

Main = Callable[[Sequence[str] | None], None]


def command(main: Main) -> Callable[..., None]:
    """Turn bad input, which library code raises as ValueError or OSError, into a message and exit status 1."""

    @functools.wraps(main)
    def run(argv: Sequence[str] | None = None) -> None:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8")  # whatever the locale
        show_notes()
        try:
            main(argv)
        except (ValueError, OSError) as error:
            if os.environ.get("INKGPT_TRACEBACK"):
                raise
            raise SystemExit(f"error: {error}") from error

    return run


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def show_notes() -> None:
    """InkGPT's notes go to standard error, from the first process only."""
    logger = logging.getLogger("inkgpt")
    logger.setLevel(logging.INFO if is_first_process() else logging.ERROR)
    logger.handlers = [logging.StreamHandler()]


def flag(default: Any, meaning: str, **parser_options: Any) -> Any:
    return field(default=default, metadata={"help": meaning, **parser_options})


def parse_arguments(*groups: type, argv: Sequence[str] | None = None) -> tuple[Any, ...]:
    """One instance of each dataclass in `groups`, from flags laid over the keys of `--config file.yaml`."""
    from transformers import HfArgumentParser

    config_parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    config_parser.add_argument("--config", type=Path, help="a YAML file with the same keys as the flags, which win")
    chosen, flags = config_parser.parse_known_args(argv)
    usage = "%(prog)s [--config FILE] [--FLAG VALUE ...]"
    # A name that two groups share is one flag, and both get its value.
    parser = HfArgumentParser(groups, parents=[config_parser], usage=usage, conflict_handler="resolve")
    if chosen.config:
        flags = flags_from_yaml(chosen.config, {item.name for group in groups for item in fields(group)}) + flags
    values = vars(parser.parse_args(flags))
    return tuple(group(**{item.name: values[item.name] for item in fields(group) if item.init}) for group in groups)


class NumberLoader(yaml.SafeLoader):
    """Reads 1e-6 as a number, which YAML 1.1 does only with a decimal point."""


NumberLoader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^\d+[eE]-\d+$"), list("0123456789"))


def flags_from_yaml(path: Path, known: set[str]) -> list[str]:
    """As flags, so that the file's values get the same conversions and checks as typed ones."""
    try:
        with path.open("rb") as file:
            settings = yaml.load(file, NumberLoader) or {}
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(settings, dict):
        raise ValueError(f"{path} must hold lines of the form `key: value`")
    if unknown := [str(key) for key in settings if key not in known]:
        guesses = (get_close_matches(key.lower(), known, n=1) for key in unknown)
        named = (
            f"{key} (did you mean {near[0]}?)" if near else key for key, near in zip(unknown, guesses, strict=True)
        )
        raise ValueError(f"{path} has keys that this command does not know: {', '.join(named)}")
    return as_flags(settings)


def as_flags(settings: dict[str, Any]) -> list[str]:
    flags = []
    for key, value in settings.items():
        if key == "columns" and isinstance(value, dict):
            value = [f"{name}={column}" for name, column in value.items()]
        if isinstance(value, list):
            flags += [f"--{key}", *map(str, value)] if value else []
        elif value is False and key.endswith("_strategy"):  # YAML reads a bare `no` as false
            flags.append(f"--{key}=no")
        elif value is not None:
            flags.append(f"--{key}={json.dumps(value) if isinstance(value, dict) else value}")
    return flags
