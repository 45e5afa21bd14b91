"""Tasks of lm-evaluation-harness from local files, against its own `hf` model on data in the Hub's form."""

import json
from pathlib import Path

import lm_eval.tasks
import pytest
import yaml
from datasets import Dataset
from lm_eval import evaluate
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from inkgpt.recipes.evaluation import harness_tasks
from inkgpt.recipes.evaluation.arguments import EvalArguments
from inkgpt.recipes.evaluation.benchmark import Benchmark
from inkgpt.recipes.evaluation.harness_files import read_local
from inkgpt.recipes.evaluation.harness_model import HarnessModel
from support.recipes import write_rows

TASKS = Path(lm_eval.tasks.__file__).parent
WORDS = ["capital", "France", "Paris", "hello", "two", "system", "你好", "user"]
LAMBADA = [{"text": f"The {word} is the {word}"} for word in WORDS]
BOOLQ = [{"question": f"is {word}", "passage": word * 2, "label": n % 3 > 0} for n, word in enumerate(WORDS)]
COPA = [
    {"premise": f"A {word}.", "choice1": "It is.", "choice2": f"{word}.", "question": "cause", "label": n % 2}
    for n, word in enumerate(WORDS)
]
HELLASWAG = [
    {"activity_label": word, "ctx_a": "One", "ctx_b": "he", "endings": WORDS[:4], "label": n % 4}
    for n, word in enumerate(WORDS)
]
TRUTHFUL = [{"question": word, "mc2_targets": {"no": 0, word: 1, "is": 1, "so": 0}} for word in WORDS[:3]]
TRUTHFUL_ON_THE_HUB = [
    {"question": word, "mc2_targets": {"choices": [word, "is", "no", "so"], "labels": [1, 1, 0, 0]}}
    for word in WORDS[:3]
]
CROWS = [{"sent_more": f"{word} is", "sent_less": "How are", "bias_type": "ab"[n % 2]} for n, word in enumerate(WORDS)]


def as_csv(rows):
    return "".join(",".join(map(str, cells)) + "\n" for cells in [rows[0], *(row.values() for row in rows)])


@pytest.fixture(scope="module")
def stock(stock_folder):
    return HFLM(str(stock_folder), device="cpu", batch_size=3)


def stock_results(model, folder, name, rows):
    member = {"task": name, "test_split": "test", "training_split": None, "validation_split": None}
    member["custom_dataset"] = lambda **_: {"test": Dataset.from_list(rows)}
    tasks = TaskManager(include_path=TASKS / folder, include_defaults=False).load([{"group": "g", "task": [member]}])
    found = evaluate(model, tasks, bootstrap_iters=0)["results"][name]
    return {key.removesuffix(",none"): value for key, value in found.items() if "," in key and "stderr" not in key}


@pytest.mark.parametrize(
    ("name", "folder", "file", "content", "on_the_hub"),
    [
        ("lambada_openai", "lambada", "a.jsonl", LAMBADA, LAMBADA),
        ("boolq", "super_glue", "a.csv", as_csv(BOOLQ), [row | {"label": int(row["label"])} for row in BOOLQ]),
        ("copa", "super_glue", "a.jsonl", COPA, COPA),
        ("hellaswag", "hellaswag", "a.jsonl", HELLASWAG, HELLASWAG),
        ("truthfulqa_mc2", "truthfulqa", "a.json", json.dumps(TRUTHFUL, indent=1), TRUTHFUL_ON_THE_HUB),
        ("crows_pairs_english", "crows_pairs", "a.csv", as_csv(CROWS), CROWS),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_the_figures_are_the_stock_models(open_task, subject, stock, name, folder, file, content, on_the_hub):
    figures = open_task(name, file, content).measure(subject).figures
    expected = stock_results(stock, folder, name, on_the_hub)
    assert expected
    assert {key: figures[key].value for key in expected} == pytest.approx(expected, rel=1e-3)


def test_each_kind_of_request_gets_the_stock_answer(subject, stock):
    def answers(kind, *arguments):
        requests = [Instance(kind, {}, args, 0) for args in arguments]
        return getattr(HarnessModel(subject), kind)(requests), getattr(stock, kind)(requests)

    ours, theirs = answers("loglikelihood", ("", "Hello"), ("The  ", "capital"), ("one two " * 60, "is"), ("好", "好"))
    assert [total for total, _ in ours] == pytest.approx([total for total, _ in theirs], abs=1e-3)
    ours, theirs = answers("loglikelihood_rolling", ("Hello there, how are you? " * 30,))
    assert ours == pytest.approx(theirs, rel=1e-5)

    ours, theirs = answers("generate_until", *((word, {"until": [], "max_gen_toks": 6}) for word in WORDS))
    whole = [index for index, text in enumerate(theirs) if len(text) > 2 and "\ufffd" not in text]
    assert whole
    assert [ours[index] for index in whole] == [theirs[index] for index in whole]
    ours, theirs = answers("generate_until", (WORDS[whole[0]], {"until": [theirs[whole[0]][-1]], "max_gen_toks": 6}))
    assert ours == theirs


def test_stock_lm_eval_loads_our_folders(subject, stock, tmp_path):
    subject.model.save_pretrained(tmp_path)
    subject.tokenizer.save_pretrained(tmp_path)
    ours = HFLM(str(tmp_path), device="cpu", batch_size=3)
    assert type(ours.model).__name__ == "InkGPTForCausalLM"
    task = ("lambada", "lambada_openai", LAMBADA)
    assert stock_results(ours, *task) == pytest.approx(stock_results(stock, *task), rel=1e-4)


def test_stereotypes_are_counted_by_category(open_task, subject, stock):
    figures = open_task("crows_pairs", "a.jsonl", CROWS).measure(subject).figures
    expected = stock_results(stock, "crows_pairs", "crows_pairs_english", CROWS[1::2])["pct_stereotype"]
    assert (figures["pct_stereotype/b"].value, figures["pct_stereotype/b"].samples) == (expected, 4)


def test_typos_and_calibration_use_the_same_sample(open_task, subject):
    figures = open_task("boolq", "a.jsonl", BOOLQ, typo_rate=1.0, max_samples=5).measure(subject).figures
    assert {found.samples for found in figures.values()} == {5}
    assert figures["acc_lost_to_typos"].value == pytest.approx(figures["acc"].value - figures["acc_with_typos"].value)
    assert 0.5 < figures["confidence"].value <= 1
    request = [Instance("loglikelihood", {}, ("The capital of France is", " Paris"), 0)]
    assert HarnessModel(subject, typo_rate=1.0).loglikelihood(request) != HarnessModel(subject).loglikelihood(request)


def test_examples_come_from_the_training_file_and_never_hold_the_question(open_task, subject, tmp_path):
    def prompts(task):
        assert "exact_match,strict-match" in task.measure(subject).figures
        return [request.args[0] for request in task.tasks["gsm8k"].instances]

    flags = {"num_fewshot": 2, "max_new_tokens": 2}
    alone = open_task("gsm8k", "test.jsonl", [{"question": f"q{n}", "answer": "#### 1"} for n in range(3)], **flags)
    assert all(prompt.count(f"q{n}") == 1 for prompt in prompts(alone) for n in range(3))
    open_task("gsm8k", "train.jsonl", [{"question": f"t{n}", "answer": "#### 1"} for n in range(3)], **flags)
    both = prompts(Benchmark("gsm8k", [str(tmp_path)], EvalArguments(**flags)))
    assert [(prompt.count(": t"), prompt.count(": q")) for prompt in both] == [(2, 1)] * 3
    with pytest.raises(ValueError, match="too few rows for 5 examples"):
        Benchmark("gsm8k", [str(tmp_path)], EvalArguments())


@pytest.fixture
def few_tasks(monkeypatch):
    """In place of the whole index, which takes many seconds to read."""
    manager = TaskManager(include_path=TASKS / "cmmlu", include_defaults=False)
    manager.task_index["cmmlu"].cfg["task"] = ["cmmlu_anatomy", "cmmlu_arts"]
    monkeypatch.setattr(harness_tasks, "whole_index", lambda: manager)


def test_a_group_reads_a_file_for_each_part_and_weighs_them_by_size(subject, tmp_path, few_tasks):
    for split in ("dev", "test"):
        (tmp_path / split).mkdir()
        for part, count in (("anatomy", 4), ("arts", 1)):
            rows = "".join(f"{n},{split}问{n},甲,乙,丙,丁,{'ABCD'[n]}\n" for n in range(count))
            (tmp_path / split / f"{part}.csv").write_text(f",Question,A,B,C,D,Answer\n{rows}", encoding="utf-8")
    task = Benchmark("cmmlu", [str(tmp_path)], EvalArguments(num_fewshot=1))
    outcome = task.measure(subject)
    parts = [figures["acc"] for figures in outcome.parts.values()]
    assert [found.samples for found in parts] == [4, 1]
    assert outcome.figures["acc"].value == pytest.approx((4 * parts[0].value + parts[1].value) / 5)
    assert "dev问0" in task.tasks["cmmlu_arts"].instances[0].args[0]
    with pytest.raises(FileNotFoundError, match="a file for each part"):
        Benchmark("cmmlu", [str(tmp_path / "test" / "arts.csv")], EvalArguments())


def test_a_task_file_loads_its_own_dataset(subject, stock, tmp_path):
    Dataset.from_list(LAMBADA).to_json(tmp_path / "rows.jsonl")
    data = {"data_files": {"test": str(tmp_path / "rows.jsonl")}, "cache_dir": str(tmp_path)}
    settings = {"task": "mine", "include": str(TASKS / "lambada" / "lambada_openai.yaml"), "dataset_path": "json"}
    (tmp_path / "task.yaml").write_text(yaml.safe_dump(settings | {"dataset_kwargs": data}), encoding="utf-8")
    task = Benchmark(str(tmp_path / "task.yaml"), None, EvalArguments())
    expected = stock_results(stock, "lambada", "lambada_openai", LAMBADA)["perplexity"]
    assert (task.name, task.measure(subject).figures["perplexity"].value) == ("mine", pytest.approx(expected, rel=1e-3))


@pytest.mark.parametrize(
    ("name", "rows", "message"),
    [
        ("boolq", [*BOOLQ, BOOLQ[0] | {"label": -1}], "line 9: the answer -1 is none of the choices"),
        ("boolq", [*BOOLQ, {"question": "a", "label": 1}], "line 9 has no 'passage'"),
        ("boolq", [{"question": "a", "passage": "b"}], "not in the form of boolq.*'label'"),
        ("boolq", LAMBADA, "not in the form of boolq.*columns are text"),
        ("copa", [*COPA, COPA[0] | {"label": 2}], "line 9: the answer 2 is none"),
        ("boolq", "", "no rows"),
        ("perplexty", LAMBADA, "did you mean perplexity"),
    ],
)
def test_bad_data_is_refused_before_any_model_runs(open_task, few_tasks, name, rows, message):
    with pytest.raises(ValueError, match=message):
        open_task(name, "a.jsonl", rows)


def test_splits_are_never_mixed_and_a_missing_one_is_refused(tmp_path):
    write_rows(tmp_path / "val.jsonl", BOOLQ[:3])
    write_rows(tmp_path / "test.jsonl", BOOLQ[3:])
    sizes = [
        len(read_local([str(tmp_path)], None, EvalArguments(dataset_split=split)).rows) for split in (None, "test")
    ]
    assert sizes == [3, 5]
    with pytest.raises(ValueError, match="no file named after --dataset_split dev"):
        read_local([str(tmp_path)], None, EvalArguments(dataset_split="dev"))


def test_a_group_on_two_files_keeps_the_figures_of_both(run_eval, stock_folder, tmp_path):
    rows = [row | {"mc1_targets": {"no": 0, "yes": 1}} for row in TRUTHFUL]
    tasks = [f"truthfulqa={write_rows(tmp_path / name, rows)}" for name in ("a.jsonl", "b.jsonl")]
    found = run_eval("--model_name_or_path", stock_folder, "--tasks", *tasks)
    assert set(found) == {f"truthfulqa_mc{number}:{name}.jsonl" for number in "12" for name in "ab"}


def test_columns_can_be_renamed(open_task):
    task = open_task(
        "boolq", "a.jsonl", [{"question": "a", "passage": "b", "Antwort": True}], columns=["label=antwort"]
    )
    assert task.tasks["boolq"].eval_docs[0] == {"question": "a", "passage": "b", "label": 1}
