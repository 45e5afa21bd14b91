import random

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, DynamicCache, pipeline

from inkgpt import InkGPTForCausalLM, InkGPTForSequenceClassification, InkGPTForTokenClassification, InkGPTModel
from inkgpt.modeling import optimize_model, preset
from inkgpt.modeling.layers_inkgpt import InkGPTSinusoidalEmbedding
from support.recipes import SHAPE, tiny_config
from support.tokenizers import tiny_tokenizer

FAMILIES = ["classic", "gpt1", "gpt2", "tiny"]
HEADS = {
    InkGPTModel: transformers.AutoModel,
    InkGPTForCausalLM: AutoModelForCausalLM,
    InkGPTForSequenceClassification: transformers.AutoModelForSequenceClassification,
    InkGPTForTokenClassification: transformers.AutoModelForTokenClassification,
}


def build(family="tiny", model_class=InkGPTForCausalLM, **changes):
    torch.manual_seed(0)
    sizes = {"vocab_size": 320, "max_position_embeddings": 256, "initializer_range": 0.2}
    return model_class(preset(family, **SHAPE | sizes | changes)).eval()


def ids(*shape):
    return torch.randint(1, 320, shape, generator=torch.Generator().manual_seed(sum(shape)))


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


@pytest.fixture(params=[(family, attention) for family in FAMILIES for attention in ("sdpa", "eager")], ids="-".join)
def model(request):
    return build(request.param[0], attn_implementation=request.param[1])


@pytest.mark.parametrize(
    ("name", "published", "tolerance"),
    [
        ("gpt1", 116_534_784, 0),
        ("gpt2", 124_439_808, 0),
        ("gpt2-medium", 354_823_168, 0),
        ("gpt2-large", 774_030_080, 0),
        ("gpt2-xl", 1_557_611_200, 0),
        # From the GPT-3 paper's table of training compute, in rounded millions.
        ("gpt3-125m", 125e6, 0.005),
        ("gpt3-350m", 356e6, 0.005),
        ("gpt3-760m", 760e6, 0.005),
        ("gpt3-1.3b", 1320e6, 0.005),
        ("gpt3-2.7b", 2650e6, 0.005),
        ("gpt3-6.7b", 6660e6, 0.005),
        ("gpt3-13b", 12850e6, 0.005),
        ("gpt3-175b", 174600e6, 0.005),
    ],
)
def test_presets_have_the_published_sizes(name, published, tolerance):
    with torch.device("meta"):
        count = InkGPTForCausalLM(preset(name)).num_parameters()
    assert abs(count - published) <= tolerance * published


def test_a_wrong_switch_is_named():
    with pytest.raises(Exception, match="norm_type is 'batch'"):
        tiny_config(norm_type="batch")


def test_sinusoids_are_the_papers():
    waves = InkGPTSinusoidalEmbedding(tiny_config())(torch.tensor([[3]]))[0, 0] * 32**0.5
    angle = torch.tensor(3 / 10_000 ** (4 / 32))
    close(waves[4:6], torch.stack((angle.sin(), angle.cos())))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("model_class", HEADS)
def test_reloading_changes_nothing(tmp_path, family, tied, model_class):
    model = build(family, model_class, tie_word_embeddings=tied)
    model.save_pretrained(tmp_path)
    for loader in (model_class, HEADS[model_class]):
        loaded = loader.from_pretrained(tmp_path)
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
        close(loaded(ids(2, 9))[0], model(ids(2, 9))[0])


@pytest.mark.filterwarnings("ignore:.*past_key_values")
@pytest.mark.parametrize("name", ["cache", "past_key_values"])
def test_two_cached_parts_equal_the_whole(model, name):
    tokens, cache = ids(2, 12), DynamicCache(config=model.config)
    parts = [model(part, **{name: cache}).logits for part in tokens.split([7, 4, 1], dim=1)]
    close(torch.cat(parts, dim=1), model(tokens).logits)


@pytest.mark.parametrize("use_cache", [True, False])
def test_padding_on_either_side_changes_nothing(model, use_cache):
    draw, tokens, mask = random.Random(0), ids(6, 12), torch.zeros(6, 12, dtype=torch.long)
    for row in mask:
        start = draw.randrange(6)
        row[start : draw.randrange(start + 1, 13)] = 1
    logits = model(tokens, mask, use_cache=use_cache).logits
    for row, real, got in zip(tokens, mask.bool(), logits, strict=True):
        close(got[real], model(row[real][None]).logits[0])


def test_no_arithmetic_is_spent_on_padding():
    model, seen = optimize_model(build()), []
    model.model.layers[0].mlp.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].shape[:2].numel()))
    model(ids(2, 8), torch.tensor([[1] * 8, [1] * 2 + [0] * 6]), use_cache=False)
    assert seen == [10]


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("with_mask", [True, False])
def test_packed_documents_do_not_see_each_other(model, use_cache, with_mask):
    lengths = [5, 1, 110, 3]
    tokens, positions = ids(1, sum(lengths)), torch.cat([torch.arange(n) for n in lengths])[None]
    packed = model(tokens, torch.ones_like(tokens) if with_mask else None, positions, use_cache=use_cache).logits
    close(packed, torch.cat([model(document).logits for document in tokens.split(lengths, dim=1)], dim=1))


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"use_cache": False}], ids=str)
def test_generate_is_greedy_decoding_of_each_row_alone(model, options):
    tokens, mask = ids(2, 6), torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]])
    generated = model.generate(tokens, attention_mask=mask, max_new_tokens=5, pad_token_id=0, **options)
    for row, real, got in zip(tokens, mask.bool(), generated, strict=True):
        sequence = row[real]
        for _ in range(5):
            sequence = torch.cat((sequence, model(sequence[None]).logits[0, -1:].argmax(-1)))
        assert got[-5:].tolist() == sequence[-5:].tolist()


def test_continuous_batching_matches_generate():
    model, prompts = build(), [ids(7).tolist(), ids(3).tolist()]
    settings = transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1)
    small = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
    expected = [model.generate(torch.tensor([prompt]), max_new_tokens=4)[0, -4:].tolist() for prompt in prompts]
    outputs = model.generate_batch(prompts, settings, continuous_batching_config=small, progress_bar=False)
    assert [output.generated_tokens for output in outputs.values()] == expected


def test_pipeline_continues_text(tmp_path):
    model, tokenizer = build(), tiny_tokenizer()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    expected = model.generate(**tokenizer("Hello", return_tensors="pt"), max_new_tokens=4)[0].tolist()
    (output,) = pipeline("text-generation", str(tmp_path))(
        "Hello", max_new_tokens=4, do_sample=False, return_tensors=True
    )
    assert output["generated_token_ids"] == expected


def test_attentions_and_hidden_states_keep_the_batch_shape():
    model, mask = build(attn_implementation="eager"), torch.tensor([[1] * 5, [1, 1, 1, 0, 0]])
    out = model(ids(2, 5), mask, output_attentions=True, output_hidden_states=True, use_cache=False)
    assert [state.shape for state in out.hidden_states] == [(2, 5, 32)] * 3
    assert [weights.shape for weights in out.attentions] == [(2, 4, 5, 5)] * 2
    close(out.attentions[0].tril().sum(-1), torch.ones(2, 4, 5))


def test_activation_checkpointing_recomputes_and_keeps_the_gradients():
    def gradients(checkpointing):
        model, calls = build().train(), []
        model.model.layers[0].self_attn.register_forward_hook(lambda *_: calls.append(1))
        if checkpointing:
            model.activation_checkpointing_enable()
        model(ids(2, 8), torch.tensor([[1] * 8, [1] * 5 + [0] * 3]), labels=ids(2, 8), use_cache=False).loss.backward()
        return len(calls), [parameter.grad for parameter in model.parameters()]

    (plain_calls, plain), (calls, recomputed) = gradients(False), gradients(True)
    assert (plain_calls, calls) == (1, 2)
    close(recomputed, plain)


@pytest.mark.parametrize("tied", [True, False])
def test_resizing_keeps_the_old_logits(tied):
    model = build(tie_word_embeddings=tied)
    before = model(ids(1, 6)).logits
    model.resize_token_embeddings(330)
    after = model(ids(1, 6)).logits
    assert after.shape[-1] == model.config.vocab_size == 330
    close(after[..., :320], before)


def test_a_peft_adapter_merges_to_the_same_logits():
    config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    adapted = get_peft_model(build(), config)
    expected = adapted(ids(2, 6)).logits
    assert not torch.allclose(expected, build()(ids(2, 6)).logits)
    close(adapted.merge_and_unload()(ids(2, 6)).logits, expected)


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_reward_is_read_at_the_last_real_token_when_pad_is_eos(side):
    model = build(model_class=InkGPTForSequenceClassification, num_labels=1, pad_token_id=0, eos_token_id=0)
    turns = torch.tensor([5, 6, 0, 7, 8, 0])
    expected = model.score(model.model(turns[None]).last_hidden_state[:, -1])
    padding = (3, 0) if side == "left" else (0, 3)
    padded, mask = (torch.nn.functional.pad(row, padding)[None] for row in (turns, torch.ones_like(turns)))
    close(model(turns[None]).logits, expected)
    close(model(padded, mask).logits, expected)
