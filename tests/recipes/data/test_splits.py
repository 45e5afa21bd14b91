import os
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from inkgpt.recipes.data import DataArguments, load_records, load_splits, report_skipped


def pairs(count, prefix="q"):
    return [{"question": f"{prefix}{number}", "chosen": "yes", "rejected": "no"} for number in range(count)]


def openings(dataset):
    prompts = dataset["messages" if "messages" in dataset.column_names else "prompt"]
    return [p if isinstance(p, str) else next(m["content"] for m in p if m["role"] == "user") for p in prompts]


def splits(source, kind="chat", hold_out=True, **options):
    return load_splits(DataArguments(source, **options), kind, hold_out=hold_out)


def test_the_same_prompts_are_held_out_whatever_the_kind_layout_or_order(write):
    rows = pairs(400)
    reference = splits(write("a.jsonl", rows))
    held_out = set(openings(reference.eval))
    assert 25 <= len(held_out) <= 55
    assert sorted([*held_out, *openings(reference.train)]) == sorted(row["question"] for row in rows)
    ranked = [{"system": "s", "history": [[row["question"], "hm"]], "q": "And?", "a": ["x", "y", "z"]} for row in rows]
    for other in (
        splits(write("b.csv", rows[::-1]), "preference"),
        splits(write("c.jsonl", ranked), "preference"),
        splits(write("d.txt", "\n".join(row["question"] for row in rows)), "prompt"),
    ):
        assert set(openings(other.eval)) == held_out
        assert not held_out & set(openings(other.train))


def test_large_data_holds_out_at_most_500_prompts_and_trains_on_the_rest(write):
    result = splits(write("a.txt", "\n".join(map(str, range(12_000)))), "prompt")
    assert 250 <= len(result.eval) <= 500
    assert len(result.train) + len(result.eval) == 12_000


def test_a_greeting_that_opens_most_conversations_is_trained_on(write):
    greeting = openings(splits(write("a.jsonl", pairs(100))).eval)[0]
    result = splits(write("b.jsonl", pairs(100) + [{"q": greeting, "a": str(n)} for n in range(300)]))
    assert openings(result.train).count(greeting) == 301


def test_every_row_is_trained_on_when_there_are_few_or_no_evaluation(write):
    few, many = splits(write("a.jsonl", pairs(5))), splits(write("b.jsonl", pairs(99)), hold_out=False)
    assert (len(few.train), few.eval, len(many.train), many.eval) == (5, None, 99, None)


def test_given_evaluation_data_is_used_without_the_prompts_that_leak(write, tmp_path, caplog):
    train, test = write("d/my_train.jsonl", pairs(50)), write("d/my_test.jsonl", pairs(2) + pairs(3, "t"))
    for result in (splits(tmp_path / "d"), splits(train, eval_dataset_name=test)):
        assert (len(result.train), openings(result.eval)) == (50, ["t0", "t1", "t2"])
    assert "Left out 2 of 5 evaluation rows" in caplog.text
    assert len(load_records(tmp_path / "d", "chat", split="test")) == 5
    with pytest.raises(ValueError, match="no split 'dev', only test, train"):
        splits(tmp_path / "d", dataset_test_split="dev")


def test_max_samples_is_a_fixed_sample_from_all_over_the_file(write):
    path = write("a.jsonl", pairs(500))
    small, large = (openings(splits(path, max_samples=count).train) for count in (40, 80))
    assert (len(small), len(large)) == (40, 80)
    assert set(small) < set(large) < set(openings(splits(path).train))
    assert 10 <= sum(int(prompt[1:]) >= 250 for prompt in small) <= 30


def test_weights_are_shares_of_the_training_rows(write):
    paths = [write("a.jsonl", pairs(90, "a")), write("b.jsonl", pairs(10, "b"))]

    def mixed(**options):
        return openings(splits(paths, hold_out=False, **options).train)

    whole = mixed(dataset_weights=[3, 1])
    assert Counter(whole) == {f"a{n}": 1 for n in range(90)} | {f"b{n}": 3 for n in range(10)}
    assert Counter(prompt[0] for prompt in mixed(dataset_weights=[1, 1], max_samples=16)) == {"a": 8, "b": 8}
    result = splits(paths, dataset_weights=[1, 5])
    assert not set(openings(result.train)) & set(openings(result.eval))
    with pytest.raises(ValueError, match="would repeat the data"):
        mixed(dataset_weights=[1e-9, 1])


def test_the_fingerprint_follows_the_contents_and_nothing_else(write):
    path = write("a.jsonl", pairs(50))
    before, stat = splits(path), path.stat()
    moved = splits(write("elsewhere/b.csv", pairs(50)))
    assert moved.fingerprint == before.fingerprint
    assert moved.train[0]["origin"].startswith("b.csv")

    write("a.jsonl", path.read_text().replace("yes", "yep"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))  # same name, size and time
    after = splits(path)
    assert after.fingerprint != before.fingerprint
    assert (before.train[0]["messages"][1]["content"], after.train[0]["messages"][1]["content"]) == ("yes", "yep")
    replies = [s.train.map(lambda row: {"reply": row["messages"][1]["content"]})[0]["reply"] for s in (before, after)]
    assert replies == ["yes", "yep"]


def test_ranks_may_read_at_once_and_share_one_mapped_file(write, own_cache):
    path = write("a.jsonl", pairs(500))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: load_records(path, "preference"), range(4)))
    assert all(result.to_list() == results[0].to_list() for result in results)
    assert results[0].cache_files == [{"filename": str(file)} for file in (own_cache / "inkgpt").iterdir()]


def test_the_description_and_the_skipped_rows_hold_no_local_path(write, tmp_path):
    write("private/folder/a.jsonl", [*pairs(9), {"q": "x", "a": ""}])
    for source in ("private/folder/a.jsonl", "private", "*/*/*.jsonl"):
        result = splits(tmp_path / source)
        assert (result.description, result.hub_ids) == ("a.jsonl", [])
        assert result.skipped == ["a.jsonl, line 10: a reply is empty"]


def test_report_skipped(caplog):
    report_skipped([f"row {number}" for number in range(25)], 100, 0.25)
    assert "Skipped 25 of 100 rows:\n  row 0" in caplog.text
    assert "and 5 more" in caplog.text
    with pytest.raises(ValueError, match="none of the 1 rows"):
        report_skipped(["row"], 1, 1.0)


def test_all_bad_flags_are_named_at_once():
    with pytest.raises(ValueError, match=r"one weight for each.*needs --max_samples.*--eval_fraction"):
        DataArguments("a.csv", dataset_weights=[1, 2], dataset_streaming=True, eval_fraction=1)


def test_the_bundled_samples_serve_every_stage(caplog):
    caplog.set_level("INFO")
    chat, preference, prompt = (splits(None, kind) for kind in ("chat", "preference", "prompt"))
    assert "using InkGPT's bundled samples (model-written)" in caplog.text
    assert openings(chat.eval) == openings(preference.eval) == openings(prompt.eval)
    assert (len(set(openings(chat.train))), len(set(openings(chat.eval))), preference.skipped) == (150, 30, [])
    for rows in (preference.train, preference.eval):
        longer = sum(len(row["rejected"][0]["content"]) > len(row["chosen"][0]["content"]) for row in rows)
        assert 0.4 <= longer / len(rows) <= 0.6
        assert 0.2 <= sum(bool(re.search("[一-鿿]", text)) for text in openings(rows)) / len(rows) <= 0.3
