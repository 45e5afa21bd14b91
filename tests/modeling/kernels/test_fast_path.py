"""`optimize_model` against the plain class, for architectures that InkGPT does not convert."""

import copy
import logging
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForSequenceClassification

import inkgpt
from inkgpt.modeling import scoring
from inkgpt.modeling.kernels import span_attention, verification
from inkgpt.modeling.kernels.cpu import onednn
from inkgpt.modeling.kernels.fast_path import get_fast_path
from support.architectures import ARCHITECTURES, PACKED, build_architecture

LENGTHS = [23, 9, 17, 2]


def build_padded_inputs(side="right", width=25):
    input_ids = torch.randint(1, 336, (len(LENGTHS), width), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(width) < torch.tensor(LENGTHS)[:, None]
    mask = mask.flip(1) if side == "left" else mask
    labels = input_ids.masked_fill(~mask | (mask.cumsum(1) == 1), -100)
    return {"input_ids": input_ids, "attention_mask": mask.long(), "labels": labels}


def compute_gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return loss.detach(), {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=2e-4)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_loss_and_gradients_equal_the_plain_class(model_type):
    plain, inputs = build_architecture(model_type).train(), build_padded_inputs()
    model = inkgpt.optimize_model(copy.deepcopy(plain))
    assert get_fast_path(model).packs == (model_type in PACKED)
    assert get_fast_path(model).transform is not None
    expected = compute_gradients(plain, plain(**inputs).loss)
    assert_close(compute_gradients(model, model(**inputs).loss), expected)
    rows = [ids[:length] for ids, length in zip(inputs["input_ids"].tolist(), LENGTHS, strict=True)]
    assert_close(compute_gradients(model, -scoring.compute_log_probs(model, rows, rows).mean()), expected)


@pytest.mark.parametrize("model_type", ["gemma2", "gpt_oss", "phi", "mistral"])
@pytest.mark.parametrize("chunk_tokens", [7, 1024])
def test_shared_prefixes_and_temperature_equal_each_row_alone(monkeypatch, model_type, chunk_tokens):
    monkeypatch.setattr(span_attention, "CHUNK_TOKENS", chunk_tokens)
    monkeypatch.setattr(onednn, "MIN_LINEAR_SIZE", 8)
    plain, draw = build_architecture(model_type).train(), random.Random(0)
    model, system = copy.deepcopy(plain), draw.choices(range(336), k=6)
    prompts = [system + draw.choices(range(336), k=length) for length in (0, 7, 3)]
    groups = [[prompt + draw.choices(range(336), k=draw.randint(1, 9)) for _ in range(3)] for prompt in prompts]
    rows = [ids for group in groups for ids in group]
    batch = scoring.build_batch(groups, model)
    actual = scoring.compute_log_probs_at(model, batch, *batch.locate_labels(rows), temperature=0.7)
    tables = [(plain(torch.tensor([ids])).logits[0] / 0.7).log_softmax(-1) for ids in rows]
    expected = torch.cat([table[range(len(ids) - 1), ids[1:]] for table, ids in zip(tables, rows, strict=True)])
    weights = torch.randn(len(expected)) / len(expected)
    assert batch.inputs["input_ids"].numel() == sum(map(len, rows)) - 2 * sum(map(len, prompts)) - 2 * len(system)
    assert_close(compute_gradients(model, actual @ weights), compute_gradients(plain, expected @ weights))


@pytest.mark.parametrize("model_type", ["gemma2", "granite", "qwen3_moe"])
def test_padding_costs_no_arithmetic(model_type):
    model = inkgpt.optimize_model(build_architecture(model_type)).train()

    def count_flops(width):
        with FlopCounterMode(display=False) as counter:
            model(**build_padded_inputs(width=width)).loss.backward()
        return counter.get_total_flops()

    assert count_flops(25) == count_flops(200) > 0


@pytest.mark.parametrize("side", ["left", "right"])
def test_logits_and_router_loss_keep_the_shape_of_the_batch(side):
    plain, inputs = build_architecture("qwen3_moe", output_router_logits=True).eval(), build_padded_inputs(side)
    actual, expected = inkgpt.optimize_model(copy.deepcopy(plain))(**inputs), plain(**inputs)
    is_real = inputs["attention_mask"].bool()
    assert_close(actual.logits[is_real], expected.logits[is_real])
    assert_close((actual.loss, actual.aux_loss), (expected.loss, expected.aux_loss))


@pytest.mark.parametrize("model_type", ["gpt2", "opt"])  # they count positions by column, and by the mask
def test_left_padding_gets_the_positions_of_the_plain_class(model_type):
    plain, inputs = build_architecture(model_type, ffn_dim=96).eval().base_model, build_padded_inputs("left")
    is_real = inputs.pop("labels") != -100
    actual, expected = (model(**inputs)[0] for model in (inkgpt.optimize_model(copy.deepcopy(plain)), plain))
    assert_close(actual[is_real], expected[is_real])
    assert not actual[:, 0].any()


@pytest.mark.parametrize("change", ["loss_term", "loss_function", "head_hook", "ignore_index", "is_causal", "padding"])
def test_a_loss_that_is_not_the_plain_one_is_kept(change):
    options = {"z_loss_coefficient": 0.1, "attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_chunk_size": 8}
    plain = build_architecture("bamba", **options) if change == "loss_term" else build_architecture("mistral")
    inputs, losses = build_padded_inputs(), []
    inputs |= {
        "ignore_index": {"labels": inputs["labels"].clamp(min=0), "ignore_index": 0},
        "is_causal": {"is_causal": False},
        "padding": {"labels": inputs["input_ids"]},
    }.get(change, {})
    for model in (inkgpt.optimize_model(copy.deepcopy(plain)), plain):
        if change == "loss_function":
            model.loss_function = lambda logits, **_: logits[0].square().mean(-1)[:2].sum()
        if change == "head_hook":
            model.lm_head.register_forward_hook(lambda _, __, logits: 3 * logits)
        losses.append(model.train()(**inputs).loss)
    assert_close(*losses)


def test_threads_and_replicas_can_share_a_model():
    plain, inputs = build_architecture("mistral").eval(), build_padded_inputs()
    model = inkgpt.optimize_model(copy.deepcopy(plain))
    with ThreadPoolExecutor(3) as pool:
        losses = [*pool.map(lambda index: model(**inputs, use_cache=index % 2 == 0).loss, range(40))]
    assert_close(losses, [plain(**inputs).loss] * 40)
    replica = model._replicate_for_data_parallel()
    assert replica.forward.__self__ is replica


def test_restarting_positions_separate_documents():
    plain, input_ids = build_architecture("mistral"), build_padded_inputs()["input_ids"][:1]
    positions = torch.cat((torch.arange(10), torch.arange(15)))[None]
    actual = inkgpt.optimize_model(copy.deepcopy(plain))(input_ids, position_ids=positions, use_cache=False).logits
    assert_close(actual, torch.cat([plain(part).logits for part in input_ids.split([10, 15], dim=1)], dim=1))


def test_activation_checkpointing_recomputes_with_packed_attention():
    plain, inputs, calls = build_architecture("gemma2").train(), build_padded_inputs(), []
    model = inkgpt.optimize_model(copy.deepcopy(plain))
    model.activation_checkpointing_enable()
    model.model.layers[0].self_attn.register_forward_hook(lambda *_: calls.append(1))
    assert_close(compute_gradients(model, model(**inputs).loss), compute_gradients(plain, plain(**inputs).loss))
    assert len(calls) == 2


def test_a_classifier_scores_each_row_at_its_last_token():
    plain = build_architecture("gemma2", AutoModelForSequenceClassification, num_labels=3, pad_token_id=0).eval()
    model, inputs = inkgpt.optimize_model(copy.deepcopy(plain)), build_padded_inputs()
    rows = [ids[:length] for ids, length in zip(inputs["input_ids"].tolist(), LENGTHS, strict=True)]
    expected = torch.cat([plain(torch.tensor([ids])).logits for ids in rows])
    assert get_fast_path(model).packs
    assert_close(scoring.compute_class_logits(model, [[ids] for ids in rows]), expected)
    assert_close(model(inputs["input_ids"] * inputs["attention_mask"], inputs["attention_mask"]).logits, expected)


def test_generating_saving_and_copying_are_unchanged(tmp_path):
    plain, inputs = build_architecture("gemma3_text").eval(), build_padded_inputs("left")
    model = pickle.loads(pickle.dumps(copy.deepcopy(inkgpt.optimize_model(copy.deepcopy(plain)))))
    options = {"attention_mask": inputs["attention_mask"], "max_new_tokens": 8, "pad_token_id": 0}
    assert torch.equal(model.generate(inputs["input_ids"], **options), plain.generate(inputs["input_ids"], **options))
    assert len(model(**inputs, output_hidden_states=True).hidden_states) == 3
    for name, each in (("plain", plain), ("optimized", model)):
        each.save_pretrained(tmp_path / name)
    assert all(path.read_bytes() == (tmp_path / "optimized" / path.name).read_bytes() for path in tmp_path.glob("p*/*"))


def test_a_leak_that_the_config_does_not_declare_is_found(monkeypatch, caplog):
    monkeypatch.setattr(verification, "PACKABLE_LAYER_TYPES", {"conv", "full_attention"})
    model = build_architecture("lfm2")
    model.model.layers[0].conv.out_proj.weight.data *= 1e-6  # far below the tolerance of a comparison
    with caplog.at_level(logging.INFO, "inkgpt"):
        assert not get_fast_path(model).packs
    assert "Lfm2ForCausalLM runs on padded batches" in caplog.text


@pytest.mark.parametrize("fault", ["head", "wrong_result", "exception"])
def test_a_fast_path_that_disagrees_is_logged_and_left_off(monkeypatch, caplog, fault):
    def attend(self, query, *_):
        if fault == "exception":
            raise RuntimeError("no kernel image")
        return query

    model, inputs = build_architecture("granite").train(), build_padded_inputs()
    expected = model(**inputs).loss
    if fault == "head":
        monkeypatch.setattr("inkgpt.modeling.kernels.heads.DIVISOR_FIELDS", ())
    else:
        monkeypatch.setattr(span_attention.SpanMask, "attend", attend)
    with caplog.at_level(logging.INFO, "inkgpt"):
        inkgpt.optimize_model(model)
    assert {"head": "its head", "wrong_result": "differ", "exception": "no kernel image"}[fault] in caplog.text
    rows = [ids[:length] for ids, length in zip(inputs["input_ids"].tolist(), LENGTHS, strict=True)]
    assert_close(model(**inputs).loss, expected)
    assert_close(-scoring.compute_log_probs(model, rows, rows).mean(), expected)
