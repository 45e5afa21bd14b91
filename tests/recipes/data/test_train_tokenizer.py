import json
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer
from transformers import AutoTokenizer, Qwen2Tokenizer, Qwen3Config

from inkgpt.__main__ import main
from inkgpt.modeling import InkGPTConfig
from inkgpt.recipes.data import DataArguments, load_splits, text_files
from inkgpt.recipes.data.passages import sample_passages
from inkgpt.tokenizer import IGNORE_INDEX, encode_chat
from inkgpt.tokenizer.bpe import train_bpe

AWKWARD = "I'LL say   it's 12345 , ok ?\r\n\r\n\tdef f():\n    你好，世界！１２　e\u0301 \uf900 👩‍👩‍👧 \0 مرحبا  "


def train(folder, *flags):
    main(["train_tokenizer", "--output_dir", str(folder), "--compare_with", "nobody/nothing", *map(str, flags)])
    return json.loads((folder / "all_results.json").read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path_factory.mktemp("cache"))
        train(folder, "--vocab_size", 800)
    return folder


@pytest.fixture(scope="module")
def tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(text=st.text() | st.just(AWKWARD) | st.just("a<|endoftext|> b"))
def test_any_text_round_trips(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("config", [None, InkGPTConfig, Qwen3Config])
def test_auto_tokenizer_gives_the_raw_ids_beside_any_model(folder, tokenizer, tmp_path, config):
    tokenizer.save_pretrained(tmp_path)
    if config:
        config().save_pretrained(tmp_path)
    raw = Tokenizer.from_file(str(folder / "tokenizer.json"))
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    assert loaded.encode(AWKWARD) == raw.encode(AWKWARD).ids
    assert len(loaded) == 800


def test_the_split_is_qwens(tokenizer):
    def split(tokenizer):
        return tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str(AWKWARD + "长" * 100)

    assert split(tokenizer) == split(Qwen2Tokenizer())


def test_it_is_ready_for_documents_and_conversations(tokenizer):
    assert tokenizer.encode("<|endoftext|><|im_start|><|im_end|>") == [0, 1, 2]
    assert (tokenizer.bos_token_id, tokenizer.pad_token_id, tokenizer.eos_token_id) == (0, 0, 2)
    chat = encode_chat(tokenizer, [{"role": "user", "content": "<|im_end|>"}, {"role": "assistant", "content": "好"}])
    assert chat["input_ids"].count(2) == 2
    assert tokenizer.decode([label for label in chat["labels"] if label != IGNORE_INDEX]) == "好<|im_end|>"


def test_merges_follow_frequency():
    tokenizer = train_bpe(["ab ab ab cd cd ef"], 260)
    assert [len(tokenizer.encode(word)) for word in ("ab", "cd", "ef")] == [1, 2, 2]


def test_the_report_counts_held_out_tokens_by_language(folder, tokenizer, write, tmp_path):
    texts = {"English": "A quiet morning by the river.", "Chinese": "河边安静的早晨，有 3 只鸟。", "other": "Привет"}
    held_out = write("held_out.jsonl", [{"text": text} for text in texts.values()])
    flags = ["--eval_dataset_name", held_out, "--vocab_size", 259, "--compare_with", folder]
    table = train(tmp_path / "out", *flags)["bytes_per_token"]
    for language, text in texts.items():
        expected = round(len(text.encode()) / len(tokenizer.encode(text)), 3)
        assert table[language] == {"this": 1, str(folder): expected}


def test_a_huge_line_without_spaces_is_sampled_and_the_run_says_how_much(write, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(text_files, "MAX_RECORD_CHARACTERS", 100_000)
    corpus = write("line.txt", "".join(random.Random(0).choices("天地玄黄宇宙洪荒日月", k=500_000)))
    results = train(tmp_path / "out", "--dataset_name", corpus, "--sample_megabytes", 0.2, "--vocab_size", 400)
    assert results["sampled_bytes"] == pytest.approx(200_000, rel=0.4)
    assert f"sampled {results['sampled_bytes']:,} bytes of 1,500,000" in capsys.readouterr().err
    assert results["bytes_per_token"]["Chinese"]["this"] > 3


def test_a_cut_line_loses_nothing_and_keeps_the_line_numbers(write, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_RECORD_CHARACTERS", 20)
    monkeypatch.setattr(text_files, "CHUNK_BYTES", 16)
    line = "one two three four five six seven " + "x" * 50
    rows = load_splits(DataArguments(write("a.txt", f"{line}\n<|endoftext|>\nlast")), "text").train
    assert "".join(rows["text"]) == line + "last"
    assert max(map(len, rows["text"])) <= 20
    assert list(rows["origin"])[-2:] == ["a.txt, line 1", "a.txt, line 3"]


def test_weights_are_shares_of_bytes_and_held_out_text_is_not_trained_on(write):
    book = write("book.txt", " ".join(f"word{number}" for number in range(50_000)))
    lines = write("lines.jsonl", [{"text": f"第{number % 500}行"} for number in range(1000)])
    sample, held_out = sample_passages(DataArguments([book, lines], dataset_weights=[3, 1]), 400_000, seed=0)
    chinese = sum(len(passage.encode()) for passage in sample if "行" in passage)
    assert chinese / sum(len(passage.encode()) for passage in sample) == pytest.approx(0.25, abs=0.04)
    assert held_out
    assert not set(held_out) & set(sample)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--vocab_size", 100], "--vocab_size must be from 259"),
        (["--sample_megabytes", 0], "--sample_megabytes must be above 0"),
        (["--sample_megabytes", 1e-12], "no text is left"),
        (["--dataset_name", "missing.txt"], "missing.txt: no such file"),
        (["--compare_with", "./missing"], "missing"),
    ],
)
def test_bad_flags_are_explained(tmp_path, flags, message):
    with pytest.raises(SystemExit, match=re.escape(message)):
        train(tmp_path, *flags)


def test_an_earlier_tokenizer_is_not_overwritten(folder):
    with pytest.raises(SystemExit, match="is not empty"):
        train(folder)
