"""Checkable rewards, users' functions, classifiers, and their weighted mix."""

import json
from fractions import Fraction

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BertConfig, BertTokenizer, pipeline

from inkgpt.modeling.scoring import compute_class_logits
from inkgpt.recipes.data import load_records
from inkgpt.recipes.training import checkable
from inkgpt.recipes.training.reward_functions import RewardFunction
from inkgpt.recipes.training.reward_model import RewardModel
from inkgpt.recipes.training.reward_trainer import calibration_error
from support.recipes import build_trainer, run_recipe, save_tiny_model, write_rows


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("She pays $1,250.50.", "1250.5"),
        ("3 + 4 = 7\n#### 7\nThat took 2 steps", 7),
        (r"so \boxed{\frac{3}{4}} of 8", "3/4"),
        ("<answer>-12</answer> and 5", -12),
        ("pages 3-5", 5),
        ("答案是－４２。", -42),
        ("共有18个，剩下9个", 9),
        ("1, 2, 3", 3),
        ("about .5", "1/2"),
        ("The answer is 3. No, the answer is 4", 4),
        ("1/0", 0),
        ("1.2505E+03", "1250.5"),
        ("答案是42，因为6乘7", 42),
        ("The answer is 42. I used 6 and 7", 42),
        ("The answer is 6*7 = 42, from 2 steps", 42),
        ("#### Step 1\n6*7 = 42", 42),
    ],
)
def test_the_last_number_of_the_final_answer(text, expected):
    assert checkable.last_number(text) == Fraction(expected)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(-(10**12), 10**12), st.text(), st.sampled_from(["#### {}", "<answer>{:,}</answer>", "答案：{}。"]))
def test_any_marked_number_is_found_after_any_text(number, before, mark):
    assert checkable.last_number(f"{before} x\n{mark.format(number)}") == number


def test_an_answer_key_that_could_be_misread_is_refused():
    unclear = ["1250,5", "1.000.000", "1 000 000", "#DIV/0!", "(3)", "3-", "3万", "1 1/2", "2 million", "none"]
    assert not any(map(checkable.is_one_number, unclear))
    assert all(map(checkable.is_one_number, ["1,250.5", "$18", "3 + 4 = 7\n#### 7", "-3/4", "9个", "5 km"]))


def test_a_function_that_asks_for_answers_is_never_given_empty_ones(tiny_base, tmp_path):
    (tmp_path / "mine.py").write_text("def f(completions, solution): ...")
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "one plus", "ground_truth": "two"}])
    with pytest.raises(SystemExit, match=r"line 1: .*--columns answer=NAME"):
        run_recipe("grpo", tiny_base, data, tmp_path / "out", reward_funcs=f"{tmp_path}/mine.py:f")


def test_exact_ignores_only_what_nobody_means():
    said = ["Paris.", "The answer is “PARIS”", "答案是：北京。", "Paris or Rome", "", "-1", ".5"]
    right = ["paris", "Paris", "北京", "Paris", "Paris", "1", "5"]
    assert checkable.exact(said, right) == [True] * 3 + [False] * 4


def test_format_wants_the_whole_reply_to_match():
    reward = RewardFunction.load("format", checkable.THINK_THEN_ANSWER)
    good = "<think>a\nb</think>\n<answer>1</answer>"
    assert reward(completions=[good, [{"content": f" {good}\n"}], f"{good} more", "1"], prompts=[]) == [1, 1, 0, 0]


def test_questions_come_with_their_answers(tmp_path):
    (tmp_path / "sums.csv").write_text("Question;Answer\n1+6;007\n2+2;\n")
    assert load_records(tmp_path / "sums.csv", "question")["answer"] == ["007", ""]


def test_trls_own_reward_functions_work_by_name():
    reward = RewardFunction.load("trl.rewards.think_format_reward", "")
    assert reward(completions=[[{"content": "<think>x</think>y"}], [{"content": "y"}]], prompts=["a", "b"]) == [1, 0]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def other(): pass", "no such function"),
        ("def f(:", "invalid syntax"),
        ("def f(completions, truth): pass", "needs `truth`"),
        ("def f(completions): return 1.0", "a number for each completion"),
        ("def f(completions): return [float('nan')]", "finite number"),
        ("async def f(**_): return ['1']", "finite number"),
    ],
)
def test_a_faulty_function_is_named(tmp_path, source, message):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(ValueError, match=message):
        RewardFunction.load(f"{tmp_path}/mine.py:f", "")(completions=["a"])


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = BertConfig(vocab_size=320, id2label={0: "sad", 1: "Glad", 2: "calm"}, initializer_range=0.5, **shape)
    folder = save_tiny_model(tmp_path_factory.mktemp("bert"), AutoModelForSequenceClassification.from_config(config))
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "capital", "of", "france", "is", "two", "hello"]
    BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained(folder)
    return folder


def test_a_pair_is_scored_with_berts_segments(bert):
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(bert), AutoTokenizer.from_pretrained(bert)
    pairs = [("the capital", "is two"), ("hello", "of")]
    expected = model(**tokenizer(pairs, padding=True, return_tensors="pt")).logits
    torch.testing.assert_close(compute_class_logits(model, [[tokenizer.encode(*pair)] for pair in pairs]), expected)


def test_a_classifiers_reward_is_the_log_odds_of_its_labels(bert):
    with pytest.raises(ValueError, match=r"sad, Glad, calm.*--reward_label"):
        RewardModel.load(str(bert))
    judge = RewardModel.load(str(bert), labels=["glad", "calm"])
    records = [{"prompt": "the capital"}, {"prompt": [{"role": "user", "content": "hello"}]}]
    scores = torch.tensor(judge.score(records, [" of France is", "two"], 100))
    stock = pipeline("text-classification", str(bert), top_k=None)(["the capital of France is", "two"])
    expected = [sum(label["score"] for label in labels if label["label"] != "sad") for labels in stock]
    assert scores.sigmoid().tolist() == pytest.approx(expected, abs=1e-5)


def test_rewards_are_mixed_by_weight_and_logged_apart(monkeypatch, tiny_base, bert, tmp_path):
    (tmp_path / "mine.py").write_text("def size(completions, answer): return [len(a) for a in answer]")
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "one plus", "answer": "two"}])
    mix = {"reward_funcs": [f"{tmp_path}/mine.py:size", "format"], "reward_weights": [2, -0.5, 10]}
    (tmp_path / "mix.yaml").write_text(json.dumps(mix | {"reward_format": ".*", "reward_label": ["sad"]}))
    flags = {"config": tmp_path / "mix.yaml", "reward_model_name_or_path": bert, "max_completion_length": 3}
    trainer = build_trainer(monkeypatch, "ppo", tiny_base, data, tmp_path / "out", **flags)
    trainer.create_optimizer()
    figures = trainer.learn(trainer.model, [trainer.train_dataset[0]])
    assert (figures["reward_size"], figures["reward_format"]) == (3, 1)
    assert figures["reward"] == pytest.approx(2 * figures["reward_model"] - 1.5 + 10)


def test_a_run_does_not_resume_under_a_changed_function(tiny_base, chat_data, tmp_path):
    flags = {"reward_funcs": f"{tmp_path}/mine.py:f", "max_completion_length": 2}
    (tmp_path / "mine.py").write_text("def f(completions): return [1] * len(completions)")
    run_recipe("ppo", tiny_base, chat_data, tmp_path / "out", max_steps=1, **flags)
    (tmp_path / "mine.py").write_text("def f(completions): return [2] * len(completions)")
    with pytest.raises(SystemExit, match="reward model differs"):
        run_recipe("ppo", tiny_base, chat_data, tmp_path / "out", max_steps=2, **flags)


def test_calibration_error_by_hand():
    three_to_one = torch.tensor(3.0).log()
    assert calibration_error(three_to_one * torch.tensor([1, 1, 1, -1])) == pytest.approx(0, abs=1e-6)
    # Two pairs at 75% with one right, and two at nearly 100% with one right.
    assert calibration_error(torch.tensor([three_to_one, -three_to_one, 20, -20])) == pytest.approx(0.375)
