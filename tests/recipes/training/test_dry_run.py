"""--dry_run shows what a run would do, and does none of it."""

import re

import pytest

from support.recipes import run_recipe, write_rows


def row(question, answer):
    turn = {"role": "assistant", "content": answer}
    return {"prompt": [{"role": "user", "content": question}], "chosen": [turn], "rejected": [turn | {"content": "no"}]}


@pytest.fixture
def dry_run(tiny_base, tmp_path, capsys):
    def run(recipe, rows, **flags):
        data = write_rows(tmp_path / "rows.jsonl", rows)
        capsys.readouterr()
        run_recipe(recipe, tiny_base, data, tmp_path / "run", dry_run=True, **flags)
        assert not (tmp_path / "run").exists()
        return capsys.readouterr().out

    return run


def test_it_marks_the_trained_tokens_and_lists_what_is_cut_or_lost(dry_run):
    rows = [row("你好", "世界"), row("long", "z" * 80), row("q" * 80, "lost"), *(row(str(n), "yes") for n in range(7))]
    shown = dry_run("sft", rows, max_length=50, push_to_hub=True)
    assert "<|im_start|>user\n你好<|im_end|>\n<|im_start|>assistant\n⟦世界<|im_end|>⟧" in shown
    assert re.search(r"9 examples, .* longest 50\n", shown)
    assert sum(int(count) for count in re.findall(r"^ +\d+ to \d+ +(\d+)", shown, re.MULTILINE)) == 9
    cut = re.search(r"Cut: 1 rows, by (\d+) tokens.\n.*rows.jsonl\D+2: (\d+) → 50 tokens", shown)
    assert int(cut[1]) == int(cut[2]) - 50 > 30
    assert re.search(r"Skipped: 1 rows.\n.*rows.jsonl\D+3: no answer begins", shown)
    assert re.search(r"Estimated memory: [\d.]+ GB(.|\n)*Estimated time: [\d:]+ for 2 steps", shown)


def test_it_shows_both_sides_of_a_pair_and_no_escape_codes(dry_run):
    shown = dry_run("reward", [row("hello", "\x1b[2Jgood")])
    assert re.search(r"\[chosen\] .*\\x1b\[2Jgood.*\[rejected\] .*\nno<", shown, re.DOTALL)
    assert "\x1b" not in shown


def test_it_measures_prompts_without_their_replies(dry_run, tiny_base, tmp_path):
    pairs = write_rows(tmp_path / "pairs.jsonl", [row("hello", "good")])
    judge = run_recipe("reward", tiny_base, pairs, tmp_path / "judge")
    history = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    rows = [{"prompt": history * turns + [{"role": "user", "content": "new"}]} for turns in (0, 1)]
    shown = dry_run("ppo", rows, reward_model_name_or_path=judge, max_prompt_length=20, max_completion_length=30)
    assert shown.count("[prompt] <|im_start|>user\nnew<|im_end|>\n<|im_start|>assistant\n") == 2
    assert "Cut: 1 rows" in shown
    assert int(re.search(r"longest (\d+)", shown)[1]) <= 20
