import os
import shutil

import pytest

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Tiny models gain nothing from threads, and test processes that spin on each other's cores lose a lot.
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"  # read when the kernels are imported


@pytest.fixture(scope="session")
def tiny_base(tmp_path_factory):
    from support.recipes import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny_base"))


@pytest.fixture(scope="session")
def chat_data(tmp_path_factory):
    from support.recipes import preference_rows, write_rows

    return write_rows(tmp_path_factory.mktemp("chat_data") / "pairs.jsonl", preference_rows(64))
