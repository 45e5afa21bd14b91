"""Each classic model saves, loads, scores and generates as a GPT does."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from inkgpt.modeling.baselines import (
    ARCHITECTURES,
    SMOOTHINGS,
    NeuralConfig,
    NeuralForCausalLM,
    NgramConfig,
    NgramForCausalLM,
)
from inkgpt.modeling.inference import Engine
from inkgpt.modeling.loading import load_model
from inkgpt.modeling.scoring import compute_log_probs
from support.recipes import save_tiny_model
from support.tokenizers import CORPUS, tiny_tokenizer

TEXTS = [[0, *tiny_tokenizer().encode(text)] for text in CORPUS[:4]]


def new_model(kind):
    torch.manual_seed(0)
    if kind in SMOOTHINGS:
        return NgramForCausalLM.from_tokens(np.concatenate(TEXTS), 0, NgramConfig(vocab_size=320, smoothing=kind))
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "initializer_range": 0.5}
    return NeuralForCausalLM(NeuralConfig(vocab_size=320, architecture=kind, **sizes)).eval()


@pytest.fixture(scope="module", params=[*SMOOTHINGS, *ARCHITECTURES])
def model(request):
    return new_model(request.param)


@torch.no_grad()
def next_logits(model, ids):
    return model(torch.tensor([ids])).logits[0, -1]


def test_it_loads_as_it_was_saved(model, tmp_path):
    save_tiny_model(tmp_path, model)
    for loaded in (load_model(tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path)):
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
        assert torch.equal(next_logits(loaded, TEXTS[0]), next_logits(model, TEXTS[0]))
    with pytest.raises(ValueError, match="can only be a language model"):
        load_model(tmp_path, "reward", new_head=True)


def test_a_batch_scores_as_each_prefix_does_alone(model):
    alone = [next_logits(model, ids[:end]).log_softmax(0)[ids[end]] for ids in TEXTS for end in range(1, len(ids))]
    torch.testing.assert_close(compute_log_probs(model, TEXTS, TEXTS), torch.stack(alone))
    ids = torch.tensor(TEXTS[:1])
    torch.testing.assert_close(model(ids, labels=ids).loss, -torch.stack(alone[: ids.shape[1] - 1]).mean())


def test_padding_anywhere_changes_nothing(model):
    mask = torch.rand(20, 12, generator=torch.Generator().manual_seed(0)) < 0.7
    ids = torch.tensor(TEXTS[1])[mask.cumsum(1)].masked_fill(~mask, 7)
    for row, real, logits in zip(ids, mask, model(ids, mask.long()).logits, strict=True):
        torch.testing.assert_close(logits[real], model(row[real][None]).logits[0])


def test_the_engine_and_generate_follow_the_logits(model, tmp_path):
    prompts = [TEXTS[0][:2], TEXTS[1][:7]]
    expected = [[*prompt] for prompt in prompts]
    for ids in expected * 5:
        ids.append(int(next_logits(model, ids).argmax()))
    engine = Engine(save_tiny_model(tmp_path, model), dtype=torch.float32)
    assert engine.generate_ids(prompts, max_new_tokens=5) == [ids[-5:] for ids in expected]
    assert model.generate(torch.tensor(prompts[:1]), max_new_tokens=5).tolist() == expected[:1]
    assert model.generate(torch.tensor(prompts[:1]), max_new_tokens=5, num_beams=2).shape == (1, 7)
    narrow = Engine(tmp_path, dtype=torch.bfloat16)
    assert len(narrow.generate_ids(prompts, max_new_tokens=3, temperature=1.0, top_p=0.9)[1]) == 3


def test_counts_are_not_rounded_by_a_narrow_type(tmp_path):
    model = new_model("kneser_ney")
    narrow = load_model(save_tiny_model(tmp_path, model), dtype=torch.bfloat16)
    assert torch.equal(next_logits(narrow, TEXTS[0]), next_logits(model, TEXTS[0]))


@pytest.mark.parametrize(("kind", "reach"), [("feedforward", 4), ("rnn", 6), ("lstm", 6), ("gru", 6)])
def test_how_far_back_each_network_sees(kind, reach):
    model, ids = new_model(kind), [1, 2, 3, 4, 5, 6]
    changed = [[*ids[:place], 9, *ids[place + 1 :]] for place in range(6)]
    assert sum(not torch.equal(next_logits(model, other), next_logits(model, ids)) for other in changed) == reach


def test_a_folder_loads_without_inkgpt(tmp_path, monkeypatch):
    models = {tmp_path / kind: new_model(kind) for kind in ("kneser_ney", "gru")}
    for folder, model in models.items():
        save_tiny_model(folder, model)
    script = """
import sys, torch, transformers
for folder in sys.argv[1:]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    print(model(torch.tensor([[0, 5]])).logits[0, -1, 9].item())
assert "inkgpt" not in sys.modules
"""
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    printed = subprocess.run([sys.executable, "-c", script, *models], check=True, stdout=subprocess.PIPE).stdout
    assert [*map(float, printed.split())] == pytest.approx([next_logits(m, [0, 5])[9].item() for m in models.values()])
