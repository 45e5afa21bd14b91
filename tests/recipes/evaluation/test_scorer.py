import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from inkgpt.modeling.checkpoints import from_stock
from inkgpt.recipes.evaluation.inspection import inspect
from inkgpt.recipes.evaluation.language_modelling import perplexity, token_log_probs, windows
from inkgpt.recipes.evaluation.packed_pass import Row
from inkgpt.recipes.evaluation.scorer import Request
from inkgpt.recipes.evaluation.subject import Subject
from support.stock_models import stock_model
from support.tokenizers import tiny_tokenizer

TEXTS = ["The capital of France is Paris. " * 4, "你好，世界。今天天气很好。", "a", "Say <|endoftext|> aloud."]
# Few kinds of token, so that the sequences branch from each other at every depth.
sequences = st.lists(st.lists(st.integers(1, 2), min_size=2, max_size=9), min_size=1, max_size=8)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(sequences, st.integers(1, 30), st.integers(1, 8))
def test_shared_beginnings_change_no_score(subject, stock_log_probs, rows, batch_tokens, scored):
    requests = [Request(ids, min(scored, len(ids) - 1)) for ids in rows]
    found = Subject(subject.model, subject.tokenizer, batch_tokens=batch_tokens).score(requests)
    for (ids, count), scores in zip(requests, found, strict=True):
        assert scores.log_probs == pytest.approx(stock_log_probs(ids)[-count:], abs=1e-4)


def test_examples_that_fill_a_batch_are_still_computed_once(subject):
    examples = tuple(range(100))
    scorer = Subject(subject.model, subject.tokenizer, batch_tokens=20).scorer
    ((_, row),) = scorer.rows([(*examples, question, choice) for question in (1, 2) for choice in (3, 4)])
    assert row.token_count == 100 + 2 + 4
    assert Row().get_prefix_length(examples) == 0


@pytest.mark.parametrize("family", ["gpt1", "gpt2", "qwen3"])
@pytest.mark.parametrize("kind", ["imported", "bfloat16", "stock"])
def test_scores_and_greedy_flags_equal_the_stock_class(family, kind):
    stock = stock_model(family)
    with torch.no_grad():
        logits = stock(torch.tensor([[5, 6, 7, 8]])).logits[0].log_softmax(-1)
    best, worst = logits[-1].argmax().item(), logits[-1].argmin().item()
    dtype = torch.bfloat16 if kind == "bfloat16" else torch.float32
    subject = Subject(stock if kind == "stock" else from_stock(stock), tiny_tokenizer(), dtype=dtype)
    found = subject.score([Request([5, 6, 7, 8, best], 1), Request([5, 6, 7, 8, worst], 1), Request([5, 6, 7], 2)])
    expected = [logits[3, best], logits[3, worst], logits[0, 6], logits[1, 7]]
    values = [value for scores in found for value in scores.log_probs]
    assert values == pytest.approx(list(map(float, expected)), abs=0.1 if kind == "bfloat16" else 1e-4)
    assert [scores.is_greedy for scores in found[:2]] == [True, False]


def test_bfloat16_tells_apart_logits_that_it_would_round_to_a_tie():
    model = from_stock(stock_model("gpt2-unusual"))
    with torch.no_grad():
        best = model(torch.tensor([[5, 6]])).logits[0, -1].argmax().item()
        model.lm_head.weight[-1] = model.lm_head.weight[best] * 1.0001
    subject = Subject(model, tiny_tokenizer(), dtype=torch.bfloat16)
    found = subject.score([Request([5, 6, token], 1) for token in (best, model.config.vocab_size - 1)])
    assert [scores.is_greedy for scores in found] == [False, True]


@pytest.mark.parametrize("batch_tokens", [1, 40, 4096])
@pytest.mark.parametrize("is_stock", [False, True])
def test_perplexity_equals_a_hand_calculation_at_any_batch_size(subject, stock_log_probs, batch_tokens, is_stock):
    model = stock_model("gpt2", vocab_size=320) if is_stock else subject.model
    every_token = []
    for text in TEXTS:
        ids = subject.tokenizer.encode(text, split_special_tokens=True)
        assert 0 not in ids
        every_token += stock_log_probs([0, *ids])
    figures = perplexity(Subject(model, subject.tokenizer, batch_tokens=batch_tokens), TEXTS)
    nats = -sum(every_token)
    assert figures["perplexity"].value == pytest.approx(math.exp(nats / len(every_token)), rel=1e-5)
    assert figures["bits_per_byte"].value == pytest.approx(nats / math.log(2) / len("".join(TEXTS).encode()), rel=1e-5)
    assert figures["perplexity"].samples == len(every_token)
    assert figures["perplexity"].low < figures["perplexity"].value < figures["perplexity"].high


def test_a_window_that_slides_by_one_gives_each_token_all_the_context_that_fits(subject, stock_log_probs):
    ids = [0, *subject.encode(TEXTS[0])]
    expected = [stock_log_probs(ids[max(0, end - 9) : end])[-1] for end in range(2, len(ids) + 1)]
    short = Subject(subject.model, subject.tokenizer, max_length=8)
    assert token_log_probs(short, TEXTS[0], stride=1) == pytest.approx(expected, abs=1e-4)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 9))
def test_windows_score_each_token_once(size, length, stride):
    found = list(windows(list(range(size)), length, min(stride, length)))
    assert [token for ids, scored in found for token in ids[-scored:]] == list(range(1, size))
    assert all(scored < len(ids) == min(length + 1, ids[-1] + 1) for ids, scored in found)


def test_broken_weights_are_an_error_and_not_a_score():
    model = stock_model("gpt2")
    model.lm_head.weight.data[3] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        perplexity(Subject(model, tiny_tokenizer()), TEXTS)


def test_inspection_keeps_characters_whole_and_shows_the_stock_attention(subject, stock_log_probs):
    found = inspect(subject, "The 猫 is")
    assert "".join(found.pieces) == "The 猫 is"
    assert len(found.pieces) < len(subject.encode("The 猫 is"))
    assert found.log_probability == pytest.approx(sum(stock_log_probs([0, *subject.encode("The 猫 is")])), abs=1e-3)
    assert found.attention.sum(-1) == pytest.approx(1, abs=1e-5)

    stock = stock_model("gpt2", vocab_size=320)
    stock.set_attn_implementation("eager")
    expected = stock(torch.tensor([[0, *subject.encode("The capital")]]), output_attentions=True).attentions
    assert inspect(subject, "The capital").attention == pytest.approx(torch.cat(expected).detach().numpy(), abs=1e-5)
