import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from inkgpt.modeling.inference import Engine
from inkgpt.modeling.inference.sampling import sample
from inkgpt.modeling.inference.settings import Settings
from support.engines import random_model

WARPERS = {
    "temperature": TemperatureLogitsWarper,
    "top_k": TopKLogitsWarper,
    "top_p": TopPLogitsWarper,
    "min_p": MinPLogitsWarper,
}


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0.6},
        {"top_k": 5},
        {"top_k": 500},
        {"top_p": 0.8},
        {"top_p": 1e-9},
        {"min_p": 0.1},
        {"temperature": 1.7, "top_k": 20, "top_p": 0.9, "min_p": 0.05},
    ],
)
def test_evenly_spread_draws_reproduce_the_distribution_of_transformers(fields):
    torch.manual_seed(0)
    logits, count = 2 * torch.randn(1, 50) - 100, 4000
    logits[0, [0, 49]] = -torch.inf
    warped = logits
    for name, value in fields.items():
        warped = WARPERS[name](value)(None, warped)
    expected = warped.softmax(-1)[0]

    draws = torch.arange(1, count + 1)[:, None] / count
    shares = sample(logits.repeat(count, 1), draws, Settings(do_sample=True, **fields)).bincount(minlength=50) / count
    torch.testing.assert_close(shares, expected, atol=1.1 / count, rtol=0)
    assert not shares[expected == 0].any()


@pytest.mark.parametrize(
    "fields",
    [
        {"repetition_penalty": 1.5},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 2},
        {"suppress_tokens": list(range(160))},
        {"min_new_tokens": 5, "eos_token_id": list(range(300))},
    ],
)
def test_penalties_give_the_replies_of_stock_generate(fields):
    model, prompt = random_model("gpt2"), [4, 9, 4, 9, 17]
    engine = Engine(model, dtype=torch.float32, compile=False)
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=24, pad_token_id=0, **fields)[:, 5:].tolist()
    assert engine.generate_ids([prompt], max_new_tokens=24, **fields) == expected
    assert engine.generate_ids([prompt], max_new_tokens=24) != expected


def test_openais_penalties_count_the_reply_and_not_the_prompt():
    model, prompt = random_model("gpt2"), [4, 9, 4, 9, 17]
    bias, expected = {4: 9.0, 9: 7.0}, []
    for _ in range(24):
        logits = model(torch.tensor([prompt + expected])).logits[0, -1].detach()
        counts = torch.tensor(expected, dtype=torch.long).bincount(minlength=len(logits))
        logits[list(bias)] += torch.tensor(list(bias.values()))
        expected.append(int((logits - 0.7 * counts - 1.5 * (counts > 0)).argmax()))
    fields = {"logit_bias": bias, "frequency_penalty": 0.7, "presence_penalty": 1.5}
    engine = Engine(model, dtype=torch.float32, compile=False)
    assert engine.generate_ids([prompt], max_new_tokens=24, **fields) == [expected]
    assert 1 < expected.count(4) < 24


def test_logits_that_are_not_numbers_are_an_error():
    with pytest.raises(ValueError, match="not finite"):
        sample(torch.tensor([[0.0, torch.nan]]), torch.ones(1, 1), Settings(do_sample=True))


def test_asking_for_a_way_to_sample_turns_sampling_on():
    assert Settings.of({}, {"temperature": 0.7}).greedy
    assert not Settings.of({"top_p": 0.9}, {"do_sample": False}).greedy
    assert Settings.of({"top_p": 0.9, "do_sample": False}, {"do_sample": True}).greedy
    assert Settings.of({"temperature": 0}, {"do_sample": True}).greedy
