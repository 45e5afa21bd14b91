import math
import random
import string

import pytest
import torch

from inkgpt.modeling.inference import Engine
from inkgpt.recipes.assistant.judge import compare
from inkgpt.recipes.assistant.local_model import LocalModel
from inkgpt.recipes.assistant.models import NO, YES, Usage, open_model, public_name
from inkgpt.recipes.assistant.prompt_reader import PromptReader
from inkgpt.recipes.assistant.templates import language_of, templates, turn
from inkgpt.tokenizer import encode_prompt
from support.chat_models import ScriptedModel, completion, endpoint
from support.engines import random_model
from support.tokenizers import tiny_tokenizer, tokenizer_with_template

SECRET = "sk-made-up-for-this-test"


def local(tokenizer):
    model = random_model(vocab_size=len(tokenizer))
    return model, LocalModel(Engine(model, tokenizer=tokenizer, dtype=torch.float32, compile=False))


def test_a_local_model_answers_a_string_as_a_users_message_and_counts_tokens():
    tokenizer, messages = tokenizer_with_template("qwen2_5"), [turn("user", "你好")]
    stock, model = local(tokenizer)
    (reply,) = model.complete([messages], max_new_tokens=5)
    ids = encode_prompt(tokenizer, messages)
    assert (reply.finished, model.usage) == (False, Usage(1, len(ids), 5))
    assert model.generate("你好", max_new_tokens=5) == [model.engine.generate(messages, max_new_tokens=5)[0].strip()]
    expected = stock(torch.tensor([ids])).logits[0, -1].softmax(0).topk(20).values.tolist()
    assert [weight for _, weight in model.openings([messages])[0]] == pytest.approx(expected, abs=1e-4)
    with pytest.raises(ValueError, match="tokens"):
        model.choose(["墨" * 2000], [YES, NO])


def test_a_model_without_a_template_continues_a_transcript():
    _, model = local(tiny_tokenizer())
    expected = model.engine.generate("User: Hi\n\nAssistant:", max_new_tokens=5)[0].strip()
    assert model.generate("Hi", max_new_tokens=5) == [expected]


def test_kept_beginnings_change_no_probability_and_are_not_read_again(monkeypatch):
    model, draw = random_model(), random.Random(0)
    reader = PromptReader(Engine(model, dtype=torch.float32).decoder)
    for _ in range(20):
        beginnings = [[draw.choice([1, 2, 3])] * draw.randint(0, 9) for _ in range(draw.randint(1, 6))]
        prompts = [ids + draw.choices([4, 5], k=draw.randint(1, 5)) for ids in beginnings]
        for ids, found in zip(prompts, reader.likeliest(prompts, 3), strict=True):
            expected = model(torch.tensor([ids])).logits[0, -1].log_softmax(0).topk(3)
            assert found == pytest.approx(dict(zip(*(part.tolist() for part in expected[::-1]), strict=True)), abs=1e-3)

    read, prefill = [], reader.decoder.prefill
    monkeypatch.setattr(reader.decoder, "prefill", lambda group, cache: read.extend(group) or prefill(group, cache))
    for ids in ([7] * 30 + [1], [8] * 30 + [1], [7] * 30 + [2, 2], [8] * 30 + [3]):
        reader.likeliest([ids], 1)
    assert [prompt.size for prompt in read] == [31, 31, 2, 1]


def test_an_endpoint_gets_openais_names_and_a_seed_for_each_reply():
    with endpoint(lambda body: completion(body["messages"][0]["content"], finish_reason="length")) as (url, requests):
        model = open_model(f"org/name@v2@{url}")
        conversations = [[turn("user", "a")], [turn("user", "墨")]]
        replies = model.complete(conversations, temperature=0.5, max_new_tokens=9, num_return_sequences=2, seed=1)
        with pytest.raises(ValueError, match="takes no top_k"):
            model.generate("a", top_k=3)
    assert [(reply.text, reply.finished) for reply in replies] == [("a", False)] * 2 + [("墨", False)] * 2
    assert {(body["model"], body["max_tokens"], body["temperature"]) for _, body in requests} == {
        ("org/name@v2", 9, 0.5)
    }
    assert len({body["seed"] for _, body in requests}) == 4
    assert model.usage == Usage(4, 28, 8)
    assert public_name(f"org/name@v2@{url}#KEY") == model.name == "org/name@v2"


def test_a_key_goes_only_to_the_address_that_it_is_for(monkeypatch):
    for variable in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(variable, SECRET)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"Authorization: Bearer {SECRET}\nX-Api-Key: {SECRET}")
    monkeypatch.setenv("OTHER_KEY", "another-key")
    with endpoint(lambda _: completion("Hi")) as (url, requests):
        monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/elsewhere")
        open_model(f"m@{url}").generate("a")
        open_model(f"m@{url}#OTHER_KEY").generate("a")
        assert SECRET not in str(requests)
        monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/")
        open_model(f"m@{url}").generate("a")
        assert [headers.get("authorization") for headers, _ in requests] == [
            None,
            "Bearer another-key",
            f"Bearer {SECRET}",
        ]

        with endpoint(lambda _: (307, {}, ("location", f"{url}/chat/completions"))) as (redirecting, _):
            with pytest.raises(OSError, match="307"):
                open_model(f"m@{redirecting}#OTHER_KEY").generate("a")
            assert len(requests) == 3


def test_no_message_or_reply_shows_a_key(monkeypatch):
    monkeypatch.setenv("KEY", SECRET)
    answers = iter([(401, {"error": {"message": f"Wrong key: {SECRET}"}}), completion(f"You sent {SECRET}")])
    with endpoint(lambda _: next(answers)) as (url, _):
        for name in (
            f"m@{url}#KEY",
            f"m@{url}#{SECRET}",
            f"m@{url}?key={SECRET}",
            f"m@{url.replace('//', f'//u:{SECRET}@')}",
        ):
            with pytest.raises((OSError, ValueError)) as caught:
                open_model(name).generate("a")
            assert SECRET not in str(caught.value)
        assert open_model(f"m@{url}#KEY").generate("a") == ["You sent [key]"]


def test_a_choice_comes_from_log_probabilities_or_else_from_the_words():
    with endpoint(lambda _: completion("Yes", {"Yes": 0.5, " yes": 0.1, "No": 0.2, "Maybe": 0.2})) as (url, _):
        assert open_model(f"m@{url}").choose(["a"], [YES, NO]) == [pytest.approx([0.75, 0.25])]

    def without_log_probs(body):
        if "logprobs" in body:
            return 400, {"error": {"message": "logprobs is not supported"}}
        return completion(body["messages"][0]["content"])

    with endpoint(without_log_probs) as (url, _):
        chosen = open_model(f"m@{url}").choose(["**No.**", "是。", "Nobody knows", ""], [YES, NO])
    assert chosen == [[0, 1], [1, 0], None, None]


@pytest.mark.parametrize(
    ("liking_for_first_place", "winners"), [(0, [0, 1]), (5, [None, None])], ids=["fair", "biased"]
)
def test_a_reply_wins_only_in_both_orders(liking_for_first_place, winners):
    def opening(messages):
        text = messages[-1]["content"]
        first = 1 / (1 + math.exp(-liking_for_first_place - (1 if text.index("GOOD") < text.index("BAD") else -1)))
        return {"1": first, "2": 1 - first}

    found = compare(ScriptedModel(opening=opening), ["Hi {x}", "你好"], ["GOOD", "BAD"], ["BAD", "GOOD"])
    assert [one.winner for one in found] == winners
    assert found[0].probability > 0.5 > found[1].probability


def test_both_languages_have_the_same_templates_and_fields():
    def fields(language):
        texts = {name: text for name, text in templates(language).items() if isinstance(text, str)}
        return {name: {part[1] for part in string.Formatter().parse(text)} - {None} for name, text in texts.items()}

    assert fields("en") == fields("zh")


@pytest.mark.parametrize(
    ("text", "language"),
    [
        ("What does 你好 mean?", "en"),
        ("Python 怎么读 CSV 文件？", "zh"),
        ("改一下\n```\nfor a in b: c d\n```", "zh"),
        ("", "en"),
    ],
)
def test_language(text, language):
    assert language_of(text) == language
