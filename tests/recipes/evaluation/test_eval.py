import json
import math
import shutil

import pytest
from huggingface_hub import ModelCard
from transformers import BertConfig, MarianConfig

from inkgpt.recipes.evaluation.arguments import EvalArguments
from inkgpt.recipes.evaluation.estimates import Estimate
from inkgpt.recipes.evaluation.likelihood_tasks import Preference
from inkgpt.recipes.evaluation.results import write_json
from inkgpt.recipes.evaluation.tables import line
from support.recipes import write_rows

HOSTILE = '</td></table><script>document.title="run"</script><img src=x onerror="document.title=1">{{7*7}}&amp;[/b]你好'


def test_one_model_gives_figures_by_task_and_earlier_ones_are_kept(
    run_eval, stock_folder, stock_log_probs, subject, tmp_path
):
    (tmp_path / "a.txt").write_text("你好, France", encoding="utf-8")
    flags = ("--model_name_or_path", stock_folder, "--dataset_name", tmp_path / "a.txt")
    found = run_eval(*flags)
    bits = -sum(stock_log_probs([0, *subject.encode("你好, France")])) / math.log(2)
    assert list(found) == ["perplexity"]
    assert found["perplexity"]["bits_per_byte"] == pytest.approx(bits / 14, rel=1e-5)

    assert run_eval(*flags, "--max_length=2") != found
    assert json.loads((tmp_path / "out" / "earlier-1" / "results.json").read_bytes()) == found


def test_a_run_that_is_cut_short_keeps_its_finished_tasks(run_eval, stock_folder, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Preference, "measure", interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_eval("--model_name_or_path", stock_folder, "--tasks=perplexity,preference", "--max_samples=2")
    assert list(json.loads((tmp_path / "out" / "results.json").read_bytes())) == ["perplexity"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["./missing"], "no folder"),
        (["--tasks", "perplexity", "multiple_choice"], "needs data"),
        (["--tasks", "win_rate"], "two or more models"),
        (["--tasks", "replies", "--judge_model_name_or_path=x"], "only by win_rate"),
        (["--tasks", "perplexity=a.txt", "--dataset_name=b.txt"], "would not be used"),
        (["--tasks", "lambada="], "names no data"),
        (["--tasks", "replies", "--num_fewshot=3"], "--num_fewshot is used only by"),
        (["--tasks", "perplexity", "--typo_rate=0.1"], "--typo_rate is used only by"),
        (["--tasks", "replies", "--prompt_template=Say {prompt}"], "--prompt_template is used only by"),
        (["--stride=0", "--typo_rate=2"], "--stride must.*--typo_rate must"),
    ],
)
def test_mistakes_stop_the_run_before_it_starts(run_eval, stock_folder, tmp_path, flags, message):
    with pytest.raises(SystemExit, match=message):
        run_eval("--model_name_or_path", stock_folder, *flags)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "config", [BertConfig(architectures=["BertForMaskedLM"]), MarianConfig()], ids=["bert", "marian"]
)
def test_a_model_that_does_not_read_left_to_right_is_refused(run_eval, tmp_path, config):
    config.save_pretrained(tmp_path / "model")
    with pytest.raises(SystemExit, match="only left-to-right"):
        run_eval("--model_name_or_path", tmp_path / "model")


def test_models_are_named_by_as_little_of_their_paths_as_differs(tmp_path):
    folders = [tmp_path / run / "sft" for run in "ab"]
    for folder in folders:
        folder.mkdir(parents=True)
    assert list(EvalArguments([*map(str, folders), "owner/model"]).models()) == ["a/sft", "b/sft", "owner/model"]


def test_the_card_gets_figures_and_no_examples(run_eval, stock_folder, tmp_path):
    folder = shutil.copytree(stock_folder, tmp_path / "model")
    (folder / "README.md").write_text("---\nlicense: mit\n---\n\n# 我的模型\n", encoding="utf-8")
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "private words", "completion": "more of them"}])
    flags = ("--model_name_or_path", folder, "--dataset_name", data, "--update_model_card", "--max_new_tokens=2")
    run_eval(*flags, "--tasks", "perplexity", "replies")
    latest = run_eval(*flags, "--max_length=2")["perplexity"]["loss"]

    card = ModelCard.load(folder / "README.md")
    found = [(result.task_name, result.metric_type, result.metric_value) for result in card.data.eval_results]
    assert [value for _, metric, value in found if metric == "loss"] == [pytest.approx(latest, rel=1e-4)]
    assert {task for task, *_ in found} == {"perplexity", "replies"}
    assert (card.data.license, card.text.strip()) == ("mit", "# 我的模型")
    assert "private" not in str(card) and str(tmp_path) not in str(card)


def test_a_figure_is_marked_best_only_beyond_doubt():
    def marks(*bounds, higher_is_better=True):
        row = [Estimate((low + high) / 2, low, high, 10, higher_is_better) for low, high in bounds]
        return [cell.is_best for cell in line("acc", row).cells]

    assert marks((0.1, 0.3), (0.4, 0.6)) == [False, True]
    assert marks((0.1, 0.3), (0.4, 0.6), higher_is_better=False) == [True, False]
    assert marks((0.1, 0.45), (0.4, 0.6)) == marks((0.1, 0.3), (0.4, 0.6), higher_is_better=None) == [False, False]


def test_an_infinite_figure_leaves_the_json_valid(tmp_path):
    write_json(tmp_path / "a.json", {"task": {"perplexity": math.inf}})
    assert json.loads((tmp_path / "a.json").read_bytes()) == {"task": {"perplexity": None}}


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_report_in_a_browser_shows_text_as_text(run_eval, stock_folder, tiny_base, tmp_path, monkeypatch):
    from playwright.sync_api import sync_playwright

    monkeypatch.setattr("inkgpt.recipes.evaluation.subject.Subject.reply", lambda *_: ([HOSTILE], [True]))
    data = write_rows(tmp_path / "<i>.jsonl", [{"prompt": HOSTILE, "completion": "x"}])
    models = ("--model_name_or_path", stock_folder, tiny_base, "--names", HOSTILE, "b")
    found = run_eval(*models, "--tasks", "perplexity", "replies", "--dataset_name", data, "--sentence", HOSTILE)
    assert list(found) == [HOSTILE, "b"]
    report = tmp_path / "out" / "report.html"
    assert str(tmp_path.parent) not in report.read_text(encoding="utf-8")

    offline = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(report.as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [report.as_uri()]
        assert page.title() == f"Evaluation of {HOSTILE}, b"
        assert page.locator("script, i, img:not([src^=data])").count() == 0
        assert page.locator(".replies td").all_text_contents() == [HOSTILE] * 3
        pieces = page.locator(".surprise").first.locator("span").evaluate_all("all => all.map(x => x.firstChild.data)")
        assert "".join(pieces) == HOSTILE
        assert page.locator("#radar .shape").count() == 2
        assert page.locator(".maps svg").count() == 4
        assert f"{found['b']['perplexity']['bits_per_byte']:.3f}" in page.locator(".figures").inner_text()
