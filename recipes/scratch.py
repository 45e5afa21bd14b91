"""The whole way from plain text: a tokenizer, pretraining, SFT, a reward model and PPO. The same command resumes."""

import gc
import os
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any

import yaml
from rich.console import Console
from rich.text import Text

from inkgpt.modeling.kernels.hardware import is_laptop_class, pick_device
from inkgpt.recipes import ppo, pretrain, reward, sft, train_tokenizer
from inkgpt.recipes.command_line import as_flags, command, flag, parse_arguments
from inkgpt.recipes.data import DataArguments, load_records
from inkgpt.recipes.demo import HEADLINES, replies_table, results_table
from inkgpt.recipes.evaluation.curves import plot_curves
from inkgpt.recipes.training.pretraining.arguments import CorpusArguments

CONFIGS = Path(__file__).parent / "configs" / "scratch"
STAGES = {"train_tokenizer": train_tokenizer, "pretrain": pretrain, "sft": sft, "reward": reward, "ppo": ppo}


@dataclass
class ScratchArguments:
    output_dir: str = flag("runs/scratch", "gets pretrain/, sft/, reward/, ppo/ and curves.png")
    chat_dataset_name: list[str] | None = flag(None, "conversations for SFT; left out, the bundled samples")
    preference_dataset_name: list[str] | None = flag(None, "pairs for the reward model, and PPO's prompts; likewise")
    stages: str | None = flag(None, "cpu, gpu, or a YAML file with each stage's flags; left out, by the device")


@command
def main(argv: Sequence[str] | None = None) -> None:
    text, args = parse_arguments(CorpusArguments, ScratchArguments, argv=argv)
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise ValueError("scratch runs on one process; on several, launch each stage's own command")
    settings, folder, console = read_stages(args.stages), Path(args.output_dir), Console()
    if args.chat_dataset_name:  # a fault in these must not wait for the end of pretraining
        load_records(args.chat_dataset_name, "chat")
    if args.preference_dataset_name:
        load_records(args.preference_dataset_name, "preference")

    given = {name: value for name, value in asdict(text).items() if value != getattr(CorpusArguments, name)}
    for_tokenizer = {name: value for name, value in given.items() if hasattr(DataArguments, name)}
    chats, pairs = ({"dataset_name": names} for names in (args.chat_dataset_name, args.preference_dataset_name))
    # The same text gives the same tokenizer again, and every model folder holds a copy.
    with tempfile.TemporaryDirectory() as tokenizer:
        links = {
            "train_tokenizer": for_tokenizer | {"dataset_weights": text.mean_weights(), "output_dir": tokenizer},
            "pretrain": given | {"tokenizer_name_or_path": tokenizer},
            "sft": chats | {"model_name_or_path": folder / "pretrain"},
            "reward": pairs | {"model_name_or_path": folder / "sft"},
            "ppo": pairs | {"model_name_or_path": folder / "sft", "reward_model_name_or_path": folder / "reward"},
        }
        for name, recipe in STAGES.items():
            console.rule(name)
            recipe.main(as_flags(settings.get(name) or {}) + as_flags({"output_dir": folder / name} | links[name]))
            gc.collect()  # a trainer holds its models in reference cycles

    console.print(replies_table({f"After {name}": folder / name for name in ("pretrain", "sft", "ppo")}))
    console.print(results_table(folder))
    panels = [("pretrain", "loss", "Pretraining: loss"), *HEADLINES[:3]]
    plot_curves([(folder / stage, name, title) for stage, name, title in panels], folder / "curves.png")
    console.print(Text(f"The curves are in {folder / 'curves.png'}, and the chat model is in {folder / 'ppo'}."))


def read_stages(name: str | None) -> dict[str, dict[str, Any]]:
    name = name or ("cpu" if is_laptop_class(pick_device()) else "gpu")
    path = CONFIGS / f"{name}.yaml" if name in ("cpu", "gpu") else Path(name)
    try:
        stages = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from error
    if not (isinstance(stages, dict) and all(key in STAGES and isinstance(stages[key], dict) for key in stages)):
        raise ValueError(f"{path} must hold sections named {', '.join(STAGES)}, each with lines of `key: value`")
    for stage, settings in stages.items():
        known = {field.name for group in vars(STAGES[stage]).values() if is_dataclass(group) for field in fields(group)}
        if unknown := sorted(map(str, settings.keys() - known)):
            raise ValueError(f"{path} has keys that {stage} does not know: {', '.join(unknown)}")
    return stages


if __name__ == "__main__":
    main()
