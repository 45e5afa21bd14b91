"""Labelled texts become a classifier's examples, encoded as `pipeline` will encode them."""

import logging
import unicodedata
from collections import Counter
from functools import partial

from datasets import Dataset, Value
from tokenizers.processors import Sequence, TemplateProcessing
from transformers import PreTrainedTokenizerBase

from inkgpt.recipes.training.batches import Example
from inkgpt.recipes.training.examples import IDS, Encoder, Record, Unusable

logger = logging.getLogger(__name__)

MAX_CLASSES = 1000


def same_class(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".。")


def class_names(records: Dataset) -> list[str]:
    """In order, numbers by value. Each class goes by its commonest spelling."""
    spellings = Counter(records["label"])
    names = {same_class(label): label for label, _ in reversed(spellings.most_common())}
    listed = ", ".join(repr(label[:30]) for label, _ in spellings.most_common(10))
    if len(names) < 2:
        raise ValueError(f"a classifier needs two labels or more, and every training row has {listed}")
    if len(names) > min(MAX_CLASSES, max(10, len(records) // 2)):
        raise ValueError(
            f"{len(records):,} rows have {len(names):,} different labels ({listed}, ...), which are too many to be "
            "classes. Name the right column with --columns label=COLUMN"
        )
    logger.info("%d classes; the commonest first: %s", len(names), listed)
    return sorted(names.values(), key=lambda name: (len(name) if name.isdigit() else 0, name.casefold()))


def separate_pairs(tokenizer: PreTrainedTokenizerBase) -> None:
    """Most GPT tokenizers run a pair's texts together. This puts end-of-text between them, and is saved."""
    if tokenizer.num_special_tokens_to_add(pair=True) > tokenizer.num_special_tokens_to_add():
        return
    mark = tokenizer.eos_token or tokenizer.unk_token
    between = TemplateProcessing("$A", ["$A", mark, "$B"], [(mark, tokenizer.convert_tokens_to_ids(mark))])
    backend = tokenizer.backend_tokenizer
    backend.post_processor = Sequence([*filter(None, [backend.post_processor]), between])


def labelled_example(
    tokenizer: PreTrainedTokenizerBase, ids: dict[str, int], max_length: int, record: Record
) -> Example:
    if (label := ids.get(same_class(record["label"]))) is None:
        raise Unusable(f"no training row has the label {record['label']!r}")
    encode = partial(
        tokenizer.encode, record["text"], record.get("text_pair"), split_special_tokens=True, verbose=False
    )
    whole = encode()
    tokens = whole if len(whole) <= max_length else encode(truncation=True, max_length=max_length)
    return {"input_ids": tokens, "label": label, "class": record["label"], "tokens": len(tokens), "uncut": len(whole)}


def labelled_texts(tokenizer: PreTrainedTokenizerBase, names: list[str], max_length: int) -> Encoder:
    ids = {same_class(name): number for number, name in enumerate(names)}
    return Encoder(
        partial(labelled_example, tokenizer, ids, max_length),
        {"input_ids": IDS, "label": Value("int32"), "class": Value("string")},
    )
