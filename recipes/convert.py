"""Import a GPT-1, GPT-2, Llama, Qwen2 or Qwen3 checkpoint as an InkGPT model."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from transformers import AutoConfig

from inkgpt.modeling import InkGPTConfig
from inkgpt.modeling.checkpoints import config_from_stock
from inkgpt.modeling.loading import checked_name, load_model, load_tokenizer
from inkgpt.recipes.command_line import command, parse_arguments
from inkgpt.recipes.publishing.conversion import ConversionArguments, check_unused, saved_head, write_folder


@dataclass
class ConvertArguments(ConversionArguments):
    output_dir: str = field(default="runs/convert", metadata={"help": "A new or empty folder."})


@command
def main(argv: Sequence[str] | None = None) -> None:
    (args,) = parse_arguments(ConvertArguments, argv=argv)
    source, folder = checked_name(args.model_name_or_path), check_unused(args.output_dir)
    config = AutoConfig.from_pretrained(source, revision=args.model_revision, trust_remote_code=False)
    if not isinstance(config, InkGPTConfig):
        config_from_stock(config)  # refuses before the weights are downloaded
    head = saved_head(config)
    tokenizer = load_tokenizer(source, revision=args.model_revision)
    model = load_model(source, head, args.dtype, revision=args.model_revision)
    write_folder(model, tokenizer, folder, recipe="convert", source=source)


if __name__ == "__main__":
    main()
