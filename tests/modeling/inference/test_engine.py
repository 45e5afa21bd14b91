import copy
import random

import pytest
import torch
from peft import LoraConfig, get_peft_model

from inkgpt.modeling.inference import Engine, batching, cache
from inkgpt.modeling.inference.decoder import Decoder
from inkgpt.modeling.inference.projection import Precision, Projection
from inkgpt.modeling.inference.settings import Settings
from support.engines import LIMITS, PROMPTS, plain_greedy, random_model
from support.gpu import simulate_decode_graphs
from support.stock_models import stock_model
from support.tokenizers import tiny_tokenizer


def exact(model, **options):
    return Engine(model, dtype=torch.float32, **{"compile": False} | options)


def spy_on(monkeypatch, name, measure):
    seen, original = [], getattr(Decoder, name)

    def spy(self, first, *rest):
        seen.append(measure(first))
        return original(self, first, *rest)

    monkeypatch.setattr(Decoder, name, spy)
    return seen


def start_with_no_spare_cache(monkeypatch):
    monkeypatch.setattr(batching, "FIRST_REPLY_CAPACITY", 1)
    monkeypatch.setattr(cache, "PAGE_TOKENS", 1)


YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 256}


@pytest.mark.parametrize(
    ("name", "switches"),
    [
        ("tiny", {}),
        ("tiny", {"qk_norm": False, "qkv_bias": True, "mlp_bias": True, "head_dim": 12, "rope_parameters": YARN}),
        ("tiny", {"sliding_window": 3}),
        ("tiny", {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}),
        ("classic", {}),
        ("gpt1", {}),
        ("gpt2", {"residual_dropout": 0.5}),
    ],
)
def test_greedy_replies_equal_the_models_own_at_any_batch_size(name, switches):
    model = random_model(name, **switches)
    expected = plain_greedy(model)
    for batch_size in (1, 2, 64):
        assert exact(model.train(), batch_size=batch_size).generate_ids(PROMPTS, max_new_tokens=LIMITS) == expected


def test_the_cache_grows_for_a_long_reply(monkeypatch):
    start_with_no_spare_cache(monkeypatch)
    model = random_model()
    assert exact(model).generate_ids(PROMPTS, max_new_tokens=LIMITS) == plain_greedy(model)


def test_slots_are_budgeted_by_the_length_of_their_replies_and_not_by_the_context(monkeypatch):
    monkeypatch.setattr(batching, "count_affordable_tokens", lambda *_: 2 * 1024)  # two whole contexts
    stepped, engine = spy_on(monkeypatch, "step", len), exact(random_model())
    replies = engine.start_replies(PROMPTS, Settings(max_new_tokens=3))
    for _ in engine.run(replies, arrivals=list):  # as the server runs it
        pass
    assert stepped == [len(PROMPTS)] * 2


def test_replies_that_outgrow_the_memory_are_preempted_and_end_as_they_would_have(monkeypatch):
    start_with_no_spare_cache(monkeypatch)
    monkeypatch.setattr(batching, "count_affordable_tokens", lambda *_: 50)
    read, model = spy_on(monkeypatch, "read", len), random_model()
    assert exact(model).generate_ids(PROMPTS, max_new_tokens=20) == plain_greedy(model, PROMPTS, [20] * len(PROMPTS))
    assert sum(read) > len(PROMPTS)


def test_shared_prefixes_are_read_once_and_finished_rows_take_no_steps(monkeypatch):
    read = spy_on(monkeypatch, "read", lambda prompts: sum(prompt.size for prompt in prompts))
    stepped = spy_on(monkeypatch, "step", len)
    exact(random_model()).generate_ids([[*range(20), 30], [*range(20), 31, 32]], max_new_tokens=[5, 3])
    assert read == [20 + 1 + 2]
    assert stepped == [2, 2, 1, 1]


@pytest.mark.parametrize("seed", range(6))
def test_replies_that_join_and_leave_a_running_batch_are_as_they_would_be_alone(monkeypatch, seed):
    start_with_no_spare_cache(monkeypatch)
    monkeypatch.setattr(batching, "PREFILL_TOKENS", {"cpu": 2})  # so that prompts are read in parts, between steps
    monkeypatch.setattr(batching, "READS_BETWEEN_STEPS", 1)
    if seed % 2:
        simulate_decode_graphs(monkeypatch)
    if seed >= 3:  # so that prompts wait for memory, and replies are preempted
        monkeypatch.setattr(batching, "count_affordable_tokens", lambda *_: 70)
    model, picker = random_model(), random.Random(seed)
    engine = exact(model, batch_size=5, compile=False)
    ways = [{}, {"temperature": 0.8}, {"top_k": 3, "repetition_penalty": 1.3}, {"frequency_penalty": 1.0}]
    asked = []
    for number in range(12):
        prompt = [*range(picker.randint(1, 20)), *picker.choices(range(320), k=picker.randint(0, 9))]
        asked.append((prompt, picker.choice(ways) | {"max_new_tokens": picker.randint(1, 12), "seed": number}))
    replies = [engine.start_replies([prompt], Settings.of(fields, {}))[0] for prompt, fields in asked]
    coming, cancelled = list(replies), {}

    def take(count):
        return [coming.pop() for _ in range(min(count, len(coming)))]

    while coming:
        for _ in engine.run(take(1), lambda: take(picker.randint(0, 2))):
            if picker.random() < 0.1 and not (reply := picker.choice(replies)).done:
                reply.done, cancelled[reply] = True, len(reply.tokens)
    for reply, (prompt, fields) in zip(replies, asked, strict=True):
        (alone,) = engine.generate_ids([prompt], **{"temperature": None} | fields)
        assert reply.tokens == alone[: cancelled.get(reply)]
        if len(fields) == 2:
            assert [alone] == plain_greedy(model, [prompt], [fields["max_new_tokens"]])


@pytest.mark.parametrize("make_model", [random_model, lambda: stock_model("qwen2")])
def test_next_tokens_are_the_models_own_likeliest(make_model):
    model, tokenizer, prompts = make_model(), tiny_tokenizer(), ["The capital of France", "你好"]
    for prompt, found in zip(prompts, exact(model, tokenizer=tokenizer).next_tokens(prompts, 5), strict=True):
        values, ids = model(torch.tensor([tokenizer.encode(prompt)])).logits[0, -1].log_softmax(-1).topk(5)
        assert found == pytest.approx(dict(zip(ids.tolist(), values.tolist(), strict=True)), abs=1e-4)


def test_a_reply_ends_with_its_stop_token_or_where_the_context_does():
    model = random_model("gpt2", max_position_embeddings=12)
    (whole,) = plain_greedy(model, [[1, 2, 3]], [9])
    engine = exact(model)
    assert engine.generate_ids([[1, 2, 3]], max_new_tokens=10**9) == [whole]
    assert engine.generate_ids([[1, 2, 3]], max_new_tokens=9, stop_ids=[whole[4]]) == [
        whole[: whole.index(whole[4]) + 1]
    ]


def test_a_seed_alone_fixes_the_replies():
    model = random_model()
    model.generation_config.update(do_sample=True, top_k=1)  # must not be inherited
    state = torch.get_rng_state()

    def sample(seed, **options):
        return exact(model, **options).generate_ids([[1, 2]] * 4, max_new_tokens=8, temperature=1.0, seed=seed)

    assert sample(1) == sample(1, batch_size=3) != sample(2)
    assert len({tuple(reply) for reply in sample(1)}) == 4
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("lora", "tied"), [({"trainable_token_indices": [5, 7]}, True), ({"use_dora": True}, False)])
def test_refresh_merges_adapters_and_leaves_the_policy_alone(lora, tied):
    targets = ["q_proj", "v_proj", "o_proj", "up_proj"]
    policy = get_peft_model(random_model(tie_word_embeddings=tied), LoraConfig(r=2, target_modules=targets, **lora))
    engine = exact(policy)
    before = engine.generate_ids(PROMPTS, max_new_tokens=LIMITS)
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, policy.parameters()):
            weight.add_(torch.randn_like(weight), alpha=0.3)
    weights = copy.deepcopy(policy.state_dict())
    assert engine.generate_ids(PROMPTS, max_new_tokens=LIMITS) == before

    engine.refresh()
    with torch.autocast("cpu"):  # a trainer's autocast does not reach inside
        after = engine.generate_ids(PROMPTS, max_new_tokens=LIMITS)
    assert after == plain_greedy(policy) != before
    hidden, model = torch.randn(2, 32), policy.get_base_model()
    torch.testing.assert_close(engine.decoder.logits(hidden), model.lm_head(model.model.norm(hidden)))
    torch.testing.assert_close(policy.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_rounding_spares_logits_that_share_a_large_offset(quantize):
    model = random_model("gpt2")
    with torch.no_grad():
        model.lm_head.weight.sub_(100)
        hidden = torch.randn(3, 32)
        expected = model.lm_head(model.model.norm(hidden))
    decoder = Engine(model, quantize, dtype=torch.bfloat16).decoder
    assert expected.abs().max() > 50
    torch.testing.assert_close(decoder.logits(hidden), expected, atol=0.06, rtol=0)


@pytest.mark.parametrize(("rows", "width"), [(1, 48), (7, 48), (100, 48), (2, 20)])
def test_every_int8_product_is_close_to_the_exact_one(rows, width):
    torch.manual_seed(0)
    linear, x = torch.nn.Linear(width, 13), torch.randn(rows, width)
    linear.weight.data[3] = 0
    projection = Projection.of(linear, precision=Precision(torch.device("cpu"), torch.float32, int8=True))
    assert projection.weight.dtype == torch.int8
    torch.testing.assert_close(projection(x), linear(x), atol=0.03, rtol=0)
    torch.testing.assert_close(projection.multiply_and_sum(x[:1]), linear(x[:1]), atol=0.03, rtol=0)


@pytest.mark.parametrize("family", ["gpt2", "qwen2"])
def test_a_stock_class_gives_the_same_api(family):
    model = stock_model(family, max_position_embeddings=13)  # the longest prompt fills it before the others end
    expected = plain_greedy(model, PROMPTS, [6, *LIMITS[1:]])
    model.generation_config.update(repetition_penalty=5.0)  # must not be inherited
    engine = Engine(model.train(), batch_size=4)
    assert engine.generate_ids(PROMPTS, max_new_tokens=LIMITS) == expected
    assert model.training
    assert model.generation_config.repetition_penalty == 5.0
    with pytest.raises(ValueError, match="int8 needs"):
        Engine(model, "int8")


@pytest.mark.parametrize(
    ("prompts", "fields", "message"),
    [
        ([[1]], {"num_beams": 4, "temprature": 1}, "does not support num_beams, temprature"),
        ([[1]], {"top_p": 0, "temperature": -1}, "temperature is -1.*top_p is 0"),
        ([[1]], {"max_new_tokens": [1, 2]}, "2 entries for 1 prompts"),
        ([[1], []], {}, "prompt 2 has 0 tokens"),
        ([[1] * 1024], {}, "prompt 1 has 1024 tokens"),
        ([[320]], {}, "outside the model's vocabulary"),
    ],
)
def test_bad_requests_are_refused_by_name(prompts, fields, message):
    with pytest.raises(ValueError, match=message):
        exact(random_model()).generate_ids(prompts, **{"max_new_tokens": 3} | fields)
