"""The commands in the README and in docs/ work.

Each is parsed as it is written, and then run with flags added that make it tiny. It runs in a folder of its own, with
the files that it names: those that an earlier command of its page wrote, or else stand-ins. Models and datasets
of the Hub have stand-ins too, and a push goes to a Hub on the loopback interface.
"""

import io
import shutil
from importlib import import_module
from pathlib import Path

import datasets
import pytest

from inkgpt.__main__ import COMMANDS, main
from inkgpt.recipes.assistant.models import is_endpoint
from inkgpt.recipes.command_line import parse_arguments
from support.doc_commands import Command, commands_in
from support.hub_server import running_hub
from support.stand_ins import HUB_MODELS, write_stand_ins

ROOT = Path(__file__).parents[1]
PAGES = {
    str(page.relative_to(ROOT)): commands
    for page in sorted([*ROOT.glob("README*.md"), *ROOT.glob("docs/*.md")])
    if (commands := commands_in(page.read_text(encoding="utf-8")))
}
TRANSLATION = "README.zh.md"

ONLY_PARSED = {
    "it serves until it is stopped": lambda command: command.name == "serve" or "--web" in command.flags,
    "it needs an endpoint": lambda command: any(map(is_endpoint, command.flags)),
    "it needs several processes": lambda command: command.is_launched,
}

ONE_STEP = "--max_steps 1 --bf16 false --use_cpu"
ONE_ROUND = f"{ONE_STEP} --max_completion_length 4 --max_eval_prompts 2"
TINY = dict.fromkeys(("sft", "reward", "dpo", "classify"), ONE_STEP) | {
    "ppo": ONE_ROUND,
    "grpo": ONE_ROUND,
    "pretrain": f"{ONE_STEP} --per_device_train_batch_size 2 --num_samples 0",
    "scaling": "--tokens 256 512 1024 --check_depth 0 --pretrain_config tiny-ladder.yaml",
    "baselines": "--depth 1 --max_minutes 0.002 --max_eval_bytes 500 --pretrain_config tiny-step.yaml",
    "scratch": "--stages tiny-stages.yaml",
    "demo": "--max_steps 1",
    "eval": "--max_new_tokens 2 --max_samples 4",
    "generate": "--max_new_tokens 4 --compile false",
    "chat": "--max_new_tokens 4 --compile false",
    "constitutional": "--max_new_tokens 4 --max_samples 2",
}


class Parsed(Exception):
    """Stops a command once its flags have passed."""


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand_ins")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", folder / "cache")
        patch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
        patch.setattr("gc.collect", lambda *_: 0)  # between tiny runs it takes as long as a run
        yield write_stand_ins(folder)


def check_flags(command):
    """By the command's own parser, and the checks of its own arguments."""

    def parse_and_stop(*groups, argv):
        parse_arguments(*groups, argv=argv)
        raise Parsed

    assert command.name in COMMANDS
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Parsed):
        patch.setattr(import_module(f"inkgpt.recipes.{command.name}"), "parse_arguments", parse_and_stop)
        main([command.name, *command.flags])


def lay_out(words, output, sources):
    """Copy here each path that is named, as in `a.txt`, `task=a.txt` or `a.py:function`, from its first source."""
    for name in (word.rpartition("=")[2].partition(":")[0] for word in words if word != output):
        source = next((folder / name for folder in sources if name and (folder / name).exists()), None)
        if source and not Path(name).exists():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            (shutil.copytree if source.is_dir() else shutil.copy)(source, name)


@pytest.mark.parametrize("page", [page for page in PAGES if page != TRANSLATION])
def test_the_commands_of_a_page_work(page, stand_ins, tmp_path, subtests):
    sources = [stand_ins]
    with running_hub(tmp_path):
        for number, command in enumerate(PAGES[page]):
            (folder := tmp_path / str(number)).mkdir()
            with subtests.test(str(command)), pytest.MonkeyPatch.context() as patch:
                patch.chdir(folder)
                patch.setattr("sys.stdin", io.StringIO("Hello\n"))
                for name, value in command.variables:
                    patch.setenv(name, value)
                flags = [*command.flags, *TINY.get(command.name, "").split()]
                lay_out([*flags, *HUB_MODELS], command.value_of("--output_dir"), sources)
                check_flags(command)
                if not any(applies(command) for applies in ONLY_PARSED.values()):
                    try:
                        main([command.name, *flags])
                    except SystemExit as error:
                        pytest.fail(f"{command}: {error}")
            sources.insert(0, folder)


def test_the_chinese_readme_has_the_same_commands():
    def without_prompts(page):
        return [(one.name, [word for word in one.flags if word != one.value_of("--prompt")]) for one in PAGES[page]]

    assert without_prompts(TRANSLATION) == without_prompts("README.md")


def test_every_command_is_shown():
    assert {command.name for commands in PAGES.values() for command in commands} == set(COMMANDS)


def test_commands_are_read_as_a_shell_reads_them():
    page = """
```sh
pip install x && KEY=1 inkgpt serve --port 1 &  # inkgpt no
inkgpt generate --prompt "a; #b" \\
    --seed 1 > out.txt
accelerate launch --num_processes 2 -m inkgpt.recipes.sft --seed 1
```
```python
inkgpt no
```"""
    assert commands_in(page) == (
        Command("serve", ("--port", "1"), (("KEY", "1"),)),
        Command("generate", ("--prompt", "a; #b", "--seed", "1")),
        Command("sft", ("--seed", "1"), is_launched=True),
    )


@pytest.mark.parametrize("flags", [("--no_such_flag",), ("--port", "-1"), ("--dtype", "int4")])
def test_a_wrong_flag_would_be_noticed(flags):
    with pytest.raises(SystemExit):
        check_flags(Command("serve", flags))
