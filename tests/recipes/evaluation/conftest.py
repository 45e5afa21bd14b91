import json

import pytest

from support.recipes import save_tiny_model
from support.stock_models import stock_model


@pytest.fixture(scope="session")
def stock_folder(tmp_path_factory):
    """A stock GPT-2 with a context of 128, whose weights are large enough to give it preferences."""
    return save_tiny_model(tmp_path_factory.mktemp("stock") / "gpt2", stock_model("gpt2", vocab_size=320))


@pytest.fixture(scope="session")
def subject(stock_folder):
    from inkgpt.recipes.evaluation.subject import Subject

    return Subject.load(stock_folder)


@pytest.fixture(scope="session")
def stock_log_probs(stock_folder):
    """Of each token but the first, by the stock class alone."""
    import torch
    from transformers import GPT2LMHeadModel

    model = GPT2LMHeadModel.from_pretrained(stock_folder)

    @torch.no_grad()
    def log_probs(ids):
        rows = model(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1)
        return [row[token].item() for row, token in zip(rows, ids[1:], strict=True)]

    return log_probs


@pytest.fixture
def open_task(tmp_path):
    """A task on a file with the given text or rows."""
    from inkgpt.recipes.evaluation import run
    from inkgpt.recipes.evaluation.arguments import EvalArguments

    def opened(name, file, content, **flags):
        text = content if isinstance(content, str) else "".join(json.dumps(row) + "\n" for row in content)
        (tmp_path / file).write_text(text, encoding="utf-8")
        return run.open_task(name, [str(tmp_path / file)], EvalArguments(**flags))

    return opened


@pytest.fixture
def run_eval(tmp_path, monkeypatch):
    from inkgpt.__main__ import main

    monkeypatch.setattr("inkgpt.recipes.evaluation.run.gc.collect", lambda: 0)  # a second each time, for tiny models

    def run(*flags):
        main(["eval", f"--output_dir={tmp_path / 'out'}", *map(str, flags)])
        return json.loads((tmp_path / "out" / "results.json").read_bytes())

    return run
