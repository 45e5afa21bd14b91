"""Text becomes windows of tokens: packed once, cached on disk and memory-mapped."""

import json
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np
import pyarrow.compute as pc
import xxhash
from transformers import PreTrainedTokenizerBase

from inkgpt.recipes.data import Splits
from inkgpt.recipes.data.passages import cut_into_passages
from inkgpt.recipes.data.texts import Texts, load_eval_texts, load_texts
from inkgpt.recipes.training.batches import Example
from inkgpt.recipes.training.pretraining.arguments import CorpusArguments
from inkgpt.tokenizer.bpe import END_OF_DOCUMENT
from inkgpt.tokenizer.rendering import leading_ids

logger = logging.getLogger(__name__)

FORMAT = 1  # part of the cache's key
CHARACTERS_AT_A_TIME = 1_000_000


@dataclass
class Corpus(Splits):
    """`train` holds the sources' windows one source after another. `eval` holds passages, with `source` and `bytes`."""

    source_sizes: list[int]  # in windows
    weights: tuple[list[float], list[float]]  # of the sources, at the start of the run and at its end
    opener: int  # the token before each document
    held_out: list[str]  # the passages in `eval`

    def training_tokens(self) -> np.ndarray:
        """All of them in order, after an opener."""
        later = pc.list_flatten(pc.list_slice(self.train.data["input_ids"], 1))
        return np.concatenate(([self.opener], later.to_numpy()))


@dataclass
class Packer:
    tokenizer: PreTrainedTokenizerBase
    length: int

    def __post_init__(self) -> None:
        self.closer = end_of_document(self.tokenizer)
        self.opener = next(iter(leading_ids(self.tokenizer)), self.closer)

    def encode(self, texts: list[str]) -> list[list[int]]:
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return self.tokenizer(texts, split_special_tokens=True, **options)["input_ids"] if texts else []

    def window(self, ids: list[int], start: int) -> Example:
        """Neighbours share one token, so that every token is a target exactly once."""
        own = ids[start : start + self.length + 1]
        return {"input_ids": own, "tokens": len(own) - 1, "uncut": len(own) - 1}

    def pack(self, texts: Texts, held_out: set[str]) -> Iterator[Example]:
        ids, origin = [self.closer] * (self.opener == self.closer), ""
        for batch in in_batches(without(held_out, texts)):
            for (origin, _), document in zip(batch, self.encode([text for _, text in batch]), strict=True):
                ids += [self.opener] * (self.opener != self.closer) + document + [self.closer]
                full = (len(ids) - 1) // self.length * self.length
                yield from (self.window(ids, start) | {"origin": origin} for start in range(0, full, self.length))
                del ids[:full]
        if len(ids) > 1:
            yield self.window(ids, 0) | {"origin": origin}

    def cached(self, texts: Texts, held_out: set[str]) -> tuple[datasets.Dataset, str]:
        """The windows, and a hash of the text in them."""
        contents = xxhash.xxh3_128()
        for _, text in without(held_out, texts):
            contents.update(text.encode() + b"\0")
        if contents.digest() == xxhash.xxh3_128_digest(b""):
            raise ValueError(f"all of {texts.description} is also evaluation text, so none is left to train on")
        rules = json.loads(self.tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
        key = json.dumps([FORMAT, contents.hexdigest(), texts.description, rules, self.closer, self.length])
        number = datasets.Value("int32")
        token = datasets.Value("uint16" if len(self.tokenizer) <= 2**16 else "int32")
        columns = {"input_ids": datasets.List(token), "tokens": number, "uncut": number}
        features = datasets.Features(columns | {"origin": datasets.Value("string")})
        windows = datasets.Dataset.from_generator(
            lambda: self.pack(texts, held_out), features, fingerprint=xxhash.xxh3_128_hexdigest(key.encode())
        )
        return windows, contents.hexdigest()

    def for_evaluation(self, passages: list[str], source: int) -> Iterator[Example]:
        """Each passage alone, with only its text as targets, so that bits per byte are exact."""
        for passage, ids in zip(passages, self.encode(passages), strict=True):
            opened = [self.opener, *ids]
            for start in range(0, len(ids), self.length):
                yield self.window(opened, start) | {"source": source, "bytes": 0 if start else len(passage.encode())}


def end_of_document(tokenizer: PreTrainedTokenizerBase) -> int:
    """Not simply eos, which in a chat tokenizer ends a turn."""
    token = tokenizer.get_added_vocab().get(END_OF_DOCUMENT, tokenizer.eos_token_id)
    if token is None:
        raise ValueError(f"the tokenizer of {tokenizer.name_or_path} has no token to end a document with")
    return token


def without(held_out: set[str], texts: Texts) -> Iterator[tuple[str, str]]:
    for origin, text in texts:
        if kept := "".join(passage for passage in cut_into_passages(text) if passage not in held_out):
            yield origin, kept


def in_batches(documents: Iterable[tuple[str, str]]) -> Iterator[list[tuple[str, str]]]:
    batch, size = [], 0
    for document in documents:
        batch.append(document)
        if (size := size + len(document[1])) >= CHARACTERS_AT_A_TIME:
            yield batch
            batch, size = [], 0
    yield batch


def passages_to_hold_out(texts: Texts, share: float, most_bytes: float) -> list[str]:
    """Passages and not documents, since a corpus may be one book. By content, so no tokenizer or seed moves them."""
    bound = min(share, most_bytes / texts.size) * 2**64
    every = (passage for _, text in texts for passage in cut_into_passages(text))
    chosen = list(dict.fromkeys(passage for passage in every if xxhash.xxh3_64_intdigest(passage.encode()) < bound))
    takes_most = share < 1 and 2 * sum(len(passage.encode()) for passage in chosen) > texts.size  # by bad luck
    return [] if takes_most else chosen


def load_corpus(data: CorpusArguments, tokenizer: Any, length: int, *, hold_out: bool = True) -> Corpus:
    sources, packer = load_texts(data), Packer(tokenizer, length)
    given = load_eval_texts(data) if hold_out else []
    share = 1 if given else data.eval_fraction * hold_out
    chosen = [passages_to_hold_out(texts, share, data.max_eval_bytes) for texts in given or sources]
    for texts, passages in zip(given or sources, chosen, strict=True):
        if share and not passages:
            advice = "raise --max_eval_bytes" if given else "raise --eval_fraction or give --eval_dataset_name"
            logger.warning("No passage of %s is held out, so no figure covers it: %s.", texts.description, advice)
    held_out = {passage for passages in chosen for passage in passages}
    examples = [row for number, passages in enumerate(chosen) for row in packer.for_evaluation(passages, number)]
    parts, hashes = zip(*(packer.cached(texts, held_out) for texts in sources), strict=True)
    for number, (texts, windows) in enumerate(zip(sources, parts, strict=True), start=1):
        tokens = (len(windows) - 1) * length + windows[-1]["tokens"]
        logger.info("Source %d, %s: %s tokens to train on.", number, texts.description, f"{tokens:,}")
    logger.info("Held out: %s tokens.", f"{sum(example['tokens'] for example in examples):,}")

    sizes = [len(windows) for windows in parts]
    first = data.dataset_weights or [float(size) for size in sizes]
    identity = [hashes, chosen, data.dataset_weights, data.final_dataset_weights]
    return Corpus(
        train=datasets.concatenate_datasets(list(parts)),
        eval=datasets.Dataset.from_list(examples) if examples else None,
        fingerprint=xxhash.xxh3_128_hexdigest(json.dumps(identity).encode()),
        description=", ".join(texts.description for texts in sources),
        hub_ids=[texts.description for texts in sources if "/" in texts.description],  # a file goes by its name alone
        skipped=[],
        source_sizes=sizes,
        weights=(first, data.final_dataset_weights or first),
        opener=packer.opener,
        held_out=[passage for passages in chosen for passage in passages],
    )
