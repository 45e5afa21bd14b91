"""Write a model for use without InkGPT: as its stock transformers class, or as GGUF for llama.cpp and Ollama."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from inkgpt.modeling import InkGPTConfig
from inkgpt.modeling.baselines import BaselineConfig
from inkgpt.modeling.checkpoints import NotConvertible, config_from_stock, config_to_stock, to_stock
from inkgpt.modeling.loading import checked_name, load_model, load_tokenizer, without_load_reports
from inkgpt.recipes.command_line import command, flag, parse_arguments
from inkgpt.recipes.extras import require_extra
from inkgpt.recipes.publishing.conversion import ConversionArguments, check_unused, saved_head, write_folder
from inkgpt.tokenizer import stop_token_ids

logger = logging.getLogger("inkgpt.recipes.export")


@dataclass
class ExportArguments(ConversionArguments):
    format: Literal["transformers", "gguf"] = "transformers"
    gguf_type: str | None = flag(None, "f16, the default, or q8_0, which is about half the size.")
    output_dir: str = field(default="runs/export", metadata={"help": "A new or empty folder."})

    def __post_init__(self) -> None:
        if self.gguf_type and self.format != "gguf":
            raise ValueError("--gguf_type needs --format gguf")
        if self.dtype != "auto" and self.format == "gguf":
            raise ValueError("a GGUF file's precision is set by --gguf_type, not --dtype")


def pad_with_spare_token(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    """A stock reward class finds the last token by the pad id, so it can batch only if no text ends with that id."""
    unknown = getattr(tokenizer.backend_tokenizer.model, "unk_token", None)  # byte-level vocabularies have none
    endings = [*stop_token_ids(tokenizer), tokenizer.added_tokens_encoder.get(unknown)]
    spare = [
        index
        for index, token in tokenizer.added_tokens_decoder.items()
        if token.special and index not in endings and token.content not in str(tokenizer.chat_template)
    ]
    if spare and tokenizer.pad_token_id not in spare:
        tokenizer.pad_token_id = spare[-1]
    model.config.pad_token_id = tokenizer.pad_token_id if spare else None
    tokenizer.padding_side = "right"  # stock classes count positions from the first column


def export_gguf(args: ExportArguments, source: str, config: PreTrainedConfig, folder: Path) -> None:
    require_extra("gguf", "gguf")
    from inkgpt.modeling.checkpoints.gguf_model import architecture_of, file_type_of, write_gguf
    from inkgpt.modeling.checkpoints.gguf_vocabulary import split_name
    from inkgpt.modeling.checkpoints.ollama import modelfile

    kind = (args.gguf_type or "f16").lower()
    file_type_of(kind)  # these refuse before the weights are read
    if (head := saved_head(config)) != "causal_lm":
        raise NotConvertible(f"{source} is a {head} model, and only language models are exported as GGUF")
    architecture_of(config if isinstance(config, InkGPTConfig) else config_from_stock(config))
    split_name(tokenizer := load_tokenizer(source, revision=args.model_revision))

    model, name = load_model(source, dtype="auto", revision=args.model_revision), f"model-{kind}.gguf"
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".partial-", dir=folder) as staging:
        write_gguf(model, tokenizer, Path(staging, name), kind)
        try:
            Path(staging, "Modelfile").write_text(modelfile(model, tokenizer, name), encoding="utf-8", newline="\n")
        except NotConvertible as reason:
            logger.warning("no Modelfile is written for Ollama: %s", reason)
        for path in sorted(Path(staging).iterdir()):
            path.rename(folder / path.name)
    logger.info("wrote %s", folder / name)


@command
def main(argv: Sequence[str] | None = None) -> None:
    (args,) = parse_arguments(ExportArguments, argv=argv)
    source, folder = checked_name(args.model_name_or_path), check_unused(args.output_dir)
    config = AutoConfig.from_pretrained(source, revision=args.model_revision, trust_remote_code=False)
    if isinstance(config, BaselineConfig):
        raise NotConvertible(f"{source} is a classic baseline, which no stock class or GGUF architecture can run")
    if args.format == "gguf":
        return export_gguf(args, source, config, folder)
    if not isinstance(config, InkGPTConfig):
        raise ValueError(f"{source} is a stock {config.model_type} model already, and needs no export")
    config_to_stock(config)  # refuses before the weights are read
    head = saved_head(config)
    tokenizer = load_tokenizer(source, revision=args.model_revision)
    with without_load_reports():
        model = to_stock(load_model(source, head, args.dtype, revision=args.model_revision))
    if head == "reward":
        pad_with_spare_token(model, tokenizer)
    return write_folder(model, tokenizer, folder, recipe="export", source=source)


if __name__ == "__main__":
    main()
