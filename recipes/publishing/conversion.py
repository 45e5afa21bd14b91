"""What `convert` and `export` share: open a model with the head it has, and write a whole new folder."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from inkgpt.modeling.checkpoints import NotConvertible
from inkgpt.modeling.loading import Head, load_tokenizer
from inkgpt.recipes.publishing.model_card import write_model_card
from inkgpt.recipes.publishing.redaction import numbers_only
from inkgpt.recipes.publishing.upload import read_json

logger = logging.getLogger(__name__)

HEADS: dict[str, Head] = {
    "ForCausalLM": "causal_lm",
    "ForSequenceClassification": "reward",
    "ForTokenClassification": "value",
    "Model": "causal_lm",  # GPT2LMHeadModel, or a backbone whose head is its tied embedding
}
# Tokenizer classes differ in how they treat case, accents, digits and runs of whitespace.
PROBE = " Hello, it's 2024!\n\n\n  Cafe\u0301 （你好，世界）\t🙂 x=1234567;\r\n"


@dataclass
class ConversionArguments:
    model_name_or_path: str = field(metadata={"help": "A Hub id or a folder."})
    model_revision: str | None = field(default=None, metadata={"help": "A branch, tag or commit on the Hub."})
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = field(
        default="auto", metadata={"help": "The precision to save in; `auto` keeps the checkpoint's."}
    )


def saved_head(config: PreTrainedConfig) -> Head:
    architecture = (config.architectures or ["Model"])[0]
    for ending, head in HEADS.items():
        if architecture.endswith(ending):
            return head
    raise NotConvertible(f"architectures is {architecture}, which has no language-model, reward or value head")


def check_unused(output_dir: str) -> Path:
    folder = Path(output_dir).expanduser()
    if folder.exists() and any(not path.name.startswith(".") for path in folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty: choose another --output_dir, or remove it")
    return folder


def write_folder(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, folder: Path, *, recipe: str, source: str
) -> None:
    """Files appear in `folder` only once all of them are written and checked."""
    tokenizer.sanitize_control_tokens = True
    measured = Path(source, "all_results.json")
    results = {"source": numbers_only(read_json(measured))} if measured.exists() else {}
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".partial-", dir=folder) as staging:
        model.save_pretrained(staging)
        tokenizer.save_pretrained(staging)
        reloaded = load_tokenizer(staging)
        if reloaded.encode(PROBE) != tokenizer.encode(PROBE):
            raise NotConvertible(
                f"transformers opens any {model.config.model_type} model's tokenizer as {type(reloaded).__name__}, "
                "which splits text differently from this one"
            )
        settings = {"dtype": str(model.dtype).removeprefix("torch."), "parameters": f"{model.num_parameters():,}"}
        write_model_card(
            staging, recipe=recipe, base_model=source, data="", dataset_ids=[], settings=settings, results=results
        )
        for path in sorted(Path(staging).iterdir(), key=lambda path: path.name == "config.json"):
            path.rename(folder / path.name)
    logger.info("wrote %s to %s", type(model).__name__, folder)
