"""Open a model or tokenizer by Hub id or folder."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from safetensors import SafetensorError
from torch import nn
from transformers import AutoConfig, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from inkgpt.modeling.baselines import BaselineConfig
from inkgpt.modeling.checkpoints import NotConvertible, config_from_stock, from_stock
from inkgpt.modeling.configuration_inkgpt import InkGPTConfig
from inkgpt.modeling.kernels.hardware import pick_dtype
from inkgpt.modeling.kernels.verification import draw_token_ids
from inkgpt.modeling.sequence_classifier import create_classifier_class, needs_generic_classifier

DEFAULT_BASE = "HuggingFaceTB/SmolLM2-135M"
DEFAULT_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Head = Literal["causal_lm", "reward", "value"]
AUTO_CLASSES = {
    "causal_lm": transformers.AutoModelForCausalLM,
    "reward": transformers.AutoModelForSequenceClassification,
    "value": transformers.AutoModelForTokenClassification,
}


def load_model(
    name_or_path: str | Path,
    head: Head = "causal_lm",
    dtype: torch.dtype | str = torch.float32,
    trust_remote_code: bool = False,
    *,
    revision: str | None = None,
    new_head: bool = False,
    classes: Sequence[str] = (),
    dequantize: bool = False,
    **options: Any,
) -> PreTrainedModel:
    """An InkGPT model where the checkpoint is one or can become one, and its stock class otherwise.

    Weights come from safetensors only. A missing weight is an error, unless it is the head's and `new_head` is set.
    A new head has one output, or one for each of `classes`.
    With `dequantize`, an FP8 or MXFP4 checkpoint gets plain weights also on a GPU that could multiply its own.
    """
    name = checked_name(name_or_path)
    source = {"trust_remote_code": trust_remote_code, "revision": revision}
    config = AutoConfig.from_pretrained(name, **source)
    if isinstance(config, BaselineConfig) and head != "causal_lm":
        raise ValueError(f"{name} is a classic baseline, which can only be a language model")
    is_classifier = any(kind.endswith("Classification") for kind in config.architectures or [])
    if is_classifier and head == "causal_lm":  # with tied tables it would load, and talk nonsense
        raise ValueError(f"{name} is not a language model but a {config.architectures[0]}, such as a reward model")
    if is_classifier and new_head and not classes and config.num_labels != 1:
        raise ValueError(f"{name} has {config.num_labels} outputs; start from a language model or a reward model")
    quantization = getattr(config, "quantization_config", None)
    if dequantize and isinstance(quantization, dict) and quantization.get("quant_method") in ("fp8", "mxfp4"):
        quantization["dequantize"] = True
    if dtype == "auto" and not quantization:
        config.dtype = None  # the weights decide: a config that claims fewer bits would have them rounded
    if new_head:
        config.num_labels = 1
    if classes:
        config.id2label, config.label2id = dict(enumerate(classes)), {label: n for n, label in enumerate(classes)}
        config.problem_type, options["ignore_mismatched_sizes"] = "single_label_classification", is_classifier
    model_class: Any = AUTO_CLASSES[head]
    if head == "reward" and needs_generic_classifier(config):
        model_class = create_classifier_class(config.__class__)
        options["key_mapping"] = model_class.key_mapping
    with without_load_reports(), naming_damage(name):
        model, report = model_class.from_pretrained(
            name, config=config, dtype=dtype, use_safetensors=True, output_loading_info=True, **source, **options
        )
    backbone = f"{model.base_model_prefix}."
    missing = sorted(key for key in report["missing_keys"] if key.startswith(backbone) or not new_head)
    if missing:
        wanted = {"causal_lm": "a language model", "reward": "a trained reward model", "value": "a trained critic"}
        raise ValueError(f"{name} is not {wanted[head]}: it has no weights for {', '.join(missing[:3])}")

    if not isinstance(config, InkGPTConfig | BaselineConfig):
        try:
            config_from_stock(config)
        except NotConvertible:
            return model
        with without_load_reports():
            model = from_stock(model)
        if implementation := options.get("attn_implementation"):
            model.set_attn_implementation(implementation)
    model.name_or_path = model.config.name_or_path = name
    return model


def load_for_inference(
    name: str | Path, device: torch.device, dtype: torch.dtype | None = None, trust_remote_code: bool = False
) -> PreTrainedModel:
    """Loaded in its dtype, since casting a model would also round its RoPE tables.

    Left out, `dtype` is the device's, or float32 for a model whose activations overflow float16, as Gemma's do.
    """
    model = load_model(name, dtype=dtype or pick_dtype(device), trust_remote_code=trust_remote_code)
    nn.Module.to(model, device)
    if dtype is None and model.dtype == torch.float16:
        with torch.no_grad():
            overflows = not model(input_ids=draw_token_ids(model, 1, 8).to(device)).logits.isfinite().all()
        if overflows:
            del model
            return load_for_inference(name, device, torch.float32, trust_remote_code)
    return model


def load_tokenizer(
    name_or_path: str | Path, trust_remote_code: bool = False, *, revision: str | None = None
) -> PreTrainedTokenizerBase:
    name = checked_name(name_or_path)
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code, revision=revision)
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # what transformers builds when it finds no files
        raise ValueError(f"{name} has no tokenizer files")
    return tokenizer


def checked_name(name_or_path: str | Path) -> str:
    """Catch a mistyped folder here: transformers would look it up on the Hub and blame the network."""
    name, path = str(name_or_path), Path(name_or_path).expanduser()
    if path.is_dir():
        if (path / "adapter_config.json").exists() and not (path / "config.json").exists():
            raise ValueError(f"{name} holds only an adapter; give the finished run's folder, where it is merged")
        if not any(path.glob("*config.json")):
            raise FileNotFoundError(f"{name} holds no model: it has no config.json")
        return str(path)
    if path.is_absolute() or name.startswith(".") or len(path.parts) > 2 or path.parts[:1] == ("runs",):
        raise FileNotFoundError(f"there is no folder {name}")
    return name


@contextmanager
def naming_damage(name: str) -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:
        raise ValueError(f"the weights in {name} are damaged or incomplete: {error}") from error
    except ImportError as error:  # a quantized checkpoint's backend
        raise ValueError(f"{name} cannot be loaded: {' '.join(str(error).split())}") from error


@contextmanager
def without_load_reports() -> Iterator[None]:
    """`load_model` checks the report itself, and a new head's would read as a fault."""
    verbosity, bars = transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        if bars:
            transformers.logging.enable_progress_bar()
