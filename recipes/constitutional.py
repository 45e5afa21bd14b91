"""Make SFT data and preference pairs from principles: a model drafts, and a critic critiques, revises and judges."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from inkgpt.modeling.inference.settings import Settings
from inkgpt.modeling.kernels.hardware import use_all_cores
from inkgpt.modeling.loading import DEFAULT_CHAT_MODEL
from inkgpt.recipes.assistant.models import open_model, public_name
from inkgpt.recipes.assistant.principles import Principle, load_principles
from inkgpt.recipes.assistant.revision import Reviser
from inkgpt.recipes.assistant.revision_folder import PAIRS, RECORD, SFT_DATA, RevisionFolder
from inkgpt.recipes.assistant.templates import Conversation, as_conversation
from inkgpt.recipes.command_line import command, flag, parse_arguments
from inkgpt.recipes.data import load_records

logger = logging.getLogger("inkgpt.recipes.constitutional")


@dataclass
class ConstitutionalArguments:
    model_name_or_path: str = flag(DEFAULT_CHAT_MODEL, "The model that drafts: a folder, a Hub id or MODEL@URL.")
    critic_model: str | None = flag(None, "The model that critiques, revises and judges. Left out: the same one.")
    principles: str | None = flag(None, "A YAML list of principles. Left out: harmless, honest and helpful.")
    max_principles: int = flag(5, "From a longer list, each prompt gets this many at random.")
    dataset_name: list[str] | None = flag(None, "Files, folders, globs or Hub ids to read the prompts from.")
    dataset_split: str = flag("train", "The split of --dataset_name.")
    columns: list[str] | None = flag(None, "FIELD=COLUMN for columns with other names, such as: prompt=Frage.")
    encoding: str = flag("utf-8", "The encoding of text files that have no byte-order mark, such as gbk.")
    max_samples: int | None = flag(None, "Use at most this many prompts.")
    output_dir: str = flag("runs/constitutional", "The same command resumes a run that was interrupted.")
    max_new_tokens: int = flag(384, "The longest draft, critique or revision. A reply that is cut is not taught.")
    temperature: float = flag(0.7, "0 takes the likeliest token.")
    seed: int = flag(42, "Makes sampling repeatable.")
    batch_size: int = flag(32, "Prompts worked on, and saved, at a time.")
    trust_remote_code: bool = flag(False, "Run code that comes with a model.")

    def __post_init__(self) -> None:
        Settings.of(self.sampling, {})
        if min(self.batch_size, self.max_principles) < 1:
            raise ValueError("--batch_size and --max_principles must be at least 1")

    @property
    def critic(self) -> str:
        return self.critic_model or self.model_name_or_path

    @property
    def sampling(self) -> dict[str, Any]:
        return {"max_new_tokens": self.max_new_tokens, "temperature": self.temperature}


@command
def main(argv: Sequence[str] | None = None) -> None:
    (args,) = parse_arguments(ConstitutionalArguments, argv=argv)
    principles = load_principles(args.principles)
    options = {"columns": args.columns, "encoding": args.encoding, "max_samples": args.max_samples}
    records = load_records(args.dataset_name, "prompt", split=args.dataset_split, **options)
    prompts = [as_conversation(prompt) for prompt in records["prompt"]]
    folder = RevisionFolder(Path(args.output_dir).expanduser(), identity(args, principles, prompts))
    with folder.held():
        if (done := sum(1 for _ in folder.revisions())) < len(prompts):
            revise(args, principles, prompts, done, folder)
        results = folder.write_data(public_name(args.critic))
    logger.info("%s", ", ".join(f"{name}: {count}" for name, count in results.items()))
    logger.info("%s and %s are in %s. Read some of %s before you train.", SFT_DATA, PAIRS, folder.path, RECORD)
    if 2 * results["pairs"] < results["prompts"]:
        logger.warning("Most prompts gave no pair, which is the mark of a weak critic: try a larger --critic_model.")


def revise(
    args: ConstitutionalArguments,
    principles: list[Principle],
    prompts: list[Conversation],
    done: int,
    folder: RevisionFolder,
) -> None:
    use_all_cores()
    names = dict.fromkeys([args.critic, args.model_name_or_path])
    models = {name: open_model(name, trust_remote_code=args.trust_remote_code) for name in names}
    reviser = Reviser(
        models[args.model_name_or_path], models[args.critic], principles, args.max_principles, args.sampling
    )
    for start in range(done, len(prompts), args.batch_size):
        logger.info("%d of %d prompts are done.", start, len(prompts))
        revisions = reviser.revise(prompts[start : start + args.batch_size], args.seed + start)
        problems = {number: one.problem for number, one in enumerate(revisions, start + 1) if one.problem}
        if len(problems) == len(revisions) and (start == 0 or len(revisions) > 1):  # the prompts are hardly the cause
            raise ValueError(f"no prompt from number {start + 1} on could be used: {revisions[0].problem}")
        for number, problem in problems.items():
            logger.warning("Skipped prompt %d: %s", number, problem)
        folder.append(revisions)


def identity(args: ConstitutionalArguments, principles: list[Principle], prompts: list[Conversation]) -> dict[str, Any]:
    def digest(value: Any) -> str:
        return xxhash.xxh3_64_hexdigest(json.dumps(value).encode())

    return {
        "recipe": "constitutional",
        "--model_name_or_path": public_name(args.model_name_or_path),
        "--critic_model": public_name(args.critic),
        "the hash of the principles": digest([(one.name, one.en, one.zh) for one in principles]),
        "data": digest(prompts),
    } | {f"--{name}": getattr(args, name) for name in ("max_principles", "max_new_tokens", "temperature", "seed")}


if __name__ == "__main__":
    main()
