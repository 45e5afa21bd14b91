import os
import shutil

import pytest
import torch

from inkgpt.modeling.inference import Engine, batching, compiled
from support.engines import LIMITS, PROMPTS, plain_greedy, random_model


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("INKGPT_CACHE", str(tmp_path))


@pytest.fixture
def attempts(monkeypatch):
    """Stands in for a machine with no C++ compiler."""
    seen = []

    def fail(decoder, batched):
        seen.append(batched)
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr(compiled, "export_step", fail)
    return seen


@pytest.mark.skipif(not shutil.which(os.environ.get("CXX", "g++")), reason="needs a C++ compiler")
@pytest.mark.parametrize(("name", "batch_size"), [("tiny", 4), ("gpt2", 1)])
def test_compiled_steps_give_the_plain_replies_and_are_found_again(name, batch_size, tmp_path, monkeypatch):
    monkeypatch.setattr(batching, "FIRST_REPLY_CAPACITY", 1)
    monkeypatch.setattr(compiled, "STEPS_BEFORE_FORECAST", 2)
    monkeypatch.setattr(compiled, "WORTH_COMPILING_SECONDS", 0)  # so that it compiles in mid-reply
    model = random_model(name)
    engine = Engine(model, dtype=torch.float32, batch_size=batch_size)
    if not compiled.can_compile(engine.decoder, batch_size > 1):
        pytest.skip("batches are compiled on x86 only")
    assert engine.generate_ids(PROMPTS, max_new_tokens=LIMITS) == plain_greedy(model)
    assert len(list(tmp_path.iterdir())) == 1
    uneven, limits = [list(range(length)) for length in (30, 1, 200, 61, 32)], [5, 40, 4, 9, 3]  # they cross pages
    assert engine.generate_ids(uneven, max_new_tokens=limits) == plain_greedy(model, uneven, limits)

    monkeypatch.delattr(compiled, "export_step")
    model.model.layers[1].mlp.down_proj.weight.data.neg_()
    engine.refresh()
    for reused in (engine, Engine(model, dtype=torch.float32, batch_size=batch_size)):
        assert reused.generate_ids(PROMPTS, max_new_tokens=LIMITS) == plain_greedy(model)
        assert reused.steps.kernels[batch_size > 1] is not None


def test_a_short_job_does_not_compile(attempts):
    Engine(random_model()).generate_ids([[1]], max_new_tokens=40)
    assert attempts == []


def test_without_a_compiler_it_tries_once_and_still_works(attempts, caplog):
    model = random_model()
    engine = Engine(model, dtype=torch.float32, compile=True, batch_size=1)
    compiled.step_path(engine.decoder, False).write_text("a damaged file")
    for _ in range(2):
        assert engine.generate_ids(PROMPTS, max_new_tokens=LIMITS) == plain_greedy(model)
    assert attempts == [False]
    assert "No working C++ compiler" in caplog.text


def test_models_that_compute_differently_do_not_share_code():
    changes = [{}, {"norm_eps": 0.1}, {"hidden_act": "relu"}, {"norm_position": "post"}, {"qk_norm": False}]
    changes += [{"position_embedding_type": "learned"}, {"mlp_bias": True}, {"norm_type": "layer"}]
    engines = [Engine(random_model(**change)) for change in changes] + [Engine(random_model(), "int8")]
    assert len({compiled.step_path(engine.decoder, False) for engine in engines}) == len(engines)
    deeper = Engine(random_model(num_hidden_layers=3))
    assert compiled.step_path(deeper.decoder, False) == compiled.step_path(engines[0].decoder, False)
