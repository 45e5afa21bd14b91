import html
import random
import re
import threading

import pytest
from huggingface_hub import ModelCard, constants, hf_hub_download
from markdown_it import MarkdownIt
from transformers import LlamaConfig, LlamaForSequenceClassification

from inkgpt import modeling
from inkgpt.recipes.publishing import origin, write_model_card
from inkgpt.recipes.publishing.model_card import MODEL_PLACEHOLDER
from inkgpt.tokenizer import ensure_chat_template
from support.hub_server import TOKEN, Repo, running_hub
from support.tokenizers import tiny_tokenizer

SHAPE = {
    "vocab_size": 322,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
CUSTOM_LICENCE = b"---\nlicense: other\nlicense_name: research-only\nlicense_link: LICENSE\n---\n"


@pytest.fixture(autouse=True)
def hub(tmp_path):
    with running_hub(tmp_path) as hub:
        hub.repos["owner/base"] = Repo(False, {"README.md": b"---\nlicense: mit\n---\n", "config.json": b"{}"})
        hub.repos["owner/custom"] = Repo(False, {"README.md": CUSTOM_LICENCE})
        hub.repos["owner/bare"] = Repo(False)
        yield hub


def card_for(folder, base_model="owner/base", **details):
    if not folder.exists():
        folder.mkdir()
        (folder / "config.json").write_text('{"architectures": ["GPT2LMHeadModel"]}')
    defaults = {"recipe": "sft", "data": "", "dataset_ids": [], "settings": {}, "results": {}}
    write_model_card(folder, base_model=str(base_model), **defaults | details)
    card = ModelCard.load(folder / "README.md")
    card.validate()
    return card


def test_origin_licence_and_datasets_carry_down_a_chain(tmp_path):
    card_for(tmp_path / "a", recipe="convert")
    card_for(tmp_path / "b", tmp_path / "a", dataset_ids=["owner/chats", str(tmp_path)])
    card = card_for(tmp_path / "c", tmp_path / "b", recipe="ppo", dataset_ids=["owner/prompts"])
    assert card.data.to_dict() == {
        "base_model": "owner/base",
        "license": "mit",
        "datasets": ["owner/chats", "owner/prompts"],
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["inkgpt", "ppo"],
    }
    assert "a local model that comes from [owner/base]" in card.text
    assert str(tmp_path) not in card.content


def test_a_custom_licence_is_named(tmp_path):
    card = card_for(tmp_path / "a", "owner/custom")
    assert (card.data.license, card.data.license_name, card.data.license_link) == ("other", "research-only", None)
    assert "Licence of the base: research-only" in card.text


@pytest.mark.parametrize(("base", "named"), [("owner/bare", "owner/bare"), ("runs/gone", None), (".", None)])
def test_an_unknown_licence_is_said_plainly(tmp_path, monkeypatch, base, named):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "README.md").write_text("---\n: [broken\n---\n")
    card = card_for(tmp_path / "a", base)
    assert (card.data.base_model, card.data.license) == (named, None)
    assert "Licence of the base: unknown" in card.text
    assert "runs/gone" not in card.content


def test_offline_the_cache_answers_and_a_later_stage_fills_the_gap(tmp_path, monkeypatch):
    def offline_origin():
        with monkeypatch.context() as patch:
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            return origin.find_origin("owner/base")

    hf_hub_download("owner/base", "config.json")
    assert (offline_origin().hub_id, offline_origin().licence) == ("owner/base", {})
    (tmp_path / "README.md").write_text("---\nbase_model: owner/base\ntags: [inkgpt]\n---\n")
    assert card_for(tmp_path / "a", tmp_path).data.license == "mit"
    hf_hub_download("owner/base", "README.md")
    assert offline_origin().licence == {"license": "mit"}


def test_a_hub_that_never_answers_does_not_stall_the_card(hub, monkeypatch):
    released = threading.Event()
    hub.finish_request = lambda *_: released.wait()
    monkeypatch.setattr(origin, "LOOKUP_SECONDS", 0.05)
    assert origin.find_origin("owner/base").licence == {}
    released.set()


def test_settings_and_results_are_listed_without_paths_or_tokens(tmp_path):
    settings = {"learning_rate": 2e-5, "hub_token": "secret", "lora": {"r": 8}, "dir": "/secret/a b/out", "note": TOKEN}
    card = card_for(tmp_path / "a", data="40 rows of ~/secret/对话.csv", settings=settings, results={"loss": 1.2345678})
    for line in ("| learning_rate | 2e-05 |", "| lora.r | 8 |", "| dir | out |", "| loss | 1.2346 |", "of 对话.csv"):
        assert line in card.text
    assert "secret" not in card.content
    assert TOKEN not in card.content


def test_users_text_stays_text(tmp_path):
    pieces = [
        "<script>",
        "![a](b)",
        "|",
        "\n# ",
        "\n---\n",
        "`",
        "```",
        "*",
        "_",
        "a",
        "\\",
        "&amp;",
        "~~",
        "{{ 1 }}",
        "中",
    ]
    rng = random.Random(0)
    texts = ["x" + "".join(rng.choices(pieces, k=6)) + "x" for _ in range(100)]
    card = card_for(tmp_path / "a", data=texts[0], settings={text: text for text in texts})
    page = MarkdownIt().enable(["table", "strikethrough"]).render(card.text)
    cells = [html.unescape(cell) for cell in re.findall("<td>([^<]*)</td>", page)]
    assert cells[::2] == cells[1::2] == [" ".join(text.split()) for text in texts]
    assert "<script" not in page


@pytest.mark.parametrize(
    ("model_class", "recipe", "is_chat", "task"),
    [
        (modeling.InkGPTForCausalLM, "convert", False, "text-generation"),
        (modeling.InkGPTForCausalLM, "sft", True, "text-generation"),
        (modeling.InkGPTForSequenceClassification, "reward", True, "text-classification"),
        (modeling.InkGPTForTokenClassification, "convert", False, "token-classification"),
        (LlamaForSequenceClassification, "export", False, "text-classification"),
    ],
)
def test_the_usage_snippet_runs(tmp_path, capsys, model_class, recipe, is_chat, task):
    folder, tokenizer, is_stock = tmp_path / "a", tiny_tokenizer(), recipe == "export"
    if is_chat:
        ensure_chat_template(tokenizer)
    config = (LlamaConfig if is_stock else modeling.InkGPTConfig)(**SHAPE, num_labels=1, score_offset=-100.0)
    model_class(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    card = card_for(folder, recipe=recipe)
    assert card.data.pipeline_tag == task
    assert ("trust_remote_code" not in card.text, "messages" in card.text) == (is_stock, is_chat)
    capsys.readouterr()
    exec(re.search("```python\n(.*?)```", card.text, re.DOTALL)[1].replace(MODEL_PLACEHOLDER, folder.as_posix()), {})
    printed = capsys.readouterr().out
    assert float(printed) == pytest.approx(100, abs=1) if task == "text-classification" else printed
