import pytest
import torch
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    MistralConfig,
)

from inkgpt.modeling import PRESETS, InkGPTForCausalLM, InkGPTForTokenClassification, preset
from inkgpt.modeling.checkpoints import NotConvertible, config_from_stock, config_to_stock, from_stock, to_stock
from support.engines import random_model
from support.stock_models import STOCK_MODELS, stock_config, stock_model

IDS = torch.randint(2, 320, (2, 40), generator=torch.Generator().manual_seed(0))
SMALL = {"vocab_size": 320, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@torch.no_grad()
def logits(model):
    return model(IDS).logits


def greedy(model):
    return model.generate(IDS[:1, :5], max_new_tokens=8, do_sample=False).tolist()


@pytest.mark.parametrize("name", STOCK_MODELS)
def test_import_and_export_keep_logits_and_greedy_text(name):
    stock = stock_model(name)
    stock.generation_config.repetition_penalty = 1.5
    expected, text = logits(stock), greedy(stock)
    ours = from_stock(stock)
    back = to_stock(ours)
    assert (type(ours), type(back)) == (InkGPTForCausalLM, type(stock))
    assert ours.num_parameters() == back.num_parameters() == stock.num_parameters()
    for model in (ours, back, stock):
        torch.testing.assert_close(logits(model), expected, atol=1e-4, rtol=0)
        assert greedy(model) == text
    assert all(torch.equal(weight, stock.state_dict()[key]) for key, weight in back.state_dict().items())


@pytest.mark.parametrize("name", ["gpt1", "gpt2", "llama", "qwen2", "qwen3"])
def test_reward_heads_keep_their_scores_offset_and_input_form(name):
    settings = {"num_labels": 1, "pad_token_id": 1, "score_offset": 0.5, "reward_input_form": "text"}
    stock = stock_model(name, AutoModelForSequenceClassification, **settings)
    ours = from_stock(stock)
    back = to_stock(ours)
    torch.testing.assert_close(logits(ours), logits(stock) - 0.5, atol=1e-4, rtol=0)
    torch.testing.assert_close(logits(back), logits(stock), atol=1e-4, rtol=0)
    assert {key: getattr(back.config, key) for key in settings} == settings


def test_an_exported_reward_is_read_at_the_end_token_when_that_also_pads():
    ours = from_stock(stock_model("llama", AutoModelForSequenceClassification, num_labels=1, pad_token_id=0))
    ids = torch.tensor([[5, 6, 0]])
    torch.testing.assert_close(to_stock(ours)(ids).logits, ours(ids, attention_mask=torch.ones_like(ids)).logits)


@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen2", "qwen3"])
def test_value_heads_keep_their_values(name):
    stock = stock_model(name, AutoModelForTokenClassification, num_labels=1)
    ours = from_stock(stock)
    for model in (ours, to_stock(ours)):
        torch.testing.assert_close(logits(model), logits(stock), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("name", "copied"), [("llama", ()), ("gpt2", ("q_proj", "k_proj", "v_proj"))])
def test_import_shares_memory_and_keeps_the_dtype(name, copied):
    stock = stock_model(name).bfloat16()
    ours = from_stock(stock)
    places = {weight.data_ptr() for weight in stock.parameters()}
    for key, weight in ours.named_parameters():
        assert (weight.dtype, weight.is_contiguous(), weight.requires_grad) == (torch.bfloat16, True, True)
        assert weight.data_ptr() in places or key.split(".")[-2] in copied


def test_a_stock_model_still_saves_after_it_is_imported(tmp_path):
    stock = stock_model("gpt2")
    expected = logits(stock)
    from_stock(stock)
    stock.save_pretrained(tmp_path)
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), expected)


def test_a_head_that_the_config_wrongly_calls_tied_survives():
    stock = stock_model("llama3")
    stock.config.tie_word_embeddings = True
    ours = from_stock(stock)
    assert not ours.config.tie_word_embeddings
    torch.testing.assert_close(logits(ours), logits(stock), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "settings", "named"),
    [
        ("gpt1", {"afn": "tanh"}, "afn"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"activation_function": "prelu"}, "activation_function"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type is 'dynamic'"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"sliding_window": 8}, "sliding_window"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "modeling_own.Own"}}, "auto_map"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, "sliding_attention"),
        ("qwen3", {"token_classification_bias": False}, "token_classification_bias"),
    ],
)
def test_a_setting_that_we_cannot_reproduce_is_refused_by_name(name, settings, named):
    with pytest.raises(NotConvertible, match=named):
        config_from_stock(stock_config(name, **settings))


def test_a_window_that_no_layer_uses_is_accepted():
    stock = stock_model("qwen2", use_sliding_window=True, sliding_window=4, max_window_layers=2)
    torch.testing.assert_close(logits(from_stock(stock)), logits(stock), atol=1e-4, rtol=0)


def test_other_families_and_heads_are_refused():
    with pytest.raises(NotConvertible, match="model_type is 'mistral'"):
        config_from_stock(MistralConfig())
    with pytest.raises(NotConvertible, match="GPT2Model has no"):
        from_stock(stock_model("gpt2", AutoModel))
    with pytest.raises(NotConvertible, match="no value head for openai-gpt"):
        to_stock(InkGPTForTokenClassification(preset("gpt1", **SMALL, intermediate_size=64)))


@pytest.mark.parametrize("name", sorted(set(PRESETS) - {"classic"}))
def test_presets_export_with_the_same_parameter_count(name):
    config = preset(name, num_hidden_layers=1)
    with torch.device("meta"):
        ours, stock = InkGPTForCausalLM(config), AutoModelForCausalLM.from_config(config_to_stock(config))
    assert stock.config.model_type == {"gpt1": "openai-gpt", "gpt2": "gpt2", "gpt3": "gpt2"}.get(name[:4], "qwen3")
    assert stock.num_parameters() == ours.num_parameters()


@pytest.mark.parametrize(
    ("name", "settings", "named"),
    [
        ("classic", {}, "gpt2, cannot have position_embedding_type='sinusoidal'"),
        ("gpt2", {"num_key_value_heads": 2}, "num_key_value_heads=2"),
        ("gpt2", {"head_dim": 8}, "head_dim=8"),
        ("gpt1", {"hidden_act": "gelu"}, "hidden_act|norm_position"),
        ("tiny", {"mlp_bias": True}, "qk_norm|mlp_bias"),
        ("tiny", {"norm_type": "layer"}, "qwen3, cannot have norm_type='layer'"),
    ],
)
def test_an_architecture_with_no_stock_class_is_refused_by_name(name, settings, named):
    with pytest.raises(NotConvertible, match=named):
        config_to_stock(preset(name, **settings))


ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"]}


@pytest.mark.parametrize(
    ("switches", "model_type"),
    [
        ({}, "qwen3"),
        (ALTERNATING, "qwen3"),
        (ALTERNATING | {"qk_norm": False, "qkv_bias": True}, "qwen2"),
        ({"qk_norm": False}, "mistral"),
        (ALTERNATING | {"qk_norm": False}, "ministral"),
    ],
)
def test_a_sliding_window_survives_saving_and_export(tmp_path, switches, model_type):
    input_ids = torch.arange(12)[None]
    random_model(sliding_window=3, **switches).save_pretrained(tmp_path / "inkgpt")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "inkgpt")
    to_stock(model).save_pretrained(tmp_path / "stock")
    stock, expected = AutoModelForCausalLM.from_pretrained(tmp_path / "stock"), model(input_ids).logits
    assert stock.config.model_type == model_type
    torch.testing.assert_close(stock(input_ids).logits, expected, atol=1e-4, rtol=1e-4)
    for options in ({}, {"cache_implementation": "static"}):
        assert torch.equal(*(each.generate(input_ids, max_new_tokens=6, **options) for each in (model, stock)))
    without_window = random_model(**{name: value for name, value in switches.items() if name != "layer_types"})
    assert (without_window(input_ids).logits - expected).abs().max() > 0.1


def test_a_sliding_window_is_not_dropped_by_a_class_that_has_none():
    with pytest.raises(NotConvertible, match="gpt2 class cannot have sliding_window=3"):
        to_stock(random_model("gpt2", sliding_window=3))
