import json

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from inkgpt.recipes.data import DataArguments, load_splits
from support.recipes import preference_rows, results, run_recipe, write_rows


def scores(model, tokenizer, rows):
    """[rows, 2], each text alone, as a user would score it."""

    def encode(row, side):
        whole = row["prompt"] + row[side]
        encoder = tokenizer if isinstance(whole, str) else tokenizer.apply_chat_template
        return encoder(whole, return_tensors="pt")

    return torch.tensor([[model(**encode(row, side)).logits.item() for side in ("chosen", "rejected")] for row in rows])


@pytest.mark.parametrize("use_peft", [False, True])
@pytest.mark.parametrize("form", ["chat", "text"])
def test_the_saved_model_ranks_as_reported_and_is_centred(tiny_base, tmp_path, use_peft, form):
    data = write_rows(tmp_path / "pairs.jsonl", preference_rows(100, chat=form == "chat"))
    flags = {"use_peft": use_peft, "eval_strategy": "epoch", "learning_rate": 5e-3, "num_train_epochs": 3}
    out = run_recipe("reward", tiny_base, data, tmp_path / "out", **flags)
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(out), AutoTokenizer.from_pretrained(out)
    splits = load_splits(DataArguments(data), "preference")
    held_out = scores(model, tokenizer, splits.eval)

    assert results(out)["eval_accuracy"] == (held_out[:, 0] > held_out[:, 1]).float().mean() == 1
    assert results(out)["eval_margin"] == pytest.approx((held_out[:, 0] - held_out[:, 1]).mean().item(), abs=1e-4)
    assert model.config.score_offset != 0
    assert scores(model, tokenizer, splits.train).mean().item() == pytest.approx(0, abs=1e-4)
    assert (model.config.reward_input_form, bool(tokenizer.chat_template)) == (form, form == "chat")
    if use_peft:
        named = json.loads((out / "adapter" / "adapter_config.json").read_text())["base_model_name_or_path"]
        adapted = PeftModel.from_pretrained(AutoModelForSequenceClassification.from_pretrained(named), out / "adapter")
        torch.testing.assert_close(scores(adapted, tokenizer, splits.eval), held_out, atol=1e-4, rtol=1e-4)
