import evaluate
import jiwer
import numpy as np
import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer
from scipy.stats import binomtest

from inkgpt.recipes.evaluation import estimates, metrics
from inkgpt.recipes.evaluation.calibration import calibration
from inkgpt.recipes.evaluation.text_metrics import METRICS
from inkgpt.recipes.evaluation.typos import with_typos

ENGLISH = (
    ["The cat sat on a mat, purring.", "It is raining hard today", "", "He went home at 5."],
    ["The cat sat on the mat, purring.", "It rains hard today.", "Nothing came", "He went home at 5."],
)
CHINESE = (
    ["今天天气很好，我们去公园。", "他用Python写程序。"],
    ["今天天气不错，我们去公园散步。", "他用Python写代码。"],
)


def values(predictions, references):
    return {name: found.value for metric in METRICS.values() for name, found in metric(predictions, references).items()}


@pytest.mark.parametrize(("texts", "tokenize"), [(ENGLISH, "13a"), (CHINESE, "zh")])
def test_the_figures_are_the_libraries_own(texts, tokenize):
    predictions, references = texts
    found = values(predictions, references)
    assert found["bleu"] == sacrebleu.corpus_bleu(predictions, [references], tokenize=tokenize).score > 0
    assert found["chrf"] == sacrebleu.corpus_chrf(predictions, [references]).score
    assert found["cer"] == jiwer.cer(references, predictions)


def test_english_words_are_those_of_jiwer_and_rouge():
    found = values(*ENGLISH)
    assert found["wer"] == jiwer.wer(ENGLISH[1], ENGLISH[0])
    assert found["exact_match"] == 0.25
    for kind in ("rouge1", "rouge2", "rougeL"):
        scores = [RougeScorer([kind]).score(wanted, text)[kind].fmeasure for text, wanted in zip(*ENGLISH, strict=True)]
        assert found[kind] == pytest.approx(np.mean(scores))


def test_a_chinese_character_counts_as_a_word():
    found = values(["今天天气很好"], ["今天天气不好"])
    assert (found["wer"], found["rouge1"], found["rouge2"]) == pytest.approx((1 / 6, 5 / 6, 3 / 5))


@pytest.mark.parametrize(
    "text",
    [
        "今天天气很好。",
        "Сегодня очень хорошая погода",
        "きょうはいいてんきです",
        "आज मौसम बहुत अच्छा है",
        "วันนี้อากาศดี",
        "好",
        "Yes",
        "👍",
    ],
)
def test_identical_texts_score_perfectly_in_any_script(text):
    perfect = {"bleu": 100, "chrf": 100, "rouge1": 1, "rouge2": 1, "rougeL": 1, "wer": 0, "cer": 0, "exact_match": 1}
    assert values([text], [text]) == pytest.approx(perfect)
    assert values(["other"], [text])["rouge2"] == 0


def test_predictions_may_have_different_numbers_of_references():
    predictions, references = ["a b c d e", "f g h i"], [["x y", "a b c d z"], ["f g h i"]]
    found = values(predictions, references)
    assert found["bleu"] == sacrebleu.corpus_bleu(predictions, [["x y", "f g h i"], ["a b c d z", None]]).score
    assert found["wer"] == 1 / 9
    with pytest.raises(ValueError, match="2 predictions for 1"):
        values(predictions, references[:1])


def test_they_work_as_evaluate_modules(tmp_path):
    combined = evaluate.combine([metrics.load(name, cache_dir=str(tmp_path)) for name in METRICS])
    for prediction, reference in zip(*CHINESE, strict=True):
        combined.add_batch(predictions=[prediction], references=[reference])
    assert combined.compute() == values(*CHINESE)
    several = metrics.load("exact_match", cache_dir=str(tmp_path))
    assert several.compute(predictions=["b"], references=[["a", "b"]]) == {"exact_match": 1}


@pytest.mark.parametrize("hits", [0, 3, 20])
def test_a_proportion_has_wilsons_interval(hits):
    found = estimates.mean([1] * hits + [0] * (20 - hits))
    assert (found.low, found.high) == pytest.approx(binomtest(hits, 20).proportion_ci(method="wilson"), abs=1e-6)


def test_resampled_and_pooled_intervals_agree_with_the_standard_error():
    numbers = np.random.default_rng(1).normal(size=400)
    pooled = estimates.weighted([estimates.mean(numbers[:100]), estimates.mean(numbers[100:])], [100, 300])
    for found in (estimates.mean(numbers), pooled):
        assert (found.value, found.samples) == pytest.approx((numbers.mean(), 400))
        assert found.high - found.low == pytest.approx(2 * 1.96 * numbers.std() / 20, rel=0.1)
    assert estimates.mean([0.3]).low is None


def test_calibration_error_is_the_gap_between_confidence_and_accuracy():
    sure_of_80_percent = [np.log([0.4, 0.1]).tolist()] * 50
    assert calibration(sure_of_80_percent, [1, 1, 1, 1, 0] * 10)["ece"].value == pytest.approx(0)
    assert calibration(sure_of_80_percent, [1, 0, 0, 0, 0] * 10)["ece"].value == pytest.approx(0.6)


def test_typos_come_at_their_rate_and_spare_numbers_and_the_cue():
    words = ["quick", "brown", "天气", "1234"] * 200
    typed = with_typos(" ".join([*words, "Answer:"]), 0.2).split()
    changed = [word for word, other in zip(words, typed, strict=False) if word != other]
    assert typed[-1] == "Answer:"
    assert set(changed) == {"quick", "brown", "天气"}
    assert len(changed) == pytest.approx(0.2 * 600, rel=0.2)
    assert with_typos(" ".join([*words, "other", "end"]), 0.2).split()[:800] == typed[:800]
