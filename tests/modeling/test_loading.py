import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from inkgpt import InkGPTForCausalLM
from inkgpt.modeling.inference import Engine
from inkgpt.modeling.loading import load_model, load_tokenizer
from support.stock_models import stock_model


def test_a_bfloat16_stock_checkpoint_becomes_ours_in_float32(tmp_path):
    stock_model("llama").bfloat16().save_pretrained(tmp_path)
    model = load_model(tmp_path, attn_implementation="eager")
    assert (type(model), model.dtype, model.config._attn_implementation) == (InkGPTForCausalLM, torch.float32, "eager")


def test_another_family_runs_as_its_stock_class_and_says_so(tmp_path, caplog):
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt_neox", vocab_size=64, **shape)).save_pretrained(tmp_path)
    with caplog.at_level("INFO", "inkgpt"):
        assert type(Engine(tmp_path).model).__name__ == "GPTNeoXForCausalLM"
    assert "stock class" in caplog.text


def test_a_reward_model_without_a_trained_head_is_refused(tiny_base):
    with pytest.raises(ValueError, match=r"not a trained reward model.*score\.weight"):
        load_model(tiny_base, "reward")


def test_missing_pieces_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        load_model(tmp_path / "typo")
    with pytest.raises(FileNotFoundError, match=r"no config\.json"):
        load_model(tmp_path)
    stock_model("gpt2").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="tokenizer"):
        load_tokenizer(tmp_path)


def test_an_adapter_alone_and_cut_weights_are_named(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="only an adapter"):
        load_model(tmp_path)
    stock_model("gpt2").save_pretrained(tmp_path / "cut")
    weights = tmp_path / "cut" / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(ValueError, match="cut are damaged"):
        load_model(tmp_path / "cut")
