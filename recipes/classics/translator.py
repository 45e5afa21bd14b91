"""The encoder-decoder Transformer of Vaswani et al. (2017), which is transformers' Marian class."""

import json
import logging
import math
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from random import Random
from typing import Any

import torch
import xxhash
from torch.nn.functional import cross_entropy
from transformers import DataCollatorForSeq2Seq, MarianConfig, MarianMTModel, PreTrainedTokenizerBase

from inkgpt.modeling.kernels.hardware import pick_device, pick_dtype
from inkgpt.modeling.loading import load_tokenizer
from inkgpt.recipes.evaluation.parallel_text import Pair
from inkgpt.recipes.training.checkpoint import read_json
from inkgpt.recipes.training.pretraining.budget import Budget
from inkgpt.tokenizer.bpe import train_bpe

logger = logging.getLogger(__name__)

MAX_TOKENS = 128  # of a sentence
BATCH_SIZE, BATCHES_SORTED_TOGETHER = 32, 16
LEARNING_RATE, WARM_UP = 2e-3, 0.1  # at depth 2; the rate falls with the width
MOST_EPOCHS = 100
EXAMPLES = 3
LABEL_SMOOTHING, BEAMS = 0.1, 4  # the paper's
RECORD = "training.json"  # written last, so it marks a finished model


def new_translator(pairs: list[Pair], depth: int) -> tuple[MarianMTModel, PreTrainedTokenizerBase]:
    """Sinusoidal positions, norms after each sum, ReLU, and one table for both languages and the head."""
    tokenizer = train_bpe((sentence for pair in pairs for sentence in pair), 2048 * depth)
    tokenizer.add_special_tokens({"pad_token": "<|pad|>"})
    tokenizer.chat_template, tokenizer.add_eos_token, tokenizer.split_special_tokens = None, True, True
    sizes = {"layers": depth, "attention_heads": 2 * depth, "ffn_dim": 256 * depth}
    config = MarianConfig(
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        vocab_size=len(tokenizer),
        d_model=64 * depth,
        max_position_embeddings=MAX_TOKENS,
        activation_function="relu",
        scale_embedding=True,
        init_std=0.5 / math.sqrt(64 * depth),
        pad_token_id=tokenizer.pad_token_id,
        decoder_start_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
        forced_eos_token_id=tokenizer.eos_token_id,
    )
    model = MarianMTModel(config)
    model.generation_config.update(num_beams=BEAMS, max_length=MAX_TOKENS)
    return model.to(pick_device()), tokenizer


def encode_pairs(tokenizer: PreTrainedTokenizerBase, pairs: list[Pair]) -> list[dict[str, list[int]]]:
    sources, targets = (tokenizer(list(side))["input_ids"] for side in zip(*pairs, strict=True))
    examples = [{"input_ids": source, "labels": target} for source, target in zip(sources, targets, strict=True)]
    fitting = [example for example in examples if max(map(len, example.values())) <= MAX_TOKENS]
    if not fitting:
        raise ValueError(f"every pair of --parallel_file is over {MAX_TOKENS} tokens: give sentences, not documents")
    if len(fitting) < len(pairs):
        logger.warning("Left out %d of %d pairs, over %d tokens.", len(pairs) - len(fitting), len(pairs), MAX_TOKENS)
    return fitting


def endless_batches(examples: list[Any], draw: Random) -> Iterator[list[Any]]:
    """Of like lengths, so that little is padding."""
    size = BATCH_SIZE * BATCHES_SORTED_TOGETHER
    while True:
        shuffled = draw.sample(examples, len(examples))
        for start in range(0, len(shuffled), size):
            group = sorted(shuffled[start : start + size], key=lambda example: len(example["labels"]))
            batches = [group[first : first + BATCH_SIZE] for first in range(0, len(group), BATCH_SIZE)]
            yield from draw.sample(batches, len(batches))


def identity(pairs: list[Pair], depth: int, seed: int) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps([pairs, depth, seed]).encode())


def finished_run(pairs: list[Pair], depth: int, minutes: float, seed: int, folder: Path) -> dict[str, Any] | None:
    """What the model in `folder` spent, if it had at least these minutes. A different model is never replaced."""
    if not (folder / RECORD).exists():
        return None
    record = read_json(folder / RECORD)
    if record["identity"] != identity(pairs, depth, seed):
        raise ValueError(f"{folder} holds a model of other pairs, --depth or --seed: choose another --output_dir")
    return record["spent"] if minutes <= record["minutes"] else None


def train_translator(pairs: list[Pair], depth: int, minutes: float, seed: int, folder: Path) -> dict[str, Any]:
    torch.manual_seed(seed)
    model, tokenizer = new_translator(pairs, depth)
    examples, collate = encode_pairs(tokenizer, pairs), DataCollatorForSeq2Seq(tokenizer, model)
    budget = Budget(MOST_EPOCHS * math.ceil(len(examples) / BATCH_SIZE), 60 * minutes)
    optimizer = torch.optim.AdamW(model.train().parameters(), betas=(0.9, 0.98), fused=True)
    batches, narrow = endless_batches(examples, Random(seed)), pick_dtype(model.device) == torch.bfloat16
    logger.info("\nTraining the translator on %d pairs, for up to %g minutes.", len(examples), minutes)
    started, steps = time.monotonic(), 0
    while budget.progress(steps, seconds := time.monotonic() - started) < 1:
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * 2 / depth * budget.rate("linear", WARM_UP, steps, seconds)
        batch = collate(next(batches)).to(model.device)
        labels = batch.pop("labels")
        with torch.autocast(model.device.type, torch.bfloat16, enabled=narrow):
            logits = model(**batch, use_cache=False).logits
        cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=LABEL_SMOOTHING).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        steps += 1
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    spent = {"pairs": len(examples), "parameters": model.num_parameters(), "steps": steps, "seconds": seconds}
    record = {"identity": identity(pairs, depth, seed), "minutes": minutes, "spent": spent}
    (folder / RECORD).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
    return spent


def translate(model: MarianMTModel, tokenizer: PreTrainedTokenizerBase, sources: list[str]) -> list[str]:
    translations = []
    for start in range(0, len(sources), BATCH_SIZE):
        options = {"padding": True, "truncation": True, "max_length": MAX_TOKENS, "return_tensors": "pt"}
        inputs = tokenizer(sources[start : start + BATCH_SIZE], **options).to(model.device)
        translations += tokenizer.batch_decode(model.generate(**inputs), skip_special_tokens=True)
    return translations


def score_translator(folder: Path, held_out: dict[str, list[str]]) -> dict[str, Any]:
    from inkgpt.recipes.evaluation.text_metrics import bleu

    model = MarianMTModel.from_pretrained(folder).to(pick_device())
    translations = translate(model, load_tokenizer(folder), list(held_out))
    examples = [
        {"source": source, "translation": translation, "reference": references[0]}
        for (source, references), translation in zip(held_out.items(), translations, strict=True)
    ]
    return {"bleu": asdict(bleu(translations, list(held_out.values()))["bleu"]), "examples": examples[:EXAMPLES]}
