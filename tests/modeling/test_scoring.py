"""The fast path, against each sequence taken alone through the stock class."""

import random

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from inkgpt.modeling import scoring
from inkgpt.modeling.checkpoints import from_stock
from inkgpt.modeling.kernels import linear_logprobs, span_attention
from inkgpt.modeling.kernels.cpu import blockwise_attention
from inkgpt.modeling.kernels.heads import LogitTransform
from support.stock_models import stock_model


@pytest.fixture(autouse=True)
def small_grain(monkeypatch):
    """So that tiny inputs cross every boundary."""
    monkeypatch.setattr(linear_logprobs, "CPU_SLICE", 100)
    monkeypatch.setattr(blockwise_attention, "QUERY_BLOCK", 8)
    monkeypatch.setattr(blockwise_attention, "KEY_ALIGNMENT", 4)
    monkeypatch.setattr(blockwise_attention, "MAX_SAVED_BYTES", 48)
    monkeypatch.setitem(span_attention.MERGED_SPAN_TOKENS, "cpu", 16)


def random_ids(draw, least=1, most=25):
    return [draw.randrange(336) for _ in range(draw.randint(least, most))]


def labelled_rows(seed, opening):
    draw = random.Random(seed)
    head = random_ids(draw, opening, opening)
    rows = [head + random_ids(draw, least=2) for _ in range(5)]
    return rows, [[token if draw.random() < 0.6 else -100 for token in row] for row in rows]


def random_families(seed):
    draw = random.Random(seed)
    prompts = [random_ids(draw, least=0) for _ in range(4)]
    families = [[prompt + random_ids(draw, most=9) for _ in range(draw.randint(1, 3))] for prompt in prompts]
    families.append([[1, 2, 0], [1, 2, 0, 4, 0]])  # one inside the other, and both ending in pad = eos
    opening = random_ids(draw, least=4, most=20) * (seed % 2)
    return [[opening + ids for ids in family] for family in families]


def plain_log_probs(model, rows, labels, temperature=1.0):
    picked = []
    for row, wanted in zip(rows, labels, strict=True):
        table = (model(torch.tensor([row])).logits[0] / temperature).log_softmax(-1)
        picked += [table[place - 1, label] for place, label in enumerate(wanted) if place and label != -100]
    return torch.stack(picked)


@pytest.mark.parametrize("family", ["gpt1", "gpt2", "llama", "qwen3-odd"])
@pytest.mark.parametrize("convert", [from_stock, lambda model: model], ids=["inkgpt", "stock"])
@pytest.mark.parametrize("opening", [0, 11])
def test_log_probs_and_their_gradients(family, convert, opening):
    rows, labels = labelled_rows(len(family), opening)
    reference, model = stock_model(family), convert(stock_model(family))
    expected, actual = (
        plain_log_probs(reference, rows, labels, 0.7),
        scoring.compute_log_probs(model, rows, labels, 0.7),
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    weights = torch.randn(len(expected))
    (expected @ weights).backward()
    (actual @ weights).backward()
    for part in ("get_input_embeddings", "get_output_embeddings"):
        got, wanted = (getattr(each, part)().weight.grad for each in (model, reference))
        torch.testing.assert_close(got, wanted, atol=1e-3, rtol=1e-3)


def test_bfloat16_survives_logits_far_from_zero():
    """As GPT-2's are. Rounding them where they lie would be off by up to 0.25."""
    torch.manual_seed(0)
    head, hidden, targets = torch.nn.Linear(32, 336, bias=False), torch.randn(1, 50, 32), torch.arange(50)
    head.weight.data[:, 0], hidden[..., 0] = -1, 100
    expected = head(hidden[0]).log_softmax(-1)[targets, targets]
    with torch.autocast("cpu", torch.bfloat16):
        actual = linear_logprobs.compute_target_log_probs(head, hidden[0], targets, LogitTransform())
    assert actual.dtype == torch.float32
    assert (actual - expected).abs().max() < 0.03


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("convert", [from_stock, lambda model: model], ids=["inkgpt", "stock"])
def test_rewards_with_a_shared_prompt(seed, convert):
    families = random_families(seed)
    reference = stock_model("qwen3", AutoModelForSequenceClassification, num_labels=1)
    expected = torch.cat([reference(torch.tensor([ids])).logits[0] for family in families for ids in family])
    model = convert(stock_model("qwen3", AutoModelForSequenceClassification, num_labels=1))
    model.config.update({"score_offset": 0.5, "pad_token_id": 0})
    torch.testing.assert_close(scoring.compute_rewards(model, families), expected - 0.5, atol=1e-4, rtol=1e-4)


def test_a_shared_prompt_is_laid_out_once():
    batch = scoring.build_batch([[[1, 2, 3, 4], [1, 2, 5]]], stock_model("llama"))
    assert batch.inputs["input_ids"].tolist() == [[1, 2, 3, 4, 5]]
    assert batch.inputs["packing"].positions.tolist() == [0, 1, 2, 3, 2]


@pytest.mark.parametrize(
    ("families", "tokens", "positions"),
    [
        ([[[1, 2, 3]], [[1, 2, 4, 5], [1, 2, 4, 6]]], [1, 2, 3, 4, 5, 6], [0, 1, 2, 2, 3, 3]),
        ([[[1, 2]], [[1, 2]], [[1, 2, 3]]], [1, 2, 2, 2, 3], [0, 1, 1, 1, 2]),
        ([[[1] + [2] * 9], [[1] + [3] * 9]], [1, *[2] * 9, 1, *[3] * 9], [*range(10)] * 2),
    ],
    ids=["with-a-family", "whole-rows-alike", "too-short-to-repay"],
)
def test_what_all_rows_open_with_is_laid_out_once(families, tokens, positions):
    inputs = scoring.build_batch(families, stock_model("llama")).inputs
    assert (inputs["input_ids"].tolist(), inputs["packing"].positions.tolist()) == ([tokens], positions)


def test_gradients_through_shared_tokens_repeat_to_the_bit():
    model, draw = from_stock(stock_model("llama")), random.Random(0)
    prompt = random_ids(draw, least=40, most=40)
    family = [[*prompt, token] for token in range(120)]
    batch, weights = scoring.build_batch([family], model), torch.randn(120 * 40)

    def gradient():
        log_probs = scoring.compute_log_probs_at(model, batch, *batch.locate_labels(family))
        return torch.autograd.grad(log_probs @ weights, model.model.norm.weight)[0].numpy().tobytes()

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert len({gradient() for _ in range(8)}) == 1
    finally:
        torch.set_num_threads(threads)


def test_values_are_those_of_the_states_before_the_labels():
    critic = stock_model("llama", AutoModelForTokenClassification, num_labels=1)
    rows, labels = [[4, 5, 6, 7], [8, 9]], [[-100, -100, 6, 7], [-100, 9]]
    alone = [critic(torch.tensor([row])).logits[0, :, 0] for row in rows]
    torch.testing.assert_close(
        scoring.compute_values(from_stock(critic), rows, labels), torch.cat((alone[0][1:3], alone[1][:1]))
    )
