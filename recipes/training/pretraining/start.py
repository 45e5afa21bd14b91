"""What pretraining starts from, and the settings that follow from its size."""

import logging
import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from inkgpt.modeling import InkGPTConfig, InkGPTForCausalLM, preset
from inkgpt.modeling.baselines import NeuralConfig, NeuralForCausalLM
from inkgpt.modeling.kernels.hardware import is_laptop_class
from inkgpt.modeling.loading import load_tokenizer
from inkgpt.modeling.presets import of_depth
from inkgpt.recipes.data.passages import sample_passages
from inkgpt.recipes.training.base_model import BaseModel, align_with_tokenizer, fingerprint
from inkgpt.recipes.training.examples import context_limit
from inkgpt.recipes.training.pretraining.arguments import CorpusArguments, PretrainConfig, StartArguments
from inkgpt.recipes.training.pretraining.corpus import end_of_document
from inkgpt.recipes.training.pretraining.first_weights import start_blocks
from inkgpt.tokenizer.bpe import train_bpe

logger = logging.getLogger(__name__)

TOKENIZER_SAMPLE_BYTES = 24e6
WINDOW_ON_CPU, WINDOW_ON_ACCELERATORS = 256, 2048
CLASSIC_WINDOW = 64  # a recurrent layer takes a window's tokens one by one, so many short windows are faster
DEPTH_OF_TINY = 4
MUON_RATE = 0.02
SMALL_BATCH = 2**15  # tokens
FOR_SMALL_BATCHES = {"muon_momentum": 0.85, "adam_beta1": 0.5, "adam_beta2": 0.99}  # tuned on a CPU
FOR_LARGE_BATCHES = {"muon_momentum": 0.95, "adam_beta1": 0.8, "adam_beta2": 0.95}
FOR_ADAMW = {"adam_beta1": 0.9, "adam_beta2": 0.95}


@dataclass
class NewModel(BaseModel):
    """Random weights in place of a checkpoint's. It has no name."""

    arguments: StartArguments
    config: InkGPTConfig | NeuralConfig = field(kw_only=True)

    def load(self) -> PreTrainedModel:
        torch.manual_seed(self.seed)
        if isinstance(self.config, NeuralConfig):
            model = NeuralForCausalLM(self.config)
        else:
            model = InkGPTForCausalLM(self.config)
            if implementation := self.arguments.attn_implementation:
                model.set_attn_implementation(implementation)
            start_blocks(model)
        align_with_tokenizer(model, self.tokenizer)
        # Not by its weights: the last bits of random numbers can differ between the machines that a run moves over.
        self.fingerprint = fingerprint(torch.nn.Module(), self.tokenizer)
        return model

    def settings(self) -> dict[str, Any]:
        start = self.arguments
        shape = f"depth {start.depth}" if start.depth else start.preset or "tiny"
        if start.tie_word_embeddings is not None:
            shape += ", tied head" if start.tie_word_embeddings else ", untied head"
        if start.sliding_window:
            shape += f", sliding window {start.sliding_window}"
        return {"shape": shape if start.architecture == "gpt" else f"{start.architecture}, {shape}"}


def starting_point(start: StartArguments, data: CorpusArguments, args: PretrainConfig) -> BaseModel:
    if start.model_name_or_path:
        return BaseModel.of(start, "causal_lm", args.seed)
    config = InkGPTConfig(**of_depth(start.depth)) if start.depth else preset(start.preset or "tiny")
    tokenizer = base_tokenizer(start, data, config.vocab_size, args.seed)
    if start.architecture == "gpt":
        config.max_position_embeddings = args.max_length or min(config.max_position_embeddings, usual_window(args))
    else:
        config = NeuralConfig.like_gpt(start.architecture, start.depth or DEPTH_OF_TINY)
        config.max_position_embeddings = max(config.max_position_embeddings, args.max_length or 0)
    if start.tie_word_embeddings is not None:
        config.tie_word_embeddings = start.tie_word_embeddings
    if start.sliding_window:  # in every other layer, as in GPT-3; the last layer attends to everything
        kinds, layer_count = ("sliding_attention", "full_attention"), config.num_hidden_layers
        if layer_count < 2:
            raise ValueError("--sliding_window needs at least 2 layers, since the last one attends to everything")
        config.update({"sliding_window": start.sliding_window})
        config.layer_types = [kinds[(layer_count - index) % 2] for index in range(layer_count)]
    config.vocab_size = 64 * math.ceil(len(tokenizer) / 64)  # matrix products are faster in multiples of 64
    return NewModel("", "causal_lm", start, tokenizer, args.seed, config=config)


def base_tokenizer(start: StartArguments, data: CorpusArguments, vocab_size: int, seed: int) -> PreTrainedTokenizerBase:
    if start.tokenizer_name_or_path:
        tokenizer = load_tokenizer(start.tokenizer_name_or_path, start.trust_remote_code)
    else:
        logger.info("No --tokenizer_name_or_path given: training one of up to %d tokens.", vocab_size)
        mixture = replace(data, dataset_weights=data.mean_weights())
        tokenizer = train_bpe(sample_passages(mixture, TOKENIZER_SAMPLE_BYTES, seed)[0], vocab_size)
    # A base model continues text and stops at a document's end. `sft` gives it the template again.
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(end_of_document(tokenizer))
    tokenizer.chat_template = None
    return tokenizer


def usual_window(args: PretrainConfig) -> int:
    return WINDOW_ON_CPU if is_laptop_class(args.device) else WINDOW_ON_ACCELERATORS


def settle(args: PretrainConfig, model: PreTrainedModel, *, is_new: bool) -> int:
    """Fill in the settings that were left out, and return the window's length."""
    scale = model.config.get_text_config().hidden_size / 256
    wanted = args.max_length or (CLASSIC_WINDOW if isinstance(model.config, NeuralConfig) else usual_window(args))
    args.max_length = length = context_limit(model, wanted)
    if length < wanted:
        logger.warning("Windows have %d tokens and not %d, since that is the model's context.", length, wanted)
    if not args.batch_is_given:
        tokens = 2048 * scale if is_laptop_class(args.device) else min(2**16 * scale**2, 2**21)
        windows = 2 ** max(0, math.floor(math.log2(tokens / length)))
        args.per_device_train_batch_size = math.ceil(windows / args.world_size)
    args.optimizer = args.optimizer or ("muon" if is_new else "adamw")
    with_muon = FOR_SMALL_BATCHES if args.batch_size * length < SMALL_BATCH else FOR_LARGE_BATCHES
    for name, value in (with_muon if args.optimizer == "muon" else FOR_ADAMW).items():
        if getattr(args, name) is None:
            setattr(args, name, value)
    if args.learning_rate is None and args.optimizer == "muon":
        args.learning_rate = MUON_RATE if is_new else MUON_RATE / 10
    elif args.learning_rate is None and is_new:
        args.learning_rate = 2e-3 / scale
    return length
