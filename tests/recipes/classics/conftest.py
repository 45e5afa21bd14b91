import datasets
import pytest


@pytest.fixture(scope="module", autouse=True)
def own_cache_and_no_collecting(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.getbasetemp() / "packed")
        patch.setattr("gc.collect", lambda *_: 0)  # between tiny runs it takes as long as a run
        yield
