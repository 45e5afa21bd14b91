import json
import math
import random

import pytest
import torch
import yaml
from gensim.models import KeyedVectors
from transformers import AutoModelForCausalLM, AutoTokenizer

from inkgpt.__main__ import main
from inkgpt.modeling.baselines import NeuralConfig, NeuralForCausalLM
from inkgpt.recipes.classics import language_models
from inkgpt.recipes.classics.contextual_vectors import elmo_vectors, gpt_vectors
from inkgpt.recipes.command_line import as_flags
from inkgpt.recipes.training.pretraining.loss import compute_loss
from support.recipes import WORDS, results, write_rows
from support.runs import Job, assert_same_weights, before_each_step, stop_after

HELD_OUT = ["one plus two hello 你好 the", "of France is one"]
SENTENCES = ["one plus [two] hello", "one plus [two] of <b>|", "the [two] hello"]


@pytest.fixture(scope="module")
def flags(tmp_path_factory, tiny_base):
    folder, draw = tmp_path_factory.mktemp("baselines"), random.Random(0)
    rows = [{"text": " ".join((WORDS * 3)[draw.randrange(10) :][: draw.randint(3, 12)])} for _ in range(80)]
    quick = {"max_steps": 12, "max_length": 16, "per_device_train_batch_size": 8, "bf16": False, "num_samples": 0}
    (folder / "each.yaml").write_text(yaml.safe_dump(quick))
    return {
        "dataset_name": write_rows(folder / "text.jsonl", rows),
        "eval_dataset_name": write_rows(folder / "held_out.jsonl", [{"text": text} for text in HELD_OUT]),
        "tokenizer_name_or_path": tiny_base,
        "pretrain_config": folder / "each.yaml",
        "depth": 1,
        "output_dir": folder / "out",
    }


def baselines(flags, **changes):
    main(["baselines", *as_flags(flags | changes)])
    return json.loads(((flags | changes)["output_dir"] / "results.json").read_bytes())


@pytest.fixture(scope="module")
def found(flags):
    return baselines(flags, sentences=SENTENCES, words=["France", "zebra"])


def test_the_table_has_what_each_saved_model_gives_by_hand(found, flags):
    rows = {row["name"]: row for row in found["language_models"]}
    assert [*rows] == ["mle_2", "add_k_2", "kneser_ney_3", "kneser_ney_5", "feedforward", "rnn", "lstm", "gru", "gpt"]
    size = len("".join(HELD_OUT).encode())
    for name, row in rows.items():
        model, tokenizer = (
            auto.from_pretrained(flags["output_dir"] / name) for auto in (AutoModelForCausalLM, AutoTokenizer)
        )
        texts = [torch.tensor([[0, *tokenizer.encode(text)]]) for text in HELD_OUT]
        nats = sum(model(ids, labels=ids).loss.item() * (ids.shape[1] - 1) for ids in texts)
        assert row["bits_per_byte"] == pytest.approx(nats / math.log(2) / size, rel=1e-4)
        assert nats < 0.5 * math.log(320) * sum(ids.shape[1] - 1 for ids in texts), f"{name} has not learned"
    assert rows["lstm"]["tokens"] == rows["gpt"]["tokens"] == results(flags["output_dir"] / "gpt")["train_tokens"]
    assert (flags["output_dir"] / "baselines.png").read_bytes().startswith(b"\x89PNG")


def test_the_report_keeps_the_users_text_as_text(found, flags):
    report = (flags["output_dir"] / "report.md").read_text(encoding="utf-8")
    assert r"| 2 | one plus \[two\] of \<b\>\| |" in report and "| zebra | (not known) |" in report


def test_word_vectors_are_saved_for_gensim(found, flags):
    for name, own in found["word_vectors"].items():
        vectors = KeyedVectors.load_word2vec_format(flags["output_dir"] / name / "vectors.bin", binary=True)
        assert own["neighbours"]["france"] == [word for word, _ in vectors.most_similar("france", topn=5)]
        assert "好" in vectors


def test_elmo_sees_both_sides_of_a_word_and_the_gpt_only_the_left(found, flags):
    folder = flags["output_dir"]
    same, other_right, other_left = map(elmo_vectors(folder / "lstm", folder / "backward"), SENTENCES)
    halves = [
        [torch.allclose(*pair) for pair in zip(same.chunk(2), v.chunk(2), strict=True)]
        for v in (other_right, other_left)
    ]
    assert halves == [[True, False], [False, True]]
    assert found["contextual_vectors"]["elmo"][0][2] == pytest.approx(float(same @ other_left))
    same, other_right, other_left = map(gpt_vectors(folder / "gpt"), SENTENCES)
    assert torch.equal(same, other_right) and not torch.allclose(same, other_left)
    assert len(AutoTokenizer.from_pretrained(folder / "backward").tokenize(" ecnarF")) == 1


def test_finished_networks_are_kept_and_another_text_is_refused(found, flags, chat_data):
    with before_each_step() as steps:
        again = baselines(flags, models=["gru"], sentences=None, output_dir=flags["output_dir"])
    assert not steps and again["language_models"][0] in found["language_models"]
    with pytest.raises(SystemExit, match="another text or tokenizer"):
        baselines(flags, models=["mle"], dataset_name=chat_data)
    with pytest.raises(SystemExit, match="word vectors of another text"):
        baselines(flags, models=["cbow"], dataset_name=chat_data)
    assert baselines(flags, models=["cbow"])["word_vectors"]["cbow"]["words"] == found["word_vectors"]["cbow"]["words"]


def test_an_unseen_ngram_makes_maximum_likelihood_infinite(flags, tmp_path, capsys):
    unseen = write_rows(tmp_path / "unseen.jsonl", [{"text": "two one"}])
    found = baselines(flags, models=["mle"], eval_dataset_name=unseen, output_dir=tmp_path / "out")
    assert found["language_models"][0]["bits_per_byte"] is None and "| mle_2 | ∞ |" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"orders": [0], "k": 0}, "--k must be above 0; --orders must be"),
        ({"models": ["translator"]}, "needs --parallel_file"),
        ({"models": ["gru"], "words": ["a"]}, "--words needs cbow or skip_gram"),
        ({"sentences": ["a [b]", "no mark"]}, "mark one word"),
        ({"analogy_file": "missing.txt"}, "missing.txt"),
        ({"eval_dataset_name": None, "eval_fraction": 0}, "nothing to compare on"),
    ],
)
def test_bad_input_is_explained_before_any_training(flags, tmp_path, changes, message):
    with pytest.raises(SystemExit, match=message):
        baselines(flags, output_dir=tmp_path, **changes)
    assert not [*tmp_path.glob("[!.]*")]


def test_counts_that_would_not_fit_and_a_folder_in_use_are_refused(flags, tmp_path, monkeypatch):
    monkeypatch.setattr(language_models, "free_memory", lambda _: 1000)
    with pytest.raises(SystemExit, match="counting 5-grams may take"):
        baselines(flags, output_dir=tmp_path / "out")
    with pytest.raises(SystemExit, match="is not empty"):
        baselines(flags, output_dir=tmp_path)


def test_pretrain_resumes_a_network_exactly_and_refuses_counts(found, flags, tiny_base, tmp_path):
    own = {"architecture": "lstm", "depth": 1, "tokenizer_name_or_path": tiny_base, "config": flags["pretrain_config"]}
    job = Job("pretrain", None, flags["dataset_name"], own | {"max_steps": 4, "bf16": True})
    stop_after(2, job, tmp_path / "resumed")
    assert_same_weights(job(tmp_path / "resumed"), job(tmp_path / "unbroken"))
    with pytest.raises(SystemExit, match="n-gram model"):
        Job("pretrain", flags["output_dir"] / "mle_2", flags["dataset_name"])(tmp_path / "counts")


def test_the_fast_loss_and_its_gradients_are_those_of_each_document_alone():
    model = NeuralForCausalLM(NeuralConfig(vocab_size=20, hidden_size=8, intermediate_size=8))
    fast = compute_loss(model, [torch.tensor(ids).numpy() for ids in ([3, 4, 0, 5, 6, 7], [8, 9, 1])], 0)
    documents = [torch.tensor([ids]) for ids in ([3, 4, 0], [0, 5, 6, 7], [8, 9, 1])]
    plain = sum(model(ids, labels=ids).loss * (ids.shape[1] - 1) for ids in documents)
    torch.testing.assert_close(fast, plain)
    gradients = (torch.autograd.grad(loss, [*model.parameters()]) for loss in (fast, plain))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)
