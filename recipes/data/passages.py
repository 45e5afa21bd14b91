"""A sample of bounded size from all over a corpus, for training a tokenizer."""

import logging
import random
from collections.abc import Iterator

import xxhash

from inkgpt.recipes.data.arguments import DataArguments
from inkgpt.recipes.data.texts import Texts, load_eval_texts, load_texts, mixing_rates
from inkgpt.tokenizer.bpe import SPECIAL_TOKENS

logger = logging.getLogger(__name__)

PASSAGE_CHARACTERS = 2000
HELD_OUT_BYTES = 500_000  # of each source


def sample_passages(data: DataArguments, limit: float, seed: int) -> tuple[list[str], list[str]]:
    """About `limit` bytes at most to train on, and other passages to measure on."""
    chance = random.Random(seed)
    given = load_eval_texts(data)
    held_out = []
    for texts in given:
        rate = HELD_OUT_BYTES / texts.size
        held_out += [passage for passage in passages(texts) if chance.random() < rate]
    reserved = set(held_out)

    sources, sample = load_texts(data), []
    sizes = [texts.size for texts in sources]
    for texts, size, rate in zip(sources, sizes, mixing_rates(sizes, data.dataset_weights, limit), strict=True):
        bound = 0 if given else min(data.eval_fraction, HELD_OUT_BYTES / size) * 2**64
        sampled = 0
        for passage in passages(texts):
            content = passage.encode()
            if passage in reserved:
                continue
            if xxhash.xxh3_64_intdigest(content) < bound:  # by content, so that no copy of it is trained on
                reserved.add(passage)
                held_out.append(passage)
                continue
            copies = int(rate + chance.random())
            sample += [passage] * copies
            sampled += len(content) * copies
        logger.info("%s: sampled %s bytes of %s.", texts.description, f"{sampled:,}", f"{size:,}")
    if not sample:
        raise ValueError("no text is left to train on: give more, raise --sample_megabytes, or set --eval_fraction 0")
    return sample, held_out


def passages(texts: Texts) -> Iterator[str]:
    """Short pieces, cut before a space if there is one, so that a book or one huge line is sampled like the rest."""
    for _, text in texts:
        for token in SPECIAL_TOKENS:  # no merges should be spent on their spelling
            text = text.replace(token, "\n")
        yield from cut_into_passages(text)


def cut_into_passages(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        end = start + PASSAGE_CHARACTERS
        if end < len(text) and (space := text.rfind(" ", end - 100, end)) >= 0:
            end = space
        yield text[start:end]
        start = end
