"""`eval` and `baselines` read the same pairs from the same file."""

import pytest

from inkgpt.recipes.classics.parallel_text import read_pairs

PAIRS = [("Hello.", "你好。"), ("Bye.", "再见。")]
SPEECH = [('"Come in.', "“进来。"), ('Sit down."', "坐下。”")]


@pytest.fixture(params=["eval", "baselines"])
def read(request, open_task, tmp_path):
    def read(text):
        if request.param == "baselines":
            (tmp_path / "a.tsv").write_text(text, encoding="utf-8")
            return read_pairs(str(tmp_path / "a.tsv"), None, "utf-8")
        task = open_task("translation", "a.tsv", text, prompt_template="{prompt}")
        return [(prompt, reference) for prompt, (reference,) in zip(task.prompts, task.references, strict=True)]

    return read


@pytest.mark.parametrize(
    ("text", "pairs"),
    [
        ("Target\tSource\n你好。\tHello.\n再见。\tBye.\n", PAIRS),
        ("\ten\tzh\n0\tHello.\t你好。\n1\tBye.\t再见。\n", PAIRS),
        ("\ufeffHello.\t你好。\n\ufeffBye.\t再见。\n", PAIRS),
        ("".join(f"{source}\t{target}\n" for source, target in SPEECH), SPEECH),
        ('Hello.\t"你\n好。"\n', [("Hello.", "你\n好。")]),
    ],
    ids=["header", "index-under-a-header", "joined-files", "speech-over-two-lines", "line-break-in-a-cell"],
)
def test_the_pairs_are_those_that_were_meant(read, text, pairs):
    assert read(text) == pairs


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1276\tHello.\t2\t你好。\n1277\tBye.\t3\t再见。\n", "line 1 and on: column 1 holds numbers"),
        ("en\tzh\n", "no rows"),
        ("\n", "no sentences"),
    ],
)
def test_a_file_with_no_pairs_in_its_columns_is_refused(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)
