"""Publish a model folder on the Hugging Face Hub."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from inkgpt.recipes.command_line import command, parse_arguments
from inkgpt.recipes.publishing import push_folder


@dataclass
class PushArguments:
    model_name_or_path: str = field(metadata={"help": "A folder that an InkGPT command wrote."})
    hub_model_id: str = field(metadata={"help": "NAME under your account, or OWNER/NAME."})
    hub_private_repo: bool | None = field(
        default=None, metadata={"help": "New repos are private. `false` makes one public, or consents to a public one."}
    )
    hub_revision: str | None = field(default=None, metadata={"help": "The branch to push to; made if it is new."})
    hub_token: str | None = field(default=None, metadata={"help": "Left out: HF_TOKEN, or `hf auth login`'s token."})


@command
def main(argv: Sequence[str] | None = None) -> None:
    (args,) = parse_arguments(PushArguments, argv=argv)
    push_folder(
        args.model_name_or_path,
        args.hub_model_id,
        token=args.hub_token,
        private=args.hub_private_repo,
        revision=args.hub_revision,
    )


if __name__ == "__main__":
    main()
