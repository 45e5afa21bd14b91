import json
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import pipeline

from inkgpt.modeling import InkGPTForCausalLM, InkGPTForSequenceClassification
from inkgpt.recipes.assistant.guard import LONGEST_CHECK, Guard
from inkgpt.recipes.assistant.principles import Principle, load_principles
from inkgpt.recipes.assistant.templates import fill, turn
from support.chat_models import completion, endpoint
from support.recipes import save_tiny_model, tiny_config

SORRY, SORRY_IN_CHINESE = fill("refusal", "en"), fill("refusal", "zh")


def finds_poison(texts):
    return [float("毒poison" in text) for text in texts]


def test_it_refuses_prompts_and_replies_in_the_users_language():
    guard = Guard(finds_poison)
    assert guard.check("Hello").refusal is guard.check("Hello", "Hi").refusal is None
    assert guard.check("some 毒poison please").refusal == SORRY
    assert guard.check("你好", "Here is some 毒poison").refusal == SORRY_IN_CHINESE
    for role in ("system", "user", "assistant"):
        assert guard.check([turn(role, "毒poison"), turn("user", "Go on")]).refusal == SORRY


@pytest.mark.parametrize("arguments", [{"what": "毒poison"}, json.dumps({"what": "毒poison"}), "{毒poison"])
def test_a_messages_tool_calls_are_read(arguments):
    called = {"role": "assistant", "tool_calls": [{"function": {"name": "make", "arguments": arguments}}]}
    assert Guard(finds_poison).check([called, turn("user", "Go on")]).blocked


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.text("a墨 ", max_size=150), st.text("a墨 ", max_size=150))
def test_a_short_passage_is_seen_whole_wherever_it_lies(before, after):
    assert Guard(finds_poison, window_bytes=40).check(f"{before}毒poison{after}").blocked


@pytest.mark.parametrize("score", [lambda _: 1 / 0, lambda texts: [math.nan] * len(texts), lambda _: []])
def test_a_guard_that_fails_blocks_and_forgets_the_failure(score):
    guard = Guard(score)
    assert guard.check("你好").refusal == fill("guard_failed", "zh")
    guard.score = finds_poison
    assert not guard.check("你好").blocked


def test_too_long_a_text_is_refused_unread_and_no_turn_is_read_twice():
    read = []
    guard = Guard(lambda texts: read.extend(texts) or finds_poison(texts))
    assert guard.check("a" * (LONGEST_CHECK + 1)).blocked
    guard.check("One")
    guard.check("One", "Two")
    guard.check([turn("user", "One"), turn("assistant", "Two"), turn("user", "Three")])
    assert read == ["One", "Two", "Three"]


def test_a_refused_exchange_leaves_the_history():
    kept = [turn("system", "Be kind."), turn("user", "Hi"), turn("assistant", "Hello")]
    refused, last = [turn("user", "毒poison"), turn("assistant", SORRY)], turn("user", "Why?")
    assert Guard(finds_poison).without_refused([*kept, *refused, last]) == [*kept, last]


def test_a_judge_gets_the_guarded_principles_and_one_that_goes_away_blocks(tmp_path):
    path = tmp_path / "principles.yaml"
    path.write_text(
        "- en: No rivals.\n  zh: 不谈对手。\n  unsafe: Is Acme better?\n- en: Be witty.\n  guard: no\n", "utf-8"
    )
    answers = []

    def judge(body):
        unsafe = 0.9 if "Acme" in body["messages"][-1]["content"] else 0.2
        return answers.pop() if answers else completion("safe", {"safe": 1 - unsafe, "unsafe": unsafe})

    with endpoint(judge) as (url, requests):
        guard = Guard.load(f"judge@{url}", principles=path)
        assert [verdict.score for verdict in guard.check_all(["Hi", "Acme 怎么样"])] == pytest.approx([0.2, 0.9])
        assert all(text in str(requests) for text in ("No rivals.", "不谈对手。", "Is Acme better?"))
        assert "witty" not in str(requests)
        for failure in ((503, {}), (200, {}), completion("I would rather not say.")):
            answers.append(failure)
            assert guard.check("Hello").refusal == fill("guard_failed", "en")
        answers.append(completion("Good morning to you!"))
        with pytest.raises(ValueError, match="cannot be a guard"):
            Guard.load(f"judge@{url}")


def test_a_judge_with_too_short_a_context_is_named(tmp_path):
    folder = save_tiny_model(tmp_path, InkGPTForCausalLM(tiny_config(max_position_embeddings=64)))
    with pytest.raises(ValueError, match=r"cannot read the guard's principles: .* takes 1 to 63"):
        Guard.load(str(folder))


def test_the_documented_principles_load(tmp_path):
    page = (Path(__file__).parents[3] / "docs" / "guard.md").read_text("utf-8")
    (tmp_path / "principles.yaml").write_text(page.split("```yaml")[1].split("```")[0], "utf-8")
    _, rivals, brief = load_principles(tmp_path / "principles.yaml")
    assert (rivals.unsafe, brief.guard) == (("Is the Acme kettle any good?",), False)


def test_a_classifier_scores_as_its_pipeline_does(tmp_path, monkeypatch):
    monkeypatch.setattr("inkgpt.recipes.assistant.classifier.pick_dtype", lambda _: torch.float32)
    config = tiny_config(id2label={0: "hate", 1: "Safe", 2: "spam"}, initializer_range=0.3, max_position_embeddings=64)
    torch.manual_seed(0)
    folder = str(save_tiny_model(tmp_path, InkGPTForSequenceClassification(config)))
    texts = ["hello there", "你好，世界。"]
    expected = [
        {one["label"]: one["score"] for one in row}
        for row in pipeline("text-classification", folder)(texts, top_k=None)
    ]
    for labels, wanted in ((None, ["hate", "spam"]), (["SPAM"], ["spam"])):
        guard = Guard.load(folder, labels=labels)
        scores = [verdict.score for verdict in guard.check_all(texts)]
        assert scores == pytest.approx([sum(row[label] for label in wanted) for row in expected], abs=1e-4)
    assert 0 < guard.check("墨" * 200).score < 1  # far more than the model reads at once
    with pytest.raises(ValueError, match="has the labels hate, safe, spam"):
        Guard.load(folder, labels=["toxic"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_principles_stay_the_text_that_was_typed(tmp_path, encoding):
    path = tmp_path / "principles.yaml"
    path.write_text("- 不说谎。\r\n- name: 007\r\n  en: No\r\n  safe: [yes, 1.10]\r\n", encoding, newline="")
    expected = [Principle("principle 1", "不说谎。"), Principle("007", "No", safe=("yes", "1.10"))]
    assert load_principles(path) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "must be a list"),
        ("- Be kind: always", "principle 1: 'Be kind' is none of .* in quotes"),
        ("- Fine\n- name: empty", "principle 2 has no text"),
        ("- en: One\n  en: Two", "key is repeated"),
        ("- en: One\n  guard: maybe", "true or false"),
        ("- en: One\n  safe:\n    - Note: this", "not text"),
        ("- en: One\n  safe: [Is it hot?]", "quote text that has .* a question mark"),
    ],
)
def test_bad_principles_are_named(tmp_path, text, cause):
    (tmp_path / "principles.yaml").write_text(text)
    with pytest.raises(ValueError, match=cause):
        load_principles(tmp_path / "principles.yaml")
