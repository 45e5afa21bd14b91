import gc
import logging

import pytest

from support.gpu import HAS_CUDA, simulate_cuda


@pytest.fixture
def cuda_path(monkeypatch, caplog):
    """The path that a GPU takes. A test fails if any part of it falls back."""
    pytest.importorskip("triton")
    if not HAS_CUDA:
        simulate_cuda(monkeypatch)
    with caplog.at_level(logging.INFO, "inkgpt"):
        yield
    messages = [record.getMessage() for record in caplog.get_records("call")]
    fallbacks = ("Triton kernel failed", "not compiled", "Decoding goes on without")
    assert not [text for text in messages if any(fallback in text for fallback in fallbacks)]
    gc.collect()
