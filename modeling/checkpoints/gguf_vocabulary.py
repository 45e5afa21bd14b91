"""A tokenizer, its stop tokens and its chat template, as llama.cpp reads them from a GGUF file."""

import json
import logging
import re
from typing import Any

import gguf
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from inkgpt.modeling.checkpoints.families import NotConvertible
from inkgpt.modeling.checkpoints.ollama import starts_with_bos
from inkgpt.tokenizer import stop_token_ids
from inkgpt.tokenizer.bpe import LLAMA_CPP_SPLIT, SPLIT_PATTERN

logger = logging.getLogger(__name__)

GPT2_SPLIT, SINGLE_DIGITS, WHOLE_WORDS_FIRST = "GPT-2's pattern", "single digits", "ignore_merges"
# llama.cpp has a fixed list of ways to split text, and a file can only name one.
SPLITS: dict[tuple[str, ...], str] = {
    (GPT2_SPLIT,): "gpt-2",
    (SINGLE_DIGITS, GPT2_SPLIT): "smollm",
    (SPLIT_PATTERN,): LLAMA_CPP_SPLIT,
    (SPLIT_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|"), WHOLE_WORDS_FIRST): "llama-bpe",
}


def split_name(tokenizer: PreTrainedTokenizerBase) -> str:
    """Refuses a tokenizer whose ids llama.cpp would not reproduce."""
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    steps = (spec["pre_tokenizer"] or {}).get("pretokenizers") or [spec["pre_tokenizer"] or {"type": None}]
    if spec["model"]["type"] != "BPE" or steps[-1]["type"] != "ByteLevel":
        raise NotConvertible("only byte-level BPE tokenizers are exported as GGUF, and this one is of another kind")
    if spec["normalizer"] not in (None, {"type": "NFC"}):
        raise NotConvertible(f"this tokenizer normalises text ({spec['normalizer']['type']}), and llama.cpp does not")
    for token in spec["added_tokens"]:
        if token["lstrip"] or token["rstrip"] or token["single_word"]:
            raise NotConvertible(f"the token {token['content']} depends on the spaces around it, which GGUF cannot say")
    split = (*filter(None, map(described, steps)), *([WHOLE_WORDS_FIRST] if spec["model"].get("ignore_merges") else []))
    if split not in SPLITS:
        raise NotConvertible(f"this tokenizer splits text in none of llama.cpp's ways {', '.join(SPLITS.values())}")
    return SPLITS[split]


def described(step: dict[str, Any]) -> str | None:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return GPT2_SPLIT if step["use_regex"] else None
        case {"type": "Digits", "individual_digits": True}:
            return SINGLE_DIGITS
        case {"type": "Split", "behavior": "Isolated", "invert": False, "pattern": {"Regex": pattern}}:
            return pattern
    return str(step)


def add_vocabulary(writer: gguf.GGUFWriter, tokenizer: PreTrainedTokenizerBase, model: PreTrainedModel) -> None:
    spec, rows = json.loads(tokenizer.backend_tokenizer.to_str()), model.config.vocab_size
    spellings = {index: token for token, index in tokenizer.get_vocab().items()}
    if max(spellings) >= rows:
        raise NotConvertible(f"the tokenizer has {max(spellings) + 1} ids, and the model has rows for {rows}")
    if spec["normalizer"]:
        logger.warning("llama.cpp does not compose accents (NFC) as this tokenizer does; give it composed text")
    kinds = dict.fromkeys(spellings, gguf.TokenType.NORMAL)
    for token in spec["added_tokens"]:
        kinds[token["id"]] = gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(split_name(tokenizer))
    writer.add_token_list([spellings.get(index, f"[PAD{index}]") for index in range(rows)])
    writer.add_token_types([kinds.get(index, gguf.TokenType.UNUSED) for index in range(rows)])
    writer.add_token_merges([" ".join(pair) for pair in spec["model"]["merges"]])
    add_special_ids(writer, tokenizer, [i for i in stop_token_ids(tokenizer, model.generation_config) if i < rows])
    if tokenizer.chat_template:
        # The tags that mark an answer for training are transformers' own.
        writer.add_chat_template(re.sub(r"({%-?\s*)(end)?generation\b", plain_tag, tokenizer.get_chat_template()))


def plain_tag(tag: re.Match[str]) -> str:
    return tag[1] + ("endif" if tag[2] else "if true")


def add_special_ids(writer: gguf.GGUFWriter, tokenizer: PreTrainedTokenizerBase, stop_ids: list[int]) -> None:
    """llama.cpp has room for three stop tokens. Templates spell `eos_token` from the first."""
    if not stop_ids:
        raise NotConvertible("this model has no end-of-text token, and llama.cpp would take an ordinary one for it")
    stop_ids = sorted(stop_ids, key=lambda token: token != tokenizer.eos_token_id)
    adders = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, token in zip(adders, stop_ids, strict=False):
        add(token)
    if spare := tokenizer.convert_ids_to_tokens(stop_ids[len(adders) :]):
        logger.warning("GGUF holds three stop tokens, so these are left out: %s", " ".join(spare))
    writer.add_bos_token_id(stop_ids[0] if tokenizer.bos_token_id is None else tokenizer.bos_token_id)
    writer.add_add_bos_token(starts_with_bos(tokenizer))
    writer.add_add_eos_token(False)
