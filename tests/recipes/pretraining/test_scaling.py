"""Ladders that support no law, or only a weak one."""

import json

import pytest

from inkgpt.recipes import scaling
from inkgpt.recipes.command_line import as_flags


@pytest.fixture
def ladder_with(tmp_path, monkeypatch):
    """Runs `scaling` as if each run had ended at `loss(depth, tokens)`."""

    def run(loss):
        def train(data, args, depth, tokens):
            figures = {"train_epoch": 1, "train_tokens": int(tokens), "eval_loss": loss(depth, tokens)}
            (tmp_path / "all_results.json").write_text(json.dumps(figures))
            (tmp_path / "config.json").write_text('{"vocab_size": 320}')
            return tmp_path

        monkeypatch.setattr(scaling, "train", train)
        scaling.main([f"--output_dir={tmp_path}"])
        return json.loads((tmp_path / "results.json").read_bytes())

    return run


def test_a_larger_model_that_is_no_better_brings_a_caution(ladder_with, capsys):
    found = ladder_with(lambda depth, tokens: 3 + 1 / depth + 50 / tokens**0.3 + 0.2 * ((depth, tokens) == (3, 2e5)))
    (caution,) = found["cautions"]
    assert caution.startswith("at 200,000 tokens, depth 3 is no better than depth 2")
    assert f"Caution: {caution}" in capsys.readouterr().out


def test_a_loss_that_rises_with_size_gets_no_law_and_no_advice(ladder_with, tmp_path):
    with pytest.raises(SystemExit, match="does not fall with both size and tokens"):
        ladder_with(lambda depth, tokens: 3 + depth / 10 + 50 / tokens**0.3)
    assert not (tmp_path / "results.json").exists()


def test_budgets_that_round_to_the_same_run_stop_the_ladder_at_once(text, tiny_base, tmp_path):
    flags = {"dataset_name": text, "tokenizer_name_or_path": tiny_base, "tokens": [10, 20, 30], "output_dir": tmp_path}
    with pytest.raises(SystemExit, match="round to the same number of steps"):
        scaling.main(as_flags(flags))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["depth-1-tokens-10", "depth-1-tokens-20"]
