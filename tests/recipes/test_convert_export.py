import subprocess
import sys

import pytest
import torch
from huggingface_hub import ModelCard
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
)

from inkgpt.modeling import InkGPTForCausalLM, preset
from inkgpt.modeling.baselines import NeuralConfig
from inkgpt.modeling.checkpoints import from_stock
from inkgpt.recipes import convert, export
from support.stock_models import stock_config, stock_model
from support.tokenizers import tiny_tokenizer, tokenizer_with_template

TEXT = "The capital of France is  Paris.\n\n你好，世界 12345!"
LOAD_WITHOUT_INKGPT = """
import sys
sys.modules["inkgpt"] = None
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
for folder in sys.argv[1:]:
    ids, expected = torch.load(folder + ".pt")
    assert AutoTokenizer.from_pretrained(folder, trust_remote_code=False).encode(%a) == ids[0].tolist()
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False)
    torch.testing.assert_close(model(ids).logits, expected, atol=1e-4, rtol=0)
    print(type(model).__name__)
"""


def run(script, source, folder, *flags):
    script.main(["--model_name_or_path", str(source), "--output_dir", str(folder), *flags])
    return folder


def saved(model, folder, tokenizer=None):
    model.save_pretrained(folder)
    (tokenizer or tiny_tokenizer()).save_pretrained(folder)
    return folder


def test_converted_folders_match_and_exports_load_without_inkgpt(tmp_path):
    exports, classes = [], []
    for name in ("gpt1", "gpt2", "llama3", "qwen2", "qwen3"):
        stock = stock_model(name)
        source = saved(stock, tmp_path / name)
        (source / "README.md").write_text("---\nlicense: mit\n---\n")
        ids = torch.tensor([AutoTokenizer.from_pretrained(source).encode(TEXT)])
        expected = stock(ids).logits.detach()

        converted = run(convert, source, tmp_path / f"{name}-ink")
        ours = AutoModelForCausalLM.from_pretrained(converted)
        assert type(ours) is InkGPTForCausalLM
        assert AutoTokenizer.from_pretrained(converted).encode(TEXT) == ids[0].tolist()
        torch.testing.assert_close(ours(ids).logits, expected, atol=1e-4, rtol=0)

        (converted / "all_results.json").write_text('{"eval_loss": 1.5}')
        exported = run(export, converted, tmp_path / f"{name}-out", "--format", "transformers")
        assert not [path for path in exported.iterdir() if path.suffix == ".py" or path.name.startswith(".")]
        card = ModelCard.load(exported / "README.md")
        assert (card.data.license, "| source.eval_loss | 1.5 |" in card.text) == ("mit", True)
        torch.save((ids, expected), f"{exported}.pt")
        exports.append(exported)
        classes.append(type(stock).__name__)
    fresh = subprocess.run([sys.executable, "-c", LOAD_WITHOUT_INKGPT % TEXT, *exports], capture_output=True, text=True)
    assert fresh.stdout.split() == classes, fresh.stderr


@pytest.mark.parametrize("auto_class", [AutoModelForSequenceClassification, AutoModelForTokenClassification])
def test_reward_and_value_heads_go_both_ways(tmp_path, auto_class):
    stock, ids = stock_model("gpt2", auto_class, num_labels=1), torch.tensor([[5, 6, 7]])
    converted = run(convert, saved(stock, tmp_path / "stock"), tmp_path / "ink")
    for folder in (converted, run(export, converted, tmp_path / "out")):
        torch.testing.assert_close(auto_class.from_pretrained(folder)(ids).logits, stock(ids).logits, atol=1e-4, rtol=0)


def test_an_exported_reward_model_scores_batches_alike_when_end_of_turn_was_the_pad(tmp_path):
    tokenizer = tokenizer_with_template("llama3")
    tokenizer.pad_token = tokenizer.eos_token = "<|eot_id|>"
    tokens = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    ours = from_stock(stock_model("llama3", AutoModelForSequenceClassification, num_labels=1, **tokens))
    folder = run(export, saved(ours, tmp_path / "ink", tokenizer), tmp_path / "out")

    chats = [[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": text}] for text in ("a", TEXT)]
    batch = AutoTokenizer.from_pretrained(folder).apply_chat_template(chats, padding=True, return_tensors="pt")
    alone = [ours(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits for chat in chats]
    scores = AutoModelForSequenceClassification.from_pretrained(folder)(**batch).logits
    torch.testing.assert_close(scores, torch.cat(alone), atol=1e-4, rtol=0)


def test_the_dtype_is_kept_unless_asked_for(tmp_path):
    source = saved(stock_model("llama").bfloat16(), tmp_path / "stock")
    assert AutoModelForCausalLM.from_pretrained(run(convert, source, tmp_path / "a")).dtype == torch.bfloat16
    widened = run(export, tmp_path / "a", tmp_path / "b", "--dtype", "float32")
    assert AutoModelForCausalLM.from_pretrained(widened).dtype == torch.float32


@pytest.mark.parametrize("script", [convert, export])
def test_a_folder_in_use_is_never_overwritten(tmp_path, script):
    source = saved(from_stock(stock_model("llama")), tmp_path)
    before = {path: path.read_bytes() for path in source.iterdir()}
    with pytest.raises(SystemExit, match="is not empty"):
        run(script, source, source)
    assert {path: path.read_bytes() for path in source.iterdir()} == before


@pytest.mark.parametrize(
    ("script", "config", "cause"),
    [
        (convert, stock_config("gpt2", scale_attn_weights=False), "scale_attn_weights is False"),
        (convert, stock_config("gpt2", architectures=["GPT2ForQuestionAnswering"]), "GPT2ForQuestionAnswering"),
        (export, preset("classic"), "sinusoidal"),
        (export, stock_config("gpt2"), "needs no export"),
        (export, NeuralConfig(), "is a classic baseline"),
    ],
)
def test_refusals_need_only_the_config(tmp_path, script, config, cause):
    config.save_pretrained(tmp_path / "source")
    with pytest.raises(SystemExit, match=cause):
        run(script, tmp_path / "source", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_export_whose_tokenizer_would_be_overridden_is_refused(tmp_path):
    source = saved(from_stock(stock_model("qwen2")), tmp_path / "ink")
    with pytest.raises(SystemExit, match="Qwen2Tokenizer, which splits text differently"):
        run(export, source, tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["openai-community/gpt2", "openai-community/openai-gpt", "HuggingFaceTB/SmolLM2-135M"])
@torch.no_grad()
def test_real_checkpoints(tmp_path, name):
    def behaviour(source):
        tokenizer = AutoTokenizer.from_pretrained(source)
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        ids = torch.tensor([tokenizer.encode(TEXT + " A long time ago, in a village by the sea, there lived" * 8)])
        prompt = tokenizer("The history of printing begins", return_tensors="pt")
        text = tokenizer.decode(model.generate(**prompt, max_new_tokens=32, do_sample=False)[0])
        return ids.tolist(), text, model(ids).logits

    ids, text, expected = behaviour(name)
    converted = run(convert, name, tmp_path / "ink")
    for folder in (converted, run(export, converted, tmp_path / "out")):
        *same, logits = behaviour(folder)
        difference = (logits - expected).abs().max().item()
        print(f"{name} {folder.name}: logits of {len(ids[0])} tokens differ by at most {difference:.1e}")
        assert same == [ids, text]
        assert difference < 1e-3
        assert ModelCard.load(folder / "README.md").data.base_model == name
