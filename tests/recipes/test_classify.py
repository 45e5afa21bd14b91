import random

import pytest
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

from inkgpt.recipes.data import load_records
from inkgpt.recipes.training.reward_model import RewardModel
from support.recipes import WORDS, results, run_recipe, save_tiny_model, write_rows
from support.stock_models import stock_model

ENDINGS = {"good": "glad", "no": "生气", "two": "calm"}


def labelled_rows(count, seed):
    draw = random.Random(seed)
    endings = draw.choices([*ENDINGS], k=count)
    return [
        {"text": f"{seed} {n} {draw.choice(WORDS[:4])} {end}", "label": ENDINGS[end]} for n, end in enumerate(endings)
    ]


@pytest.mark.parametrize("use_peft", [False, True])
def test_its_figures_are_those_of_the_stock_pipeline(tiny_base, tmp_path, use_peft):
    held_out = labelled_rows(24, seed=1)
    for row in held_out[:5]:
        row["label"] = "calm"  # so that some are wrong, and the classes uneven
    flags = {"eval_dataset_name": write_rows(tmp_path / "held_out.jsonl", held_out), "eval_strategy": "epoch"}
    data = write_rows(tmp_path / "rows.jsonl", labelled_rows(96, seed=0))
    out = run_recipe(
        "classify", tiny_base, data, tmp_path / "out", learning_rate=1e-2, max_steps=24, use_peft=use_peft, **flags
    )

    said = [answer["label"] for answer in pipeline("text-classification", str(out))([row["text"] for row in held_out])]
    pairs = [(row["label"], label) for row, label in zip(held_out, said, strict=True)]
    f1 = [2 * pairs.count((name, name)) / sum(pair.count(name) for pair in pairs) for name in ENDINGS.values()]
    assert 0.75 < results(out)["eval_accuracy"] == sum(true == label for true, label in pairs) / 24 < 1
    assert results(out)["eval_f1"] == pytest.approx(sum(f1) / 3)
    assert "# Text classifier" in (out / "README.md").read_text(encoding="utf-8")
    glad, angry = RewardModel.load(str(out), labels=["glad"]).score([{"prompt": "0 1 the"}] * 2, [" good", " no"], 99)
    assert glad > 0 > angry


@pytest.mark.parametrize("family", [None, "gpt2"])
def test_the_texts_of_a_pair_stay_apart_after_saving(tmp_path, family):
    base = save_tiny_model(tmp_path / "base", family and stock_model(family))
    (tmp_path / "pairs.csv").write_text("Premise;Hypothesis;Label\none;two;1\nthe;of;0\n")
    out = run_recipe("classify", base, tmp_path / "pairs.csv", tmp_path / "out", max_steps=1)
    tokenizer = AutoTokenizer.from_pretrained(out)
    assert tokenizer.decode(tokenizer.encode("one", "two")) == f"one{tokenizer.eos_token}two"
    assert pipeline("text-classification", str(out))({"text": "one", "text_pair": "two"})["label"] in "01"


def test_a_classifier_can_start_from_one_with_other_classes(tiny_base, tmp_path):
    three = run_recipe("classify", tiny_base, write_rows(tmp_path / "a.jsonl", labelled_rows(9, 0)), tmp_path / "a")
    rows = [
        {"text": text, "label": label} for text, label in (("a", "Yes"), ("b", " ｙｅｓ."), ("c", "Yes"), ("d", "No"))
    ]
    two = run_recipe("classify", three, write_rows(tmp_path / "b.jsonl", rows), tmp_path / "b")
    assert AutoModelForSequenceClassification.from_pretrained(two).config.id2label == {0: "No", 1: "Yes"}


def test_a_classifier_made_from_a_reward_model_reads_the_bare_reply(tiny_base, chat_data, tmp_path):
    reward = run_recipe("reward", tiny_base, chat_data, tmp_path / "reward", max_steps=1)
    out = run_recipe("classify", reward, write_rows(tmp_path / "a.jsonl", labelled_rows(9, 0)), tmp_path / "out")
    judge = RewardModel.load(str(out), labels=["glad"])
    assert judge.tokenizer.decode(judge.encode({"prompt": [{"role": "user", "content": "hello"}]}, "good")) == "good"


def test_text_files_are_labelled_by_their_name_or_their_folder(tmp_path):
    files = {"by_name/good.txt": "a\n\nb\n", "by_name/bad.txt": "c", "by_folder/good/1.txt": "a\nb"}
    for name, text in (files | {"by_folder/bad/1.txt": "c", "table.txt": "text\tlabel\na\t1"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    def read(name):
        return [(row["text"], row["label"]) for row in load_records(tmp_path / name, "labelled")]

    assert read("by_name") == [("c", "bad"), ("a", "good"), ("b", "good")]
    assert read("by_folder") == [("c", "bad"), ("a\nb", "good")]
    assert read("table.txt") == [("a", "1")]


@pytest.mark.parametrize(
    ("label", "message"), [(lambda n: "same", "two labels or more"), (lambda n: n / 7, "too many")]
)
def test_labels_that_are_not_classes_are_refused(tiny_base, tmp_path, label, message):
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": str(n), "label": label(n)} for n in range(30)])
    with pytest.raises(SystemExit, match=message):
        run_recipe("classify", tiny_base, rows, tmp_path / "out")
