import datetime
import gzip
import json
import lzma
import subprocess
import sys

import datasets
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from inkgpt.recipes.data import DataArguments, load_records, load_splits, text_files
from support.conversations import assistant, user

PAIRS = [('What is a "café"; why, then?', "第一行\n    second line"), ("null", "007"), ("NA", "1.10"), ("=1+1", "TRUE")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
EXPECTED = [[user(question), assistant(answer)] for question, answer in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
BODY = '"What is a ""café""; why, then?","第一行\n    second line"\nnull,007\nNA,1.10\n=1+1,TRUE\n'
CSV = "question,answer\n" + BODY


def chats(source, **options):
    return list(load_records(source, "chat", **options)["messages"])


def delimited(delimiter):
    return CSV.replace(", then", "\0").replace(",", delimiter).replace("\0", ", then")


def save_workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for cell in (cell for row in sheet for cell in row if cell.data_type == "f"):
            cell.data_type = "s"
    book.save(path)
    return path


FILES = {
    "lines.jsonl": JSONL,
    "lines_misnamed.json": JSONL,
    "list.json": json.dumps(ROWS, indent=2),
    "list_misnamed.jsonl": json.dumps(ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "pretty_objects.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "conversations.jsonl": "".join(json.dumps(messages) + "\n" for messages in EXPECTED),
    "conversations.json": json.dumps(EXPECTED),
    "blank_lines.jsonl": "\n" + JSONL.replace("}\n", "}\n \n"),
    "joined.jsonl": "".join("\ufeff" + line + "\r\n" for line in JSONL.splitlines()),
    "powershell.jsonl": JSONL.replace("\n", "\r\n").encode("utf-16"),
    "UPPER.JSONL.GZ": gzip.compress(JSONL.encode()),
    "packed.csv.xz": lzma.compress(CSV.encode()),
    "plain.csv": CSV,
    "plain.tsv": delimited("\t"),
    "excel.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "old_mac.csv": CSV.replace("\n", "\r"),
    "excel_unicode.txt": delimited("\t").encode("utf-16"),
    "big_endian.csv": ("\ufeff" + CSV).encode("utf-16-be"),
    "semicolons.csv": delimited(";"),
    "sep_line.csv": "sep=;\n" + delimited(";"),
    "powershell.csv": '#TYPE System.Management.Automation.PSCustomObject\n"question","answer"\n' + BODY,
    "title.csv": 'Questions,\n"Exported in May, 2024",\n,\n' + CSV + ",\n\n",
    "typed.csv": delimited(", "),
    "headers.csv": " Question ,ANSWER:\n" + BODY,
    "chinese.csv": "问题,答案\n" + BODY,
    "header_again.csv": CSV.replace("NA,", "question,answer\nNA,"),
}


@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving_a_text_file_gives_the_same_conversations(write, name):
    assert chats(write(name, FILES[name])) == EXPECTED


def test_binary_containers_give_the_same_conversations(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "rows.parquet")
    datasets.Dataset.from_list(ROWS).with_format("numpy").save_to_disk(tmp_path / "saved")
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk(tmp_path / "saved_dict")
    save_workbook(tmp_path / "rows.xlsx", Notes=[["Read me"]], A=[["Title"], [], ["Question", "Answer"], *PAIRS, []])
    save_workbook(tmp_path / "sheets.xlsx", A=[["问", "答"], *PAIRS[:2]], B=[["问", "答"], *PAIRS[2:]])
    for name in ("rows.parquet", "saved", "saved_dict", "rows.xlsx", "sheets.xlsx"):
        assert chats(tmp_path / name) == EXPECTED, name


def test_folders_globs_and_lists(write, tmp_path, caplog):
    caplog.set_level("INFO")
    files = [write("d[1]/a.jsonl", ROWS[:1]), write("d[1]/b/c.csv", ROWS[1:])]
    for name in ("README.md", "notes.docx", ".hidden.jsonl", "~$open.xlsx"):
        write(f"d[1]/{name}", "not data")
    assert chats(tmp_path / "d[1]") == chats(f"{tmp_path}/d*/**/*") == chats(files) == EXPECTED
    assert "README.md, notes.docx" in caplog.text


def test_field_types_may_vary_by_row(write):
    lines = ["42", "1.10", "true", '"007"', '"2024-03-01"', "123456789012345678901234567890"]
    path = write("mixed.jsonl", "".join(f'{{"instruction": "q", "input": NaN, "output": {x}}}\n' for x in lines))
    assert chats(path) == [[user("q"), assistant(line.strip('"'))] for line in lines]


def test_typed_spreadsheet_cells_become_text_and_the_run_says_so(tmp_path, caplog):
    values = [42, 0.1 + 0.2, True, datetime.datetime(2024, 3, 1)]
    path = save_workbook(tmp_path / "typed.xlsx", A=[["q", "a"], *(["x", value] for value in values)])
    assert [chat[1]["content"] for chat in chats(path)] == ["42", "0.3", "TRUE", "2024-03-01"]
    assert "4 cells hold numbers or dates" in caplog.text
    with pytest.raises(ValueError, match="sheet A, row 2: a cell holds the error #N/A"):
        chats(save_workbook(tmp_path / "error.xlsx", A=[["q", "a"], ["x", "#N/A"]]))


def test_gbk_needs_its_encoding_named_and_a_byte_order_mark_overrides_it(write):
    path = write("gbk.csv", CSV.encode("gbk"))
    assert chats(path, encoding="gbk") == chats(write("bom.csv", CSV.encode("utf-8-sig")), encoding="gbk") == EXPECTED
    with pytest.raises(ValueError, match=r"gbk\.csv, line 2: this is not utf-8 text.*--encoding gbk"):
        chats(path)
    with pytest.raises(ValueError, match="--encoding klingon is not known"):
        chats(path, encoding="klingon")


def test_the_locale_changes_nothing_and_torch_is_not_imported(write, monkeypatch):
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    script = """import json, locale, sys
from inkgpt.recipes.data import load_records
assert locale.getpreferredencoding().lower() != "utf-8"
print(json.dumps(list(load_records(sys.argv[1:], "chat")["messages"])))
assert not {"torch", "transformers", "trl"} & set(sys.modules)"""
    command = [sys.executable, "-c", script, write("a.csv", CSV), write("a.jsonl", JSONL)]
    assert json.loads(subprocess.check_output(command)) == EXPECTED * 2


def test_plain_text_is_prompts_by_line_and_documents_by_marker(write):
    path = write("a.txt", "\ufeffone \r\n\r\ntwo\u2028still two\r\n<|endoftext|>\r\n  三\r\n<|endoftext|>\r\n")
    assert list(load_records(path, "text")["text"]) == ["one \n\ntwo\u2028still two", "  三"]
    assert list(load_records(write("b.md", "# One\n\ntext\n"), "text")["text"]) == ["# One\n\ntext"]
    prompts = load_records(write("c.txt", "one \n\ntwo\u2028still two\none\n三"), "prompt")
    assert list(prompts["prompt"]) == ["one", "two\u2028still two", "三"]


def test_a_corpus_without_markers_is_read_whole_in_bounded_pieces(write, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_RECORD_CHARACTERS", 20)
    lines = [f"line {number}" for number in range(9)]
    pieces = list(load_records(write("big.txt", "\n".join(lines)), "text")["text"])
    assert max(map(len, pieces)) <= 20
    assert "\n".join(pieces).split("\n") == lines


def test_origins_are_the_lines_that_an_editor_shows(write):
    def origins(name):
        return list(load_splits(DataArguments(write(name, FILES[name])), "chat").train["origin"])

    assert origins("title.csv") == [f"title.csv, line {line}" for line in (5, 7, 8, 9)]
    assert origins("list.json") == [f"list.json, line {line}" for line in (2, 6, 10, 14)]
    assert origins("blank_lines.jsonl") == [f"blank_lines.jsonl, line {line}" for line in (2, 4, 6, 8)]


GOOD = '{"q": "x", "a": "y"}\n'
BAD_FILES = {
    "comma.jsonl": (GOOD + '{"q": "x" "a": "y"}\n' + GOOD, "line 2: not valid JSON: Expecting ',' .* column 11"),
    "open.jsonl": (GOOD + '{"q": "x", "a": "y"\n' + GOOD, "line 2: not valid JSON"),
    "cut.json": ("[\n" + GOOD, "line 3: the file ends inside a list"),
    "number.jsonl": (GOOD + "7\n", "line 2: expected a record"),
    "key.jsonl": (GOOD + '{"q": "x", "anser": "y"}', r"line 2: .*\('q', 'anser'\).*--columns question=COLUMN"),
    "half.jsonl": ('{"q": "x", "a": "\\ud83d"}', "line 1: the text holds half a character"),
    "quote.csv": ('q,a\nx,y\nx,"open\nx,y\n', "line 3: broken quoting"),
    "wide.csv": ("q,a\nx,one, two\n", "line 2: 3 cells under a header of 2"),
    "narrow.csv": ("q,a\nx,one\ntwo\n", "line 3: 1 cells under a header of 2"),
    "twice.csv": ("q,a,a\nx,y,z\n", "two columns are named 'a'"),
    "unknown.csv": ("Title\nFrage;Antwort\nx;y\n", r"line 2: .*\('Frage', 'Antwort'\).*--columns"),
    "no_mark.csv": ("q,a\nx,y\n".encode("utf-16-le"), "line 1: a NUL character.*--encoding utf-16"),
    "cut.jsonl.gz": (gzip.compress(GOOD.encode())[:-9], "damaged or cut short"),
    "fake.xlsx": (GOOD, "cannot be opened as a spreadsheet"),
    "fake.parquet": (GOOD, "cannot be read as Parquet"),
    "empty.jsonl": ("", "has no rows"),
    "rows.pkl": (GOOD, r"read from files that end in \.json"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_malformed_file_is_named_with_the_place_and_the_cause(write, name):
    content, message = BAD_FILES[name]
    with pytest.raises(ValueError, match=f"^{name}.*{message}"):
        chats(write(name, content))


@pytest.mark.parametrize(
    ("name", "start", "unit", "count", "message"),
    [
        ("long.jsonl", '{"q": "', "x", 11_000_000, "longer than the limit"),
        ("long.csv", "q,a\nx,", "x", 11_000_000, "longer than the limit"),
        ("lines.csv", 'q,a\nx,"', "x" * 999 + "\n", 11_000, "longer than the limit"),
        ("deep.jsonl", '{"q": ', "[", 100_000, "nested deeper"),
        ("deep.csv", "messages\n", "[", 100_000, "nested deeper"),
        ("deepish.jsonl", '{"q": "x", "a": "y", "z": ' + "[" * 64, "]" * 64 + "}", 1, "nested deeper"),
    ],
    ids=lambda value: str(value)[:14],
)
def test_records_past_the_limits_are_refused(write, name, start, unit, count, message):
    with pytest.raises(ValueError, match=f"{name}, line [12]: .*{message}"):
        chats(write(name, start + unit * count))


def test_a_stray_cell_in_the_far_corner_of_a_sheet_is_refused(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD1000"] = "x"
    book.save(tmp_path / "stray.xlsx")
    with pytest.raises(ValueError, match="as far as row 1,000 and column XFD"):
        chats(tmp_path / "stray.xlsx")


def test_a_mistyped_path_is_not_looked_up_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(datasets, "load_dataset_builder")
    (tmp_path / "data").mkdir()
    for name in ("data/trian", "dta/train.jsonl", "train", "data", "*.csv"):
        with pytest.raises(FileNotFoundError):
            chats(name)
