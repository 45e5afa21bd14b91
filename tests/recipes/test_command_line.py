import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from inkgpt.__main__ import COMMANDS, main
from inkgpt.recipes.command_line import parse_arguments
from inkgpt.recipes.data import DataArguments
from inkgpt.recipes.dpo import DPOConfig
from inkgpt.recipes.grpo import GRPOConfig
from inkgpt.recipes.ppo import PPOConfig, RewardArguments
from inkgpt.recipes.reward import RewardConfig
from inkgpt.recipes.sft import SFTConfig
from inkgpt.recipes.training.arguments import ModelArguments

CONFIGS = Path(import_module("inkgpt.recipes").__file__).parent / "configs"


def parse(*argv, config=SFTConfig):
    return parse_arguments(DataArguments, ModelArguments, config, RewardArguments, argv=argv)[:3]


def test_help_does_not_import_the_heavy_libraries():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "inkgpt", "--help"], capture_output=True, text=True
    )
    assert "sft" in done.stdout
    assert "torch" not in done.stderr


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert "--config" in capsys.readouterr().out


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_win_over_yaml_as_people_type_it(tmp_path, encoding):
    text = "dataset_name: 数据.csv\r\nlearning_rate: 1e-5\r\neval_strategy: no\r\nuse_peft: yes\r\nseed: 1\r\n"
    (tmp_path / "run.yaml").write_bytes(text.encode(encoding))
    data, model, args = parse("--seed", "2", "--config", str(tmp_path / "run.yaml"))
    assert (data.dataset_name, model.use_peft) == (["数据.csv"], True)
    assert (args.learning_rate, args.do_eval, args.seed) == (1e-5, False, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lerning_rate: 1", r"lerning_rate \(did you mean learning_rate"),
        ("a: [", "not valid YAML"),
        ("- a", "key: value"),
    ],
)
def test_a_bad_yaml_file_is_explained(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(SystemExit, match=f"run.yaml.*{message}"):
        main(["sft", "--config", str(tmp_path / "run.yaml")])


def test_all_bad_flags_are_reported_at_once():
    with pytest.raises(ValueError, match=r"--packing is not supported.*--max_length must be above 0"):
        parse("--packing", "--max_length", "0")


@pytest.mark.parametrize(
    ("config", "folder"),
    [(config, folder) for config in (SFTConfig, RewardConfig, PPOConfig) for folder in (CONFIGS, CONFIGS / "demo")]
    + [(DPOConfig, CONFIGS), (GRPOConfig, CONFIGS)],
)
def test_the_shipped_configs_parse(config, folder):
    assert (
        parse("--config", str(folder / f"{config.recipe}.yaml"), config=config)[2].output_dir == f"runs/{config.recipe}"
    )


def test_yaml_mappings(tmp_path):
    (tmp_path / "run.yaml").write_text("columns: {prompt: Frage}\nlr_scheduler_kwargs: {min_lr: 1e-6}\nreport_to: none")
    data, _, args = parse("--config", str(tmp_path / "run.yaml"))
    assert (data.columns, args.lr_scheduler_kwargs, args.report_to) == (["prompt=Frage"], {"min_lr": 1e-6}, [])
