import csv
import itertools
import json

import pytest
import sacrebleu
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from inkgpt.__main__ import main
from inkgpt.recipes.classics import translator
from inkgpt.recipes.classics.parallel_text import read_pairs, split_pairs

NUMBERS = {"one": "一", "two": "二", "three": "三"}


def test_it_learns_to_translate_unseen_sentences_and_stock_classes_give_its_bleu(tmp_path, monkeypatch):
    monkeypatch.setattr(translator, "MOST_EPOCHS", 40)
    pairs = [(" ".join(words), "".join(map(NUMBERS.get, words))) for words in itertools.product(NUMBERS, repeat=4)]
    pairs = [(source, "，".join(target)) for source, target in pairs]
    (tmp_path / "pairs.tsv").write_text("".join(f"{a}\t{b}\tcredit\n" for a, b in pairs), encoding="utf-8")
    flags = ["--models=translator", f"--parallel_file={tmp_path / 'pairs.tsv'}", "--depth=1", "--max_minutes=60"]
    main(["baselines", *flags, f"--output_dir={tmp_path / 'out'}"])

    found, folder = json.loads((tmp_path / "out/results.json").read_bytes())["translator"], tmp_path / "out/translator"
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    held_out = split_pairs(pairs)[1]
    outputs = [model.generate(**tokenizer(source, return_tensors="pt"))[0] for source in held_out]
    texts = tokenizer.batch_decode(outputs, skip_special_tokens=True)
    bleu = sacrebleu.corpus_bleu(texts, [[targets[0] for targets in held_out.values()]], tokenize="zh").score
    assert found["bleu"]["value"] == pytest.approx(bleu) and bleu > 80
    assert found["pairs"] + found["bleu"]["samples"] == 81
    assert tokenizer("<|endoftext|><|pad|>")["input_ids"].count(tokenizer.eos_token_id) == 1


def test_a_finished_translator_is_kept_and_never_replaced_by_another(tmp_path, monkeypatch):
    monkeypatch.setattr(translator, "MOST_EPOCHS", 1)
    monkeypatch.setattr(translator, "MAX_TOKENS", 8)

    def weights_written(word, minutes):
        (file := tmp_path / "pairs.tsv").write_text("".join(f"a {n}\t{word} {n}\n" for n in range(10)))
        flags = [f"--parallel_file={file}", f"--max_minutes={minutes}", f"--output_dir={tmp_path / 'out'}"]
        main(["baselines", "--models=translator", "--depth=1", *flags])
        return (tmp_path / "out/translator/model.safetensors").stat().st_mtime_ns

    assert weights_written("b", 2) == weights_written("b", 1) != weights_written("b", 3)
    with pytest.raises(SystemExit, match="a model of other pairs"):
        weights_written("c", 3)


def test_no_sentence_is_on_both_sides_and_all_of_a_sources_translations_count():
    pairs = [(str(number), f"{number // 2}{ending}") for number in range(30) for ending in "ab"]
    train, held_out = split_pairs(pairs)
    assert [*map(len, held_out.values())] == [2] * 3 and 48 <= len(train) < 54
    assert not held_out.keys() & {source for source, _ in train}
    assert not {targets[0] for targets in held_out.values()} & {target for _, target in train}


SENTENCES = st.text('a 好,"', min_size=1, max_size=8).map(lambda text: f"{text}.".strip())


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.tuples(SENTENCES, SENTENCES), min_size=1, max_size=4))
def test_typed_and_spreadsheet_files_give_the_same_pairs(tmp_path_factory, pairs):
    typed, saved = (tmp_path_factory.getbasetemp() / name for name in ("typed.tsv", "saved.txt"))
    typed.write_text("".join(f"{source}\t{target}\n\n" for source, target in pairs), encoding="utf-8")
    with saved.open("w", encoding="utf-16", newline="") as file:
        csv.writer(file, csv.excel_tab, quoting=csv.QUOTE_ALL).writerows(pairs)
    assert read_pairs(str(typed), None, "utf-8") == read_pairs(str(saved), None, "utf-8") == pairs


def test_named_columns_and_faults(tmp_path):
    (table := tmp_path / "pairs.csv").write_text('en,zh\n"Hi, you",你好\n', encoding="utf-8")
    (broken := tmp_path / "pairs.tsv").write_text("a\tb\nc d\n")
    assert read_pairs(str(table), ["zh", "en"], "utf-8") == [("你好", "Hi, you")]
    faults = [
        (table, None, "name its two columns"),
        (table, ["en", "fr"], r"en fr.*'zh'\)\.$"),
        (broken, None, "line 2"),
    ]
    for path, columns, message in faults:
        with pytest.raises(ValueError, match=message):
            read_pairs(str(path), columns, "utf-8")
