import random

import datasets
import pytest

from support.recipes import WORDS, write_rows
from support.runs import Job


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.getbasetemp() / "packed")


@pytest.fixture(autouse=True)
def no_collecting(monkeypatch):
    """Between tiny runs there is nothing to free, and a collection takes as long as a run."""
    monkeypatch.setattr("gc.collect", lambda *_: 0)


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """Documents that go round one list of words from a random place, so there is something to learn."""
    draw = random.Random(0)
    spans = ((draw.randrange(len(WORDS)), draw.randint(3, 40)) for _ in range(200))
    rows = [{"text": f"{n} " + " ".join((WORDS * 5)[start : start + size])} for n, (start, size) in enumerate(spans)]
    return write_rows(tmp_path_factory.mktemp("text") / "text.jsonl", rows)


@pytest.fixture(scope="session")
def job(text, tiny_base):
    flags = {"depth": 1, "tokenizer_name_or_path": tiny_base, "max_length": 32, "per_device_train_batch_size": 4}
    return Job("pretrain", None, text, flags | {"max_steps": 6, "logging_steps": 1})
