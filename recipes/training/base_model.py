"""The model that a run starts from, made ready for its data and for LoRA."""

import json
import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import xxhash
from peft import LoraConfig, TrainableTokensConfig, get_peft_model
from torch import nn
from transformers import AutoConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.pytorch_utils import Conv1D

from inkgpt.modeling.baselines import NgramConfig
from inkgpt.modeling.kernels.fast_path import optimize_model
from inkgpt.modeling.kernels.heads import get_backbone
from inkgpt.modeling.kernels.placement import get_small_head_parameters, place_model, release_checkpoint_pages
from inkgpt.modeling.loading import DEFAULT_BASE, Head, load_model, load_tokenizer
from inkgpt.recipes.training.arguments import ModelArguments, RunConfig
from inkgpt.recipes.training.examples import Form
from inkgpt.recipes.training.memory import check_weights_fit
from inkgpt.recipes.training.new_tokens import add_soft_tokens, start_soft_tokens, start_tokens
from inkgpt.tokenizer import ensure_chat_template, stop_token_ids

logger = logging.getLogger(__name__)

TASK_TYPES = {"causal_lm": "CAUSAL_LM", "reward": "SEQ_CLS", "value": "TOKEN_CLS"}
SAME_NAMES_AS_OURS = ("inkgpt", "llama", "qwen2", "qwen3")
MERGEABLE_QUANTIZATIONS = ("bitsandbytes", "hqq", "torchao")  # those that PEFT can dequantize
MAMBA_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")  # PEFT refuses to adapt their out_proj
HASHED_ELEMENTS = 2**18  # at a time, which stay in the cache
NOT_IN_THE_WEIGHTS = (
    "rope_parameters",
    "num_attention_heads",
    "hidden_act",
    "norm_eps",
    "norm_position",
    "score_offset",
)


@dataclass
class BaseModel:
    """A checkpoint and the changes that a run makes to it before training, which can be made again at will."""

    name: str
    head: Head
    arguments: ModelArguments
    tokenizer: PreTrainedTokenizerBase
    seed: int
    chat_tokens: tuple[int, ...] = ()  # the control tokens of a template that the model has never seen
    soft_tokens: tuple[int, ...] = ()
    classes: list[str] = field(default_factory=list)
    config_changes: dict[str, Any] = field(default_factory=dict)
    fingerprint: str = ""
    resized: bool = False

    @classmethod
    def of(cls, arguments: ModelArguments, head: Head, seed: int, default: str = DEFAULT_BASE) -> "BaseModel":
        name = arguments.model_name_or_path or default
        tokenizer = load_tokenizer(name, arguments.trust_remote_code, revision=arguments.model_revision)
        return cls(name, head, arguments, tokenizer, seed)

    def use_chat(self) -> None:
        self.chat_tokens = self.chat_tokens or tuple(ensure_chat_template(self.tokenizer))

    def use_form(self, form: Form) -> Form:
        if form == "chat":
            self.use_chat()
        return form

    def use_soft_prompt(self) -> None:
        if self.arguments.num_virtual_tokens:
            self.soft_tokens = add_soft_tokens(self.tokenizer, self.arguments.num_virtual_tokens)

    def load(self) -> PreTrainedModel:
        """On the CPU in the checkpoint's dtype, so that its weights stay in their memory map until `place`."""
        torch.manual_seed(self.seed)
        options = self.arguments
        if options.num_virtual_tokens and not self.soft_tokens:
            raise ValueError("--num_virtual_tokens is for sft; the other recipes take the model that it writes")
        model = load_model(
            self.name,
            self.head,
            "auto",
            trust_remote_code=options.trust_remote_code,
            revision=options.model_revision,
            new_head=self.head != "causal_lm",
            classes=self.classes,
            attn_implementation=options.attn_implementation,
            dequantize=True,
        )
        if quantizer := getattr(model, "hf_quantizer", None):
            check_quantized_base(self.name, quantizer.quantization_config.quant_method, options)
        for parameter in get_small_head_parameters(model):
            parameter.data = parameter.data.float()
        if isinstance(model.config, NgramConfig):
            raise ValueError(f"{self.name} is an n-gram model, which `inkgpt baselines` counts; it cannot be trained")
        given = model if self.head == "causal_lm" else model.base_model  # another head may be new, and random
        self.fingerprint = self.fingerprint or fingerprint(given, self.tokenizer)
        if self.chat_tokens or self.soft_tokens:
            self.resized = start_tokens(model, self.chat_tokens, len(self.tokenizer))
        if self.soft_tokens:
            start_soft_tokens(model, self.tokenizer, self.soft_tokens, bool(self.chat_tokens))
        align_with_tokenizer(model, self.tokenizer)
        model.config.update(self.config_changes)
        if self.classes:  # it may start from a reward model, and reads otherwise than that did
            vars(model.config).pop("reward_input_form", None)
        return model

    def place(self, model: PreTrainedModel, args: RunConfig) -> PreTrainedModel:
        """`model` on its device and on the fast path. FSDP2 and DeepSpeed move it there themselves, in shards."""
        options, placement = self.arguments, args.placement
        bits = None if getattr(model, "hf_quantizer", None) else options.quantization_bits
        if options.use_dora and getattr(model, "is_loaded_in_8bit", False):
            raise ValueError(
                f"--use_dora cannot adapt {self.name}, which bitsandbytes quantized to 8 bits; leave it out"
            )
        if options.use_peft:
            model.requires_grad_(False)
        if args.is_sharded:
            if bits == 4 or getattr(model, "hf_quantizer", None):
                raise ValueError("a quantized base cannot be sharded by FSDP2 or DeepSpeed; use DDP (multi_gpu.yaml)")
            placement = replace(placement, device=torch.device("cpu"))
        else:
            check_weights_fit(model, placement, bits, options.use_peft, args.optimizer_state_bytes)
        place_model(model, placement, bits)
        with placement.autocast():
            return optimize_model(model)

    def build(self, args: RunConfig) -> nn.Module:
        """The model to train."""
        return self.adapt(self.place(self.load(), args))

    def adapt(self, model: PreTrainedModel, also_train: nn.Module | None = None) -> nn.Module:
        """A placed `model` with an adapter, if one was asked for. `also_train` is a new layer, trained in full."""
        options = self.arguments
        if not options.use_peft:
            return model
        names = {module: name for name, module in model.named_modules()}
        tables = [model.get_input_embeddings()]
        if model.get_output_embeddings() not in (None, also_train) and not model.config.tie_word_embeddings:
            tables.append(model.get_output_embeddings())
        if self.soft_tokens:
            ids = [*self.soft_tokens, *self.chat_tokens]
            return get_peft_model(model, TrainableTokensConfig(token_indices=ids, target_modules=[names[tables[0]]]))
        new_tokens = {names[table]: list(self.chat_tokens) for table in tables}
        config = LoraConfig(
            task_type=TASK_TYPES[self.head],
            r=options.lora_r,
            lora_alpha=options.lora_alpha,
            lora_dropout=options.lora_dropout,
            target_modules=lora_targets(model, options.lora_target_modules),
            use_rslora=options.use_rslora,
            use_dora=options.use_dora,
            trainable_token_indices=new_tokens if self.chat_tokens else None,
            modules_to_save=None if also_train is None else [names[also_train]],
        )
        torch.manual_seed(self.seed)
        return get_peft_model(model, config, revision=options.model_revision)

    def adapter_base(self, model: Any) -> str | None:
        """The checkpoint's name, if PEFT's adapter gives the right logits on it as it stands."""
        if self.head != "causal_lm" or self.resized or self.soft_tokens:
            return None
        options = self.arguments
        source = AutoConfig.from_pretrained(
            self.name, revision=options.model_revision, trust_remote_code=options.trust_remote_code
        )
        if source.model_type not in (*SAME_NAMES_AS_OURS, model.config.model_type):
            return None
        return str(Path(self.name).resolve()) if Path(self.name).is_dir() else self.name

    def settings(self) -> dict[str, Any]:
        return {"use_peft": self.arguments.use_peft} | (self.arguments.peft() if self.arguments.use_peft else {})


def check_quantized_base(name: str, method: str, options: ModelArguments) -> None:
    if method not in MERGEABLE_QUANTIZATIONS:
        raise ValueError(
            f"{name} is quantized with {getattr(method, 'value', method)}, and an adapter cannot be merged into that. "
            "Start from the unquantized model, with --use_peft --load_in_4bit."
        )
    if not options.use_peft:
        raise ValueError(f"{name} is quantized, so only an adapter can be trained on it; add --use_peft")


def lora_targets(model: PreTrainedModel, asked: list[str] | None) -> list[str]:
    """Only the backbone's projections: merging an adapter on a tied table would change the head too.

    They go by name, because an adapter saved as "all-linear" does not load with bare AutoModel.
    """
    layers = [
        name.split(".")
        for name, module in get_backbone(model).named_modules()
        if isinstance(module, nn.Linear | Conv1D) and "Router" not in type(module).__name__  # which returns a tuple
    ]
    names = {".".join(parts[-2:]) if parts[-1].isdigit() else parts[-1] for parts in layers}  # "0" also names a layer
    projections = sorted(names - ({"out_proj"} if model.config.model_type in MAMBA_TYPES else set()))
    if asked is None or asked == ["all-linear"]:
        return projections
    if unknown := [name for name in asked if not {name, name.rpartition(".")[2]} & {*projections}]:
        raise ValueError(f"--lora_target_modules cannot take {unknown[0]}; choose from {' '.join(projections)}")
    return asked


def fingerprint(model: nn.Module, tokenizer: PreTrainedTokenizerBase) -> str:
    """A model is known by its contents, wherever it lies."""
    unseen = [getattr(getattr(model, "config", None), name, None) for name in NOT_IN_THE_WEIGHTS]
    described = json.dumps([sorted(tokenizer.get_vocab().items()), tokenizer.chat_template, unseen], sort_keys=True)
    digest = xxhash.xxh3_128(described.encode())
    for parameter in model.parameters():
        for part in parameter.detach().flatten().split(HASHED_ELEMENTS):  # as float32, whatever it was loaded in
            digest.update(part.float().view(torch.uint8).numpy().data)
        release_checkpoint_pages(parameter)
    return digest.hexdigest()


def align_with_tokenizer(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    """So that plain `generate` stops at the end of a turn, and batches can be padded."""
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    generation = model.generation_config if model.can_generate() else None
    stops = stop_token_ids(tokenizer, generation)
    for config in filter(None, (model.config, model.config.get_text_config(), generation)):
        config.pad_token_id, config.bos_token_id = tokenizer.pad_token_id, tokenizer.bos_token_id
        config.eos_token_id = stops[0] if len(stops) == 1 else stops or None
