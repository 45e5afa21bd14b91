import math
import random
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import get_cosine_schedule_with_warmup

from inkgpt.modeling import InkGPTConfig, InkGPTForCausalLM
from inkgpt.modeling.checkpoints import to_stock
from inkgpt.modeling.presets import PRESETS, of_depth
from inkgpt.recipes.training.pretraining import loss as losses
from inkgpt.recipes.training.pretraining.arguments import CorpusArguments
from inkgpt.recipes.training.pretraining.budget import Budget
from inkgpt.recipes.training.pretraining.corpus import Packer, load_corpus
from inkgpt.recipes.training.pretraining.first_weights import word_vectors
from inkgpt.recipes.training.pretraining.mixture import Mixture
from inkgpt.recipes.training.pretraining.muon import Muon, orthogonalize
from inkgpt.recipes.training.pretraining.operations import weights_in_products
from inkgpt.recipes.training.pretraining.scaling_law import Rung, ScalingLaw, parameters_at
from inkgpt.recipes.training.pretraining.spikes import is_spike
from support.recipes import tiny_config, write_rows
from support.tokenizers import tiny_tokenizer


def write_texts(path, texts):
    return str(write_rows(path, [{"text": text} for text in texts]))


@pytest.mark.parametrize("bos", [None, "<s>"])
@pytest.mark.parametrize("length", [1, 7, 500])
def test_every_token_is_a_target_exactly_once(tmp_path, bos, length):
    draw, tokenizer = random.Random(length), tiny_tokenizer(bos)
    texts = ["".join(draw.choices("ab 你好\n", k=draw.randint(1, 30))) + "." for _ in range(12)]
    data = CorpusArguments(dataset_name=write_texts(tmp_path / "a.jsonl", texts))
    windows = list(load_corpus(data, tokenizer, length, hold_out=False).train["input_ids"])
    whole = "".join(f"{bos or ''}{text}<|endoftext|>" for text in texts)
    assert tokenizer.decode([token for window in windows for token in window[1:]]) == whole.removeprefix(bos or "")
    assert [window[0] for window in windows[1:]] == [window[-1] for window in windows[:-1]]
    assert {len(window) for window in windows[:-1]} <= {length + 1}


def test_a_separator_spelled_out_in_a_text_stays_text(tmp_path):
    data = CorpusArguments(dataset_name=write_texts(tmp_path / "a.jsonl", ["a <|endoftext|> b"]))
    (window,) = load_corpus(data, tiny_tokenizer(), 99, hold_out=False).train["input_ids"]
    assert [place for place, token in enumerate(window) if token == 0] == [0, len(window) - 1]


def test_text_is_packed_once_and_again_when_it_changes(tmp_path, monkeypatch):
    packed, pack = [], Packer.pack
    monkeypatch.setattr(Packer, "pack", lambda *args: packed.append(1) or pack(*args))
    for words, times in (("packed once", 1), ("packed once", 1), ("packed anew", 2)):
        data = CorpusArguments(dataset_name=write_texts(tmp_path / "a.jsonl", [words]))
        assert load_corpus(data, tiny_tokenizer(), 8).train.cache_files
        assert len(packed) == times


def test_one_long_book_gives_held_out_passages_that_are_not_trained_on(tmp_path):
    words, tokenizer = [f"w{number}" for number in range(8000)], tiny_tokenizer()
    (tmp_path / "book.txt").write_text(" ".join(words))
    corpus = load_corpus(CorpusArguments(dataset_name=str(tmp_path / "book.txt"), eval_fraction=0.2), tokenizer, 64)
    trained, held_out = (
        tokenizer.decode([token for ids in part["input_ids"] for token in ids[1:]], skip_special_tokens=True)
        for part in (corpus.train, corpus.eval)
    )
    assert held_out and sum(corpus.eval["bytes"]) == len(held_out)
    assert sorted(trained.split() + held_out.split()) == sorted(words)


def test_a_source_too_small_to_hold_out_from_is_named(tmp_path, caplog):
    names = [write_texts(tmp_path / f"{count}.jsonl", map(str, range(count))) for count in (200, 1)]
    corpus = load_corpus(CorpusArguments(dataset_name=names), tiny_tokenizer(), 8)
    assert set(corpus.eval["source"]) == {0}
    assert "No passage of 1.jsonl is held out" in caplog.text and "No passage of 200" not in caplog.text


def draw_from(tmp_path, steps, **weights):
    texts = [" ".join(map(str, range(60))), "".join(chr(0x4E00 + number) for number in range(20))]
    names = [write_texts(tmp_path / f"{number}.jsonl", [text]) for number, text in enumerate(texts)]
    corpus = load_corpus(CorpusArguments(dataset_name=names, **weights), tiny_tokenizer(), 4, hold_out=False)
    rows = []
    mixture = Mixture(corpus, 1, 0, {}, lambda: len(rows) / count)
    count = steps(len(mixture))
    for _ in range(count):
        rows += mixture.next_rows()
    return np.array(rows), corpus.source_sizes


def test_each_epoch_has_every_window_once_in_a_new_order(tmp_path):
    first, second = draw_from(tmp_path, lambda epoch: 2 * epoch)[0].reshape(2, -1).tolist()
    assert sorted(first) == sorted(second) == list(range(len(first))) and first != second


def test_the_shares_move_from_the_first_weights_to_the_final_ones(tmp_path):
    rows, sizes = draw_from(tmp_path, lambda _: 1000, dataset_weights=[9, 1], final_dataset_weights=[0, 1])
    by_fifths = (rows < sizes[0]).reshape(5, -1).mean(1)
    assert by_fifths == pytest.approx([0.81, 0.63, 0.45, 0.27, 0.09], abs=0.01)
    uses = Counter(rows[rows >= sizes[0]]).values()
    assert max(uses) - min(uses) <= 1


def test_a_source_may_start_at_a_weight_of_0(tmp_path):
    rows, sizes = draw_from(tmp_path, lambda _: 1000, dataset_weights=[0, 1], final_dataset_weights=[1, 0])
    assert (rows < sizes[0]).reshape(5, -1).mean(1) == pytest.approx([0.1, 0.3, 0.5, 0.7, 0.9], abs=0.01)


@pytest.mark.parametrize(
    ("first", "final", "message"),
    [([0, 1], None, "positive"), ([0, 1], [0, 2], "never be read"), ([-1, 5], [9, 1], "--dataset_weights must not")],
)
def test_weights_that_make_no_curriculum_are_refused(first, final, message):
    with pytest.raises(ValueError, match=message):
        CorpusArguments(dataset_name=["a", "b"], dataset_weights=first, final_dataset_weights=final)


@pytest.mark.parametrize("opener", [0, None])
@pytest.mark.parametrize("is_training", [False, True])
def test_loss_and_gradients_equal_stock_qwen3s_on_each_document_alone(opener, is_training):
    torch.manual_seed(0)
    model = InkGPTForCausalLM(tiny_config(initializer_range=0.2)).train(is_training)
    stock = to_stock(InkGPTForCausalLM(tiny_config()))
    stock.load_state_dict(model.state_dict())
    windows = [[5, 6, 0, 7, 8, 0, 9], [0, 3, 4, 5, 6, 7, 0]]
    alone = windows if opener is None else [[5, 6, 0], [0, 7, 8, 0], [0, 9], windows[1]]
    expected = sum(stock(ids, labels=ids).loss * (ids.shape[1] - 1) for ids in (torch.tensor([row]) for row in alone))
    loss = losses.compute_loss(model, np.array(windows), opener)
    (expected / 3).backward()
    (loss / 3).backward()
    torch.testing.assert_close(loss, expected)
    gradients = ({name: weight.grad for name, weight in each.named_parameters()} for each in (model, stock))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("shape", [(2, 16, 48), (2, 48, 16)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_orthogonalizing_keeps_the_singular_vectors_and_evens_the_values(shape, dtype):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    matrices = left * torch.logspace(-3, -4.2, 16) @ right
    inner = left.mT @ orthogonalize(matrices.to(dtype)).float() @ right.mT
    torch.testing.assert_close(inner, torch.eye(16).expand(2, -1, -1), atol=0.35, rtol=0)
    assert not orthogonalize(torch.zeros(shape, dtype=dtype)).any()


def test_muon_follows_torchs_muon_and_adamw():
    torch.manual_seed(0)
    ours, theirs = ([torch.zeros(48, 16), torch.zeros(5)] for _ in range(2))
    groups = [{"params": ours[:1], "muon_momentum": 0.9}, {"params": ours[1:]}]
    optimizers = [Muon(groups, torch.float32, lr=0.1, weight_decay=0.5)]
    optimizers.append(torch.optim.Muon(theirs[:1], lr=0.1, weight_decay=0.5, momentum=0.9))
    optimizers.append(torch.optim.AdamW(theirs[1:], lr=0.1, weight_decay=0.5))
    for _ in range(4):
        for own, other in zip(ours, theirs, strict=True):
            own.grad = torch.randn_like(own)
            other.grad = own.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours[1], theirs[1])
    assert (ours[0] - theirs[0]).norm() < 0.25 * theirs[0].norm()  # both only approach the orthogonal matrix


def test_tokens_with_like_neighbours_get_like_vectors():
    torch.manual_seed(0)
    draw = np.random.default_rng(0)
    kinds = draw.choice(3, 6000, p=[0.1, 0.8, 0.1]).cumsum() % 3  # three kinds of five tokens mostly take turns
    vectors = word_vectors(5 * kinds + draw.integers(5, size=6000), 16, 32)
    same_kind = torch.block_diag(*[torch.ones(5, 5)] * 3).bool()
    likeness = vectors[:15] @ vectors[:15].T
    assert likeness[same_kind].min() > likeness[~same_kind].max() + 0.3 and not vectors[15].any()


def test_schedules_by_steps_and_by_the_clock():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    cosine = get_cosine_schedule_with_warmup(optimizer, 0, 100).lr_lambdas[0]
    for budget in (Budget(100, math.inf), Budget(math.inf, 200), Budget(100, 9000)):
        assert [budget.rate("cosine", 0, n, 2 * n) for n in range(100)] == pytest.approx(list(map(cosine, range(100))))
        linear = [budget.rate("linear", 0.1, step, 2 * step) for step in (1, 4, 20, 65, 100)]
        assert linear == pytest.approx([0.2, 0.5, 1, 0.5, 0])
        assert budget.rate("linear", 4, 1, 2) == 0.5
        assert (budget.last_step(10, 20, 2), budget.last_step(100, 201, 2)) == (100, 100)


def test_a_spike_is_skipped_and_a_new_level_is_accepted():
    carried, calm = {}, [3 + 0.1 * math.sin(step) for step in range(20)]
    verdicts = [is_spike(carried, loss, 0) for loss in [*calm, 3.25, 6, 3, math.nan, 3, *[9] * 7]]
    assert verdicts == [False] * 21 + [True, False, True, False] + [True] * 5 + [False] * 2


def test_a_rare_harder_source_is_skipped_only_once():
    carried = {}
    verdicts = [is_spike(carried, 5 + step / 1000 if step % 90 == 89 else 3, step) for step in range(400)]
    assert [step for step, skipped in enumerate(verdicts) if skipped] == [89]


def test_the_dial_passes_through_the_presets_and_counts_its_parameters():
    assert (of_depth(4), of_depth(8)) == (PRESETS["tiny"], PRESETS["small"])
    for depth in (1, 2, 3):
        model = InkGPTForCausalLM(InkGPTConfig(**of_depth(depth) | {"vocab_size": 320}))
        matrices = sum(weight.numel() for weight in model.parameters() if weight.ndim == 2)
        assert parameters_at(depth, 320) == weights_in_products(model) == matrices


def test_the_fit_recovers_a_known_law_and_its_best_size():
    true, draw = ScalingLaw(1.69, 406.4, 0.34, 410.7, 0.28), random.Random(0)
    grid = [(size, tokens) for size in (1e6, 4e6, 2e7) for tokens in (1e7, 1e8, 1e9)]
    law = ScalingLaw.fit([Rung(0, *point, true.loss(*point) + draw.gauss(0, 0.002)) for point in grid])
    assert law.loss(1e9, 2e10) == pytest.approx(true.loss(1e9, 2e10), rel=0.02)
    by_calculus = (0.34 * 406.4 / (0.28 * 410.7)) ** (1 / 0.62) * (1e20 / 6) ** (0.28 / 0.62)
    assert true.best_for(1e20, 32768).parameters == pytest.approx(by_calculus, rel=0.15)
    with pytest.raises(ValueError, match="does not fall"):
        ScalingLaw.fit([Rung(0, size, tokens, math.log(size * tokens)) for size, tokens in grid])
