"""An RL run keeps its best policy, stops when it goes wrong, and leaves a page that stays at home."""

import json

import pytest
import torch

from inkgpt.modeling.inference import Engine
from inkgpt.recipes.publishing.upload import ALLOWED, matches
from inkgpt.recipes.training.health import Limits
from support.recipes import build_trainer, results, run_recipe, saved_weights, write_rows

START = {"kl": 0.0, "empty_rate": 0.1, "diversity": 0.8}


@pytest.fixture
def run(tiny_base, tmp_path):
    """Held-out rewards are whatever `held_out` lists, one for each evaluation."""
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"one {n}"} for n in range(8)])
    judged = write_rows(tmp_path / "judged.jsonl", [{"prompt": "<script>alert('你好')</script>"}])
    (tmp_path / "mine.py").write_text(
        "import json, pathlib\n"
        "def f(prompts, completion_ids):\n"
        "    if len(prompts) > 1: return [sum(ids) % 5 for ids in completion_ids]\n"
        "    file = pathlib.Path(__file__).with_name('held_out.json')\n"
        "    first, *rest = json.loads(file.read_text())\n"
        "    file.write_text(json.dumps(rest))\n"
        "    return [first]\n"
    )

    def train(name, held_out, recipe="ppo", **flags):
        (tmp_path / "held_out.json").write_text(json.dumps(held_out))
        usual = {"reward_funcs": f"{tmp_path}/mine.py:f", "max_completion_length": 4, "learning_rate": 1e-3}
        usual |= {"eval_strategy": "steps", "eval_steps": 1, "eval_dataset_name": judged}
        return run_recipe(recipe, tiny_base, prompts, tmp_path / name, **usual | flags)

    return train


@pytest.mark.parametrize(("recipe", "use_peft"), [("ppo", False), ("ppo", True), ("grpo", False)])
def test_the_best_policy_is_kept_through_later_checkpoints_and_a_resume(run, recipe, use_peft):
    options = {"recipe": recipe, "use_peft": use_peft}
    second = run("second", [0, 1, 5], max_steps=2, **options)
    run("longer", [0, 1, 5, 2], max_steps=3, **options)
    longer = run("longer", [4], max_steps=4, **options)
    torch.testing.assert_close(saved_weights(longer), saved_weights(second), atol=0, rtol=0)
    assert (results(longer)["eval_reward"], results(longer)["eval_kl"]) == (5, results(second)["eval_kl"])


def test_a_run_that_only_made_things_worse_says_so(run, caplog):
    run("better", [0, 1], max_steps=1)
    assert "No round scored above" not in caplog.text
    run("worse", [0, -1], max_steps=1)
    assert "No round scored above" in caplog.text


def test_keep_best_can_be_turned_off(run):
    assert results(run("last", [0, 5, 2], max_steps=2, keep_best=False))["eval_reward"] == 2


def test_a_collapse_stops_the_run_with_its_reason_and_the_best_policy(run, monkeypatch, tmp_path):
    sound = run("sound", [0, 1], max_steps=1)
    calls, generate = [], Engine.generate_ids

    def collapsing(engine, prompts, **options):
        calls.append(prompts)
        return generate(engine, prompts, **options) if len(calls) <= 3 else [[5, 5, 5, 5] for _ in prompts]

    monkeypatch.setattr(Engine, "generate_ids", collapsing)
    with pytest.raises(SystemExit, match=r"stopped at round 3, because .* repetition.* that of round 1"):
        run("collapsed", [0, 1, 9, 9], max_steps=50)
    torch.testing.assert_close(saved_weights(tmp_path / "collapsed"), saved_weights(sound), atol=0, rtol=0)

    page = (tmp_path / "collapsed" / "progress.html").read_text(encoding="utf-8")
    assert "collapsed into repetition" in page
    assert "&lt;script&gt;alert(&#39;你好&#39;)" in page
    assert "<script" not in page
    assert not matches("progress.html", ALLOWED)
    assert "script" not in (tmp_path / "collapsed" / "trainer_state.json").read_text(encoding="utf-8")


def test_a_runaway_with_no_good_policy_leaves_no_model_unless_told_to_go_on(run, tmp_path):
    flags = {"eval_strategy": "no", "max_steps": 6, "learning_rate": 0.03, "max_kl": 1e-3}
    with pytest.raises(SystemExit, match=r"ran away .* none was kept"):
        run("out", [], **flags)
    assert not (tmp_path / "out" / "model.safetensors").exists()
    assert results(run("out", [], stop_on_collapse=False, **flags))["train_step"] == 6


def test_limits():
    limits = Limits(max_kl=20, may_repeat=False)
    assert limits.broken_by(START | {"kl": 19, "diversity": 0.41, "empty_rate": 0.5}, START) is None
    assert "60% of them are empty" in limits.broken_by(START | {"empty_rate": 0.6}, START)
    assert Limits(20, may_repeat=True).broken_by(START | {"diversity": 0.1}, START) is None


@pytest.mark.parametrize("from_judge", [False, True])
def test_under_lora_the_reference_and_the_critic_add_no_weights(monkeypatch, tiny_base, tmp_path, from_judge):
    pairs = write_rows(tmp_path / "pairs.jsonl", [{"prompt": "one", "chosen": " good", "rejected": " no"}])
    flags = {"reward_funcs": "exact"}
    if from_judge:
        judge = run_recipe("reward", tiny_base, pairs, tmp_path / "judge", max_steps=1, learning_rate=0.01)
        flags = {"reward_model_name_or_path": judge}
    trainer = build_trainer(monkeypatch, "ppo", tiny_base, pairs, tmp_path / "out", use_peft=True, bf16=True, **flags)

    def matrices(model):
        return {p.data_ptr() for p in model.base_model.parameters() if p.ndim == 2 and not p.requires_grad}

    policy, critic = (matrices(part.get_base_model()) for part in (trainer.model.policy, trainer.model.critic))
    assert matrices(trainer.reference) == policy
    assert critic == (matrices(trainer.rewards.models[0].model) if from_judge else policy)
