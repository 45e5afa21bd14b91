import random

import pytest

from inkgpt.__main__ import main


@pytest.fixture
def book(tmp_path):
    draw = random.Random(0)
    words = ["".join(draw.choices("abcdefghilmnoprstu", k=5)) for _ in range(3000)]
    lines = (" ".join(["The", *draw.choices(words, k=9), "and", "with", "that."]) for _ in range(300))
    (tmp_path / "book.txt").write_text("\n".join(lines))
    return tmp_path / "book.txt"


def test_a_document_far_over_the_corpus_size_is_named(book, tmp_path):
    with pytest.raises(SystemExit, match=r"book\.txt should give 2,000 bytes"):
        main(["prepare_corpus", f"--dataset_name={book}", "--max_megabytes=0.002", f"--output_dir={tmp_path / 'out'}"])


def test_a_typo_in_the_last_stage_stops_scratch_before_the_first(tmp_path):
    (tmp_path / "stages.yaml").write_text("ppo: {lerning_rate: 1}")
    with pytest.raises(SystemExit, match="ppo does not know: lerning_rate"):
        main(["scratch", f"--stages={tmp_path / 'stages.yaml'}", f"--output_dir={tmp_path / 'out'}"])
    assert not (tmp_path / "out").exists()


def test_a_momentum_that_would_diverge_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="--muon_momentum"):
        main(["pretrain", "--muon_momentum=2", f"--output_dir={tmp_path}"])
