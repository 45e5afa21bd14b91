"""How well a model predicts text: a sentence's probability, perplexity, and bits per byte."""

import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from inkgpt.recipes.evaluation.estimates import Estimate, bootstrap
from inkgpt.recipes.evaluation.scorer import Request
from inkgpt.recipes.evaluation.subject import Subject

logger = logging.getLogger(__name__)

WINDOWS_AT_A_TIME = 2048


def windows(ids: list[int], length: int, stride: int) -> Iterator[Request]:
    """Every token but the first is scored once. A window reads `length` tokens, and moves on by `stride`."""
    done = 1
    while done < len(ids):
        end = min(len(ids), done + (length if done == 1 else stride))
        yield Request(ids[max(0, end - length - 1) : end], end - done)
        done = end


def token_log_probs(subject: Subject, text: str, stride: int | None = None) -> list[float]:
    """Of each of the text's tokens. Their sum is the log of the text's probability."""
    requests = list(text_windows(subject, subject.encode(text), stride))
    return [value for scores in subject.score(requests) for value in scores.log_probs]


def text_windows(subject: Subject, ids: list[int], stride: int | None) -> Iterator[Request]:
    stride = min(stride or max(1, subject.max_length // 2), subject.max_length)
    return windows([subject.start_id, *ids], subject.max_length, stride)


def perplexity(subject: Subject, texts: Iterable[str], stride: int | None = None) -> dict[str, Estimate]:
    """`perplexity`, `loss` (nats a token) and `bits_per_byte`, over all the tokens of all the texts."""
    size = unknown = 0

    def all_windows() -> Iterator[Request]:
        nonlocal size, unknown
        for text in texts:
            ids = subject.encode(text)
            size += len(text.encode())
            unknown += ids.count(subject.tokenizer.unk_token_id)
            yield from text_windows(subject, ids, stride)

    waiting, sums = all_windows(), []
    while group := list(islice(waiting, WINDOWS_AT_A_TIME)):
        sums += [(-math.fsum(scores.log_probs), len(scores.log_probs)) for scores in subject.score(group)]
    if not sums:
        raise ValueError("the text has no tokens to score")
    if unknown:
        logger.warning("%d tokens are the tokenizer's unknown token, so these figures flatter the model.", unknown)
    tokens = sum(count for _, count in sums)
    loss = bootstrap(np.array(sums), lambda drawn: drawn[:, 0].sum() / drawn[:, 1].sum(), higher_is_better=False)
    loss = replace(loss, samples=tokens)
    return {
        "perplexity": loss.transformed(math.exp),
        "bits_per_byte": loss.transformed(lambda nats: nats * tokens / size / math.log(2)),
        "loss": loss,
    }
