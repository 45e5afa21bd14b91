"""Generated text against references, in any script.

Each prediction has one reference or a list of them. BLEU and chrF run from 0 to 100, as sacrebleu gives them.
"""

import unicodedata
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import jiwer
import numpy as np
from rouge_score.rouge_scorer import RougeScorer
from sacrebleu.metrics import BLEU, CHRF

from inkgpt.recipes.evaluation.estimates import Estimate, bootstrap, mean
from inkgpt.recipes.evaluation.internals import sacrebleu_counts, sacrebleu_score
from inkgpt.recipes.evaluation.language import HAN, UNSPACED_CHARACTER, spaced, words

References = Sequence[str | Sequence[str]]

ROUGE_KINDS = ("rouge1", "rouge2", "rougeL")


def paired(predictions: Sequence[str], references: References) -> list[tuple[str, list[str]]]:
    if not predictions or len(predictions) != len(references):
        raise ValueError(f"there are {len(predictions)} predictions for {len(references)} references")
    lists = [[wanted] if isinstance(wanted, str) else list(wanted) for wanted in references]
    if not all(lists):
        raise ValueError(f"prediction {lists.index([]) + 1} has no reference")
    return list(zip(predictions, lists, strict=True))


def bleu(predictions: Sequence[str], references: References) -> dict[str, Estimate]:
    pairs = paired(predictions, references)
    text = "".join(reference for _, wanted in pairs for reference in wanted)
    unspaced = len(UNSPACED_CHARACTER.findall(text))
    tokenize = "13a"
    if 10 * unspaced > len(text):  # a name or two in English text leaves it with the usual tokenizer
        tokenize = "zh" if 10 * len(HAN.findall(text)) > 9 * unspaced else "char"
    metric = BLEU(tokenize=tokenize)
    # Where no reference has a 4-gram, even perfect predictions would score 0.
    metric.effective_order = all(len(metric.tokenizer(text).split()) < 4 for _, wanted in pairs for text in wanted)
    return {"bleu": by_sacrebleu(metric, pairs)}


def chrf(predictions: Sequence[str], references: References) -> dict[str, Estimate]:
    return {"chrf": by_sacrebleu(CHRF(), paired(predictions, references))}


def by_sacrebleu(metric: Any, pairs: list[tuple[str, list[str]]]) -> Estimate:
    """Its corpus score, from counts that are made once and then resampled."""
    most = max(len(wanted) for _, wanted in pairs)
    streams = list(zip(*([*wanted, *[None] * (most - len(wanted))] for _, wanted in pairs), strict=True))
    counts = np.array(sacrebleu_counts(metric, [prediction for prediction, _ in pairs], streams))
    return bootstrap(counts, lambda drawn: sacrebleu_score(metric, drawn.sum(0).tolist()), True)


def rouge(predictions: Sequence[str], references: References) -> dict[str, Estimate]:
    """The mean F-measure against each prediction's best reference."""
    scorer = RougeScorer(ROUGE_KINDS, tokenizer=SimpleNamespace(tokenize=words))

    def f_measures(prediction: str, wanted: list[str]) -> list[float]:
        if words(prediction) and words(prediction) in map(words, wanted):  # one word has no pairs to match
            return [1.0] * len(ROUGE_KINDS)
        return [score.fmeasure for score in scorer.score_multi(wanted, prediction).values()]

    columns = zip(*(f_measures(*pair) for pair in paired(predictions, references)), strict=True)
    return {kind: mean(column, True) for kind, column in zip(ROUGE_KINDS, columns, strict=True)}


def wer(predictions: Sequence[str], references: References) -> dict[str, Estimate]:
    def align(reference: str, prediction: str) -> Any:
        return jiwer.process_words(spaced(reference), spaced(prediction))

    return {"wer": error_rate(align, paired(predictions, references))}


def cer(predictions: Sequence[str], references: References) -> dict[str, Estimate]:
    return {"cer": error_rate(jiwer.process_characters, paired(predictions, references))}


def error_rate(align: Callable[[str, str], Any], pairs: list[tuple[str, list[str]]]) -> Estimate:
    """All the edits over all the references' length. Of several references, the nearest counts."""

    def edits_and_length(reference: str, prediction: str) -> tuple[int, int]:
        found = align(reference, prediction)
        lost = found.substitutions + found.deletions
        return lost + found.insertions, lost + found.hits

    counts = [min(edits_and_length(reference, prediction) for reference in wanted) for prediction, wanted in pairs]
    return bootstrap(np.array(counts), lambda drawn: drawn[:, 0].sum() / max(1, drawn[:, 1].sum()), False)


def exact_match(predictions: Sequence[str], references: References) -> dict[str, Estimate]:
    """Only the space around a text, and how its accents are composed, make no difference."""

    def plain(text: str) -> str:
        return unicodedata.normalize("NFC", text.strip())

    pairs = paired(predictions, references)
    return {"exact_match": mean([plain(prediction) in map(plain, wanted) for prediction, wanted in pairs], True)}


METRICS = {metric.__name__: metric for metric in (bleu, chrf, rouge, wer, cer, exact_match)}
