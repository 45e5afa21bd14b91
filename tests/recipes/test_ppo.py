"""PPO as the recipe sets it up. Its arithmetic is in training/test_ppo_math.py."""

import gc
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedTokenizerFast,
)

from inkgpt.recipes.training.online_trainer import joined
from inkgpt.recipes.training.reward_model import RewardModel
from support.recipes import (
    build_trainer,
    preference_rows,
    results,
    run_recipe,
    save_tiny_model,
    saved_weights,
    write_rows,
)
from support.stock_models import stock_model
from support.tokenizers import tiny_tokenizer


@pytest.fixture(scope="module")
def stages(chat_data, tmp_path_factory):
    """A policy with dropout and narrow sampling settings, which says "good" or "no"; and a judge that likes "good"."""
    folder = tmp_path_factory.mktemp("stages")
    base = save_tiny_model(folder / "base", attention_dropout=0.3, residual_dropout=0.3, initializer_range=0.05)
    endings = [
        row["prompt"] + [row[side][0] | {"content": word}]
        for row in preference_rows(32)
        for side, word in (("chosen", "good"), ("rejected", "no"))
    ]
    both = write_rows(folder / "both.jsonl", [{"messages": messages} for messages in endings])
    policy = run_recipe("sft", base, both, folder / "sft", learning_rate=1e-2, max_steps=60)
    GenerationConfig.from_pretrained(policy, do_sample=True, top_k=1, repetition_penalty=3.0).save_pretrained(policy)
    return policy, run_recipe("reward", policy, chat_data, folder / "reward", learning_rate=3e-3, max_steps=24)


@pytest.fixture
def ppo(monkeypatch, stages, chat_data, tmp_path):
    def build(policy=stages[0], judge=stages[1], data=chat_data, **flags):
        flags = {"reward_model_name_or_path": judge, "max_completion_length": 8} | flags
        trainer = build_trainer(monkeypatch, "ppo", policy, data, tmp_path / "out", **flags)
        trainer.apply_plan()
        trainer.model.train()
        return trainer, next(iter(trainer.get_train_dataloader()))["examples"]

    return build


def roll_out(trainer, prompts):
    return trainer.record_as_sampled(trainer.answer(prompts, seed=0))


def score_alone(folder, prompt, reply):
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template([*prompt, {"role": "assistant", "content": reply}], return_tensors="pt")
    return model(**inputs).logits.item()


@pytest.mark.parametrize("use_peft", [False, True])
def test_ppo_raises_the_held_out_reward(stages, chat_data, tmp_path, use_peft):
    flags = {
        "max_steps": 12,
        "learning_rate": 3e-3 if use_peft else 1e-3,
        "max_completion_length": 8,
        "eval_fraction": 0.4,
    }
    flags |= {
        "reward_model_name_or_path": stages[1],
        "eval_strategy": "epoch",
        "use_peft": use_peft,
        "num_mini_batches": 2,
    }
    out = run_recipe("ppo", stages[0], chat_data, tmp_path, **flags)
    figures = results(out)
    assert figures["eval_reward"] > figures["start_eval_reward"] + 0.3
    assert figures["eval_kl"] > figures["start_eval_kl"] == 0
    assert {"train_length", "train_diversity", "train_clip_fraction", "train_explained_variance"} <= figures.keys()
    assert AutoModelForCausalLM.from_pretrained(out).generation_config.top_k == 1


@pytest.mark.parametrize("use_peft", [False, True])
@pytest.mark.parametrize("bf16", [False, True])
def test_before_the_first_update_the_ratio_is_1_and_the_kl_0(ppo, use_peft, bf16):
    trainer, prompts = ppo(use_peft=use_peft, bf16=bf16, num_ppo_epochs=1, lora_dropout=0.5 * use_peft)
    figures = trainer.learn(trainer.model, prompts)
    assert figures["kl"] == 0
    assert figures["ratio"] == pytest.approx(1, abs=1e-6)


def test_log_probs_are_the_sft_models_at_the_sampling_temperature(ppo, stages):
    trainer, prompts = ppo(use_peft=True, temperature=0.5)
    model = AutoModelForCausalLM.from_pretrained(stages[0])
    for episode in roll_out(trainer, prompts[:4]):
        reply = torch.tensor(episode["reply_ids"])
        logits = model(torch.tensor([episode["input_ids"]])).logits[0, -len(reply) - 1 : -1]
        expected = (logits / 0.5).log_softmax(-1)[range(len(reply)), reply]
        for name in ("log_probs", "reference_log_probs"):
            torch.testing.assert_close(episode[name], expected, atol=1e-4, rtol=1e-4)


def test_rollouts_sample_the_true_distribution(ppo, stages):
    trainer, prompts = ppo(temperature=1.5, max_completion_length=1)
    first = torch.tensor([episode["reply_ids"][0] for episode in roll_out(trainer, prompts[:1] * 600)])
    logits = AutoModelForCausalLM.from_pretrained(stages[0])(torch.tensor([prompts[0]["prompt_ids"]])).logits[0, -1]
    expected = (logits / 1.5).softmax(-1).detach()
    assert expected.max() < 0.7
    assert (first.bincount(minlength=len(expected)) / 600 - expected).abs().max() < 0.06


def test_the_stop_token_is_an_action_and_only_its_absence_is_penalised(ppo):
    trainer, prompts = ppo(temperature=2.0, max_completion_length=4, missing_eos_penalty=3)
    episodes = roll_out(trainer, prompts * 4)
    assert {episode["stopped"] for episode in episodes} == {True, False}
    for episode in episodes:
        stops = [token in trainer.stop_ids for token in episode["reply_ids"]]
        assert stops == [False] * (len(stops) - 1) + [episode["stopped"]]
        assert len(episode["log_probs"]) == len(episode["values"]) == len(stops)
        assert episode["score"] == episode["reward"] - 3 * (not episode["stopped"])


@pytest.mark.parametrize("same_vocabulary", [True, False])
def test_the_reward_is_that_of_the_text_alone_and_the_critic_starts_accordingly(
    ppo, stages, chat_data, tmp_path, same_vocabulary
):
    judge = stages[1]
    if not same_vocabulary:
        base = save_tiny_model(tmp_path / "base", stock_model("gpt2"))
        tiny_tokenizer(bos_token="<s>").save_pretrained(base)  # every id is one higher
        judge = run_recipe("reward", base, chat_data, tmp_path / "judge", max_steps=1)
    trainer, prompts = ppo(judge=judge)
    for prompt, episode in zip(prompts, roll_out(trainer, prompts[:3]), strict=False):
        reply = trainer.processing_class.decode(episode["reply_ids"], skip_special_tokens=True)
        assert episode["reward"] == pytest.approx(
            score_alone(judge, json.loads(prompt["record"])["prompt"], reply), abs=1e-4
        )

    tokens, critic = torch.tensor([[3, 4, 5]]), trainer.model.critic
    if same_vocabulary:
        torch.testing.assert_close(critic(tokens).logits[:, -1], trainer.rewards.models[0].model(tokens).logits)
    else:
        torch.testing.assert_close(critic.model(tokens)[0], trainer.model.policy.model(tokens)[0])
        assert not critic(tokens).logits.any()


def test_returns_come_before_whitening_which_spans_the_batch(ppo):
    trainer, prompts = ppo(lam=1.0)
    episodes = roll_out(trainer, prompts)
    trainer.estimate_advantages(episodes)
    for episode in episodes:  # the KL is still 0
        assert episode["returns"].tolist() == pytest.approx([episode["score"]] * len(episode["returns"]), abs=1e-5)
    raw = joined(episodes, "returns") - joined(episodes, "values")
    torch.testing.assert_close(joined(episodes, "advantages"), (raw - raw.mean()) / raw.std(), atol=1e-4, rtol=1e-4)


def test_micro_batches_do_not_change_the_gradients(ppo):
    def gradients(max_tokens):
        trainer, prompts = ppo(num_ppo_epochs=1, max_tokens_per_micro_batch=max_tokens)
        trainer.learn(trainer.model, prompts)
        return [parameter.grad for parameter in trainer.model.parameters()]

    whole = gradients(10_000)
    assert all(gradient.any() for gradient in whole)
    torch.testing.assert_close(gradients(1), whole, atol=1e-5, rtol=1e-3)


def test_every_update_is_clipped_over_policy_and_critic(ppo):
    trainer, _ = ppo(max_steps=1, num_ppo_epochs=2, num_mini_batches=2, max_grad_norm=1e-3)
    norms = []

    def record(*_):
        norms.append(torch.nn.utils.get_total_norm([p.grad for p in trainer.model.parameters()]).item())

    trainer.create_optimizer().register_step_post_hook(record)  # AdamW leaves the gradients as it used them
    trainer.train()
    assert norms == pytest.approx([1e-3] * 4, rel=1e-3)


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="reads Linux's map of main memory")
@pytest.mark.parametrize("use_peft", [False, True])
def test_no_checkpoint_stays_mapped_while_it_trains(ppo, stages, tmp_path, use_peft):
    policy, judge = (shutil.copytree(folder, tmp_path / folder.name) for folder in stages)
    trainer, _ = ppo(policy=policy, judge=judge, bf16=True, use_peft=use_peft)
    gc.collect()
    assert trainer.rewards.models and str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_plain_text_gets_no_template_and_no_penalty(ppo, tiny_base, tmp_path, chat_data):
    pairs = write_rows(tmp_path / "pairs.jsonl", [row | {"prompt": ""} for row in preference_rows(8, chat=False)])
    judge = run_recipe("reward", tiny_base, pairs, tmp_path / "judge", max_steps=1)
    (tmp_path / "prompts.txt").write_text("The capital\nOne plus\n")
    trainer, prompts = ppo(policy=tiny_base, judge=judge, data=tmp_path / "prompts.txt")
    assert trainer.processing_class.chat_template is None
    assert {trainer.processing_class.decode(prompt["prompt_ids"]) for prompt in prompts} == {"The capital", "One plus"}
    assert all(e["score"] == e["reward"] and not e["stopped"] for e in roll_out(trainer, prompts))
    with pytest.raises(SystemExit, match="judges plain text"):
        ppo(policy=tiny_base, judge=judge, data=chat_data)


def test_a_model_with_no_trained_head_is_no_judge(ppo, stages):
    with pytest.raises(SystemExit, match="not a trained reward model"):
        ppo(judge=stages[0])


def test_collapse_and_equal_rewards_are_warned_of(ppo, monkeypatch, caplog):
    trainer, prompts = ppo(num_ppo_epochs=1, temperature=2.0)
    trainer.learn(trainer.model, prompts)
    assert "Round" not in caplog.text
    monkeypatch.setattr(trainer.engine, "generate_ids", lambda ids, **_: [trainer.stop_ids[:1]] * len(ids))
    trainer.learn(trainer.model, prompts[:1] * 16)
    assert all(sign in caplog.text for sign in ("length has halved", "diversity has halved", "the same reward"))


def word_tokenizer():
    """Marks spaces as SentencePiece does, and wraps texts as BERT does."""
    words = ["<unk>", "<cls>", "<sep>", "▁the", "▁film", "▁was", "▁good"]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.post_processor = processors.TemplateProcessing(
        "<cls> $A <sep>", special_tokens=[("<cls>", 1), ("<sep>", 2)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", model_max_length=5)


def test_a_reply_keeps_the_space_that_it_begins_with(ppo):
    trainer, _ = ppo()
    trainer.processing_class, trainer.stop_ids = word_tokenizer(), [2]
    assert trainer.text_of({"prompt_ids": [3, 4, 5]}, [6, 2]) == " good"


def test_someone_elses_classifier_gets_its_own_special_tokens_even_when_cut():
    judge = RewardModel(stock_model("gpt2", AutoModelForSequenceClassification), word_tokenizer(), "")
    assert judge.encode({"prompt": "the film was"}, " good") == [1, 4, 5, 6, 2]


@pytest.mark.parametrize("use_peft", [False, True])
def test_a_family_with_no_token_head_trains_and_resumes(stages, chat_data, tmp_path, use_peft):
    shape = {
        "hidden_size": 16,
        "word_embed_proj_dim": 16,
        "ffn_dim": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("opt", vocab_size=320, eos_token_id=0, **shape))
    base = save_tiny_model(tmp_path / "base", model)
    flags = {
        "reward_model_name_or_path": stages[1],
        "max_completion_length": 4,
        "use_peft": use_peft,
        "learning_rate": 0.01,
    }
    whole = run_recipe("ppo", base, chat_data, tmp_path / "whole", max_steps=2, **flags)
    for steps in (1, 2):
        resumed = run_recipe("ppo", base, chat_data, tmp_path / "resumed", max_steps=steps, **flags)
    assert results(whole)["train_kl"] != 0
    torch.testing.assert_close(saved_weights(resumed), saved_weights(whole), atol=0, rtol=0)


def test_a_reward_model_is_no_policy(ppo, stages):
    with pytest.raises(SystemExit, match="not a language model"):
        ppo(policy=stages[1])


def test_only_the_critic_learns_while_it_warms_up(ppo):
    trainer, prompts = ppo(critic_warmup_steps=1)
    trainer.learn(trainer.model, prompts)
    assert not any(parameter.grad.any() for parameter in trainer.model.policy.parameters())
    assert all(parameter.grad.any() for parameter in trainer.model.critic.parameters())
