import base64
import json
import random
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inkgpt.__main__ import main
from inkgpt.recipes.data import load_records
from inkgpt.recipes.data.corpus.cleaning import clean
from inkgpt.recipes.data.corpus.duplicates import signature
from inkgpt.recipes.data.corpus.words import words_of

VOCABULARY = {
    "en": [f"{a}{b}{c}{d} " for a in "bdgklmnprst" for b in "aeiou" for c in "lmnrst" for d in "aeiou"],
    "zh": [chr(code) for code in range(0x4E00, 0x5600)],
}
PROSE = [
    "The ferry left at 6:40, and by noon (see https://example.org/tides) the fog had lifted from the harbour.",
    "这条铁路全长1,318公里，于2011年6月30日通车，共设24个车站，最高时速为350公里（约217英里）。",
    "春风过小桥，\n细雨落青瓦。\n远山藏旧寺，\n近水绕人家。\n"
    + "日暮炊烟起，\n牛羊下浅沙。\n归人停短棹，\n灯火照芦花。",
    "def area(radius):\n    if radius < 0:\n        raise ValueError(radius)\n    return math.pi * radius ** 2",
    "आज सुबह नदी के किनारे बहुत शांति थी और बच्चे पेड़ के नीचे खेल रहे थे।",
    "เช้านี้ริมแม่น้ำเงียบสงบมากและเด็กกำลังเล่นอยู่ใต้ต้นไม้",
]
JUNK = [
    ("too_short", "Page not found"),
    ("too_short", "页面不存在"),
    ("too_short", "\u200b\x07"),
    ("garbled", "今天的新闻锟斤拷锟斤拷锟斤拷锟斤拷请稍后再试"),
    ("garbled", PROSE[1].encode().decode("cp1252", "replace")),
    ("markup", '<div class="nav"><a href="/home">Home page</a><a href="/about">关于我们</a></div>'),
    ("few_letters", "total " + " | ".join(str(number * 7919) for number in range(40))),
    ("long_words", base64.b64encode(random.Random(0).randbytes(3000)).decode()),
    ("menu", "Home\nAbout us\nProducts\nContact\nSign in\nCart\nHelp\nPrivacy policy\nCareers"),
    ("menu", "首页\n关于我们\n产品中心\n联系我们\n登录\n注册\n购物车\n网站地图"),
    ("repetitive", "buy cheap watches online today " * 20),
    ("repetitive", "欢迎光临本站，优惠多多。" * 20),
]


def words(language, count, seed):
    return random.Random(f"{language}{seed}").choices(VOCABULARY[language], k=count)


def document(language, count, seed):
    return "".join(words(language, count, seed)).strip()


@pytest.fixture
def prepare(tmp_path, write):
    """Run the command on lists of documents. Gives the documents written, and the results."""

    def prepare(*sources, flags=(), output="out"):
        names = [write(f"{index}.jsonl", [{"text": text} for text in texts]) for index, texts in enumerate(sources)]
        flags = [*(["--dataset_name", *names] if names else []), "--output_dir", tmp_path / output, *flags]
        main(["prepare_corpus", *map(str, flags)])
        results = json.loads((tmp_path / output / "all_results.json").read_text(encoding="utf-8"))
        return list(load_records(tmp_path / output, "text")["text"]), results

    return prepare


def test_without_data_it_uses_the_samples_and_says_so(prepare, capsys):
    written, results = prepare()
    assert len(written) == results["written"]["documents"] > 130
    assert "bundled samples" in capsys.readouterr().err


def test_the_written_folder_is_read_without_a_word_about_its_reports(prepare, tmp_path, caplog):
    prepare()
    load_records(tmp_path / "out", "text")
    assert "files that are not text data" not in caplog.text
    (tmp_path / "out" / "more.pdf").touch()
    load_records(tmp_path / "out", "text")
    assert "Left out 1 files that are not text data: more.pdf" in caplog.text


def test_cleaning_keeps_what_a_reader_sees():
    raw = "\ufeff\n　　他說：「好！」\u200b  \r\n\x1b[31m    cafe\u0301\x07\r\r\r\r\r👩‍👧 soft\xadware\n"
    assert clean(raw) == "　　他說：「好！」\n    café\n\n\n👩‍👧 software"


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.text("abAB12 \n.，天地", max_size=30))
def test_words_agree_with_a_regular_expression(text):
    matches, found = list(re.finditer(r"[a-zA-Z\d]+|[天地]", text)), words_of(text)
    spellings = [match[0].lower() for match in matches]
    assert found.starts.tolist() == [match.start() for match in matches]
    assert len(set(zip(spellings, found.hashes, strict=True))) == len(set(spellings)) == len(set(found.hashes))


@pytest.mark.parametrize("language", VOCABULARY)
def test_signatures_estimate_the_share_of_common_phrases(language):
    estimates = []
    for seed in range(30):  # 3,000 of 5,000 phrases are common
        text = words(language, 5002, seed)
        first, second = (signature(words_of("".join(part))) for part in (text[:4002], text[1000:]))
        estimates.append(np.mean(first == second))
    assert np.mean(estimates) == pytest.approx(0.6, abs=0.025)
    assert np.std(estimates) < 1.5 * (0.6 * 0.4 / 128) ** 0.5


def test_junk_is_removed_and_accounted_for_and_prose_is_untouched(prepare, tmp_path):
    written, results = prepare([f"{PROSE[0]}\u200b \n", *PROSE[1:]], [text for _, text in JUNK])
    assert written == PROSE
    log = (tmp_path / "out" / "removed.log").read_text(encoding="utf-8").splitlines()
    assert log == [f'{step}\t"1.jsonl, line {line}"' for line, (step, _) in enumerate(JUNK, 1)]
    removed = sum(step["bytes"] for step in results["steps"].values())
    assert results["read"]["bytes"] - removed == results["written"]["bytes"] == len("".join(PROSE).encode())
    report = (tmp_path / "out" / "README.md").read_text(encoding="utf-8")
    assert '\n    "页面不存在"\n' in report
    assert all(line.startswith("    ") for line in report.splitlines() if "<div" in line)


def test_filters_can_be_loosened(prepare):
    texts = [JUNK[0][1], JUNK[-1][1]]
    assert prepare(texts, flags=["--min_words", 1, "--skip_filters", "repetitive"])[0] == [texts[0], texts[1]]


@pytest.mark.parametrize("language", VOCABULARY)
def test_planted_near_duplicates_go_and_documents_with_a_common_header_stay(prepare, language):
    originals = [words(language, 60, "header") + words(language, 140, seed) for seed in range(200)]
    copies = []
    for seed, original in enumerate(originals):
        copy = original[:190]
        for place, word in zip(random.Random(seed).sample(range(190), 4), words(language, 4, -seed - 1), strict=True):
            copy[place] = word
        copies.append("".join(copy).upper())
    texts = ["".join(original).strip() for original in originals]
    written, results = prepare(texts, [*copies, texts[0] + "\r\n"])
    assert written[:200] == texts
    assert results["steps"]["near_duplicate"]["documents"] >= 0.95 * 200
    assert results["steps"]["exact_duplicate"]["documents"] == 1


def test_similarity_1_removes_only_exact_copies(prepare):
    text = document("en", 100, 0)
    assert prepare([text, text.upper(), text], flags=["--similarity", 1])[0] == [text, text.upper()]


@pytest.mark.parametrize("name", ["test.jsonl", "test.csv", "test.txt"])
@pytest.mark.parametrize(("language", "run", "item"), [("en", 13, 9), ("zh", 20, 13)])
def test_overlap_with_any_column_of_an_evaluation_set_is_removed(prepare, write, name, language, run, item):
    long, short = words(language, 60, "long"), document(language, item, "short")
    rows = [{"ctx": "".join(long), "ending": short, "label": "1"}]
    benchmark = write(name, f"{''.join(long)}\n{short}\n" if name.endswith(".txt") else rows)
    before, after = document(language, 50, 1) + ". ", " " + document(language, 50, 2)
    harmless = before + "".join(long[5 : 4 + run]) + after
    leaks = [f"{before}{''.join(long[5 : 5 + run]).upper()}{after}", f"{before}“{short}”"]
    chapters = [document(language, 11_000, seed) + "." for seed in (3, 4)]
    book = f"{chapters[0]} Here {short}!{chapters[1]}"
    written, results = prepare([*leaks, harmless, book], flags=["--eval_dataset_name", benchmark])
    assert written == [harmless, "".join(chapters)]
    assert results["steps"]["evaluation_overlap"]["documents"] == 2
    assert results["steps"]["overlap_cut"] == {"documents": 1, "bytes": len(f" Here {short}!".encode())}


def test_weights_are_shares_of_bytes_and_processes_change_nothing(prepare):
    english = [document("en", 400, seed) for seed in range(30)]
    chinese = [document("zh", 20, seed) for seed in range(100)]

    def size(texts):
        return len("".join(texts).encode())

    written, _ = prepare(english, chinese, flags=["--dataset_weights", 3, 1])
    assert set(written) == {*english, *chinese}
    assert size(text for text in written if text in english) / size(written) == pytest.approx(0.75, abs=0.002)
    assert prepare(english, chinese, flags=["--dataset_weights", 3, 1, "--num_proc", 2], output="two")[0] == written
    sample, _ = prepare(english, chinese, flags=["--max_megabytes", 0.03], output="sample")
    assert size(sample) == pytest.approx(30_000, abs=1100)
    assert len(set(sample)) == len(sample)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--similarity", 0.1, "--skip_filters", "typo"], "not typo; --similarity must be from 0.5 to 1"),
        (["--min_words", 1000], "no document of 0.jsonl is left; most were removed as too_short"),
        (["--dataset_weights", 1, 1e6], "would repeat the text"),
        (["--eval_dataset_name", "missing.csv"], "missing.csv: no such file"),
    ],
)
def test_bad_flags_are_explained_and_leave_nothing(prepare, tmp_path, flags, message):
    with pytest.raises(SystemExit, match=re.escape(message)):
        prepare(PROSE[:1], PROSE[1:], flags=flags)
    assert not list(tmp_path.glob("out/*"))
