"""Each kernel against dense float64 arithmetic. Without a GPU, Triton's interpreter runs them."""

import itertools
import random

import pytest
import torch

from inkgpt.modeling.kernels import in_place_logprobs, span_attention
from inkgpt.modeling.kernels.cpu import blockwise_attention
from inkgpt.modeling.kernels.heads import LogitTransform
from inkgpt.modeling.kernels.linear_logprobs import compute_target_log_probs
from inkgpt.modeling.kernels.packing import pack_sequences
from support.gpu import DEVICE, KERNEL_DTYPE, assert_relative_error

pytest.importorskip("triton")
from inkgpt.modeling.kernels.cuda import triton_logprobs
from inkgpt.modeling.kernels.cuda.triton_adamw import TritonAdamW
from inkgpt.modeling.kernels.cuda.triton_attention import create_block_sparse_mask

TOLERANCE = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
OPTIONS = {
    "plain": {},
    "window": {"window": 37},
    "softcap": {"softcap": 1.5},
    "sinks": {"has_sinks": True, "window": 70},
    "odd_dim": {"head_dim": 40},
    "value_dim": {"head_dim": 48, "value_dim": 32},
    "dim_128": {"head_dim": 128},
    "dim_256": {"head_dim": 256},
}


def draw_prefix_tree(seed):
    """The packing, and the dense mask and positions that follow from each sequence's token indices."""
    draw, sequences, prefix_lengths = random.Random(seed), [], []
    for _ in range(5):
        previous = len(sequences[-1]) if sequences else 0
        prefix_lengths.append(draw.choice([min(previous, seed % 2 * 9), draw.randint(min(previous, 9), previous)]))
        sequences.append([0] * (prefix_lengths[-1] + draw.choice([1, 20, 64, 90])))
    _, packing, token_indices = pack_sequences(sequences, prefix_lengths, DEVICE)
    distances = torch.full((len(packing.positions),) * 2, -1)
    for indices in map(torch.from_numpy, token_indices):
        distances[indices[:, None], indices] = torch.arange(len(indices))[:, None] - torch.arange(len(indices))
    return packing, distances.to(DEVICE)


def attend_densely(query, key, value, sinks, mask, scale, softcap):
    key, value = (x.double().repeat_interleave(query.shape[1] // key.shape[1], dim=1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.double(), key) * scale
    weights = ((scores / softcap).tanh() * softcap if softcap else scores).exp() * mask
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.double().exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / total, value)


def check_attention(create_mask, dtype, seed, window=None, softcap=None, has_sinks=False, head_dim=16, value_dim=None):
    torch.manual_seed(seed)
    packing, distances = draw_prefix_tree(seed)
    shapes = [(len(distances), *shape) for shape in ((4, head_dim), (2, head_dim), (2, value_dim or head_dim))]
    inputs = [torch.randn(shape, device=DEVICE, dtype=dtype, requires_grad=True) for shape in shapes]
    sinks = torch.randn(4, device=DEVICE, requires_grad=True) if has_sinks else None
    scale, leaves = 1.3 * head_dim**-0.5, [*inputs, sinks] if has_sinks else inputs
    actual = create_mask(packing, window).attend(*inputs, scale, softcap, sinks)
    expected = attend_densely(*inputs, sinks, (distances >= 0) & (distances < (window or 10**6)), scale, softcap)
    grad = torch.randn_like(actual)
    gradients = (torch.autograd.grad(output, leaves, grad.to(output.dtype)) for output in (actual, expected))
    for pair in [(actual, expected), *zip(*gradients, strict=True)]:
        assert_relative_error(*pair, TOLERANCE[dtype])


@pytest.mark.parametrize("options", OPTIONS)
def test_triton_attention(options):
    for seed in range(2):
        check_attention(create_block_sparse_mask, KERNEL_DTYPE, seed, **OPTIONS[options])


@pytest.mark.parametrize("options", ["plain", "window", "softcap", "sinks", "value_dim"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_span_attention(monkeypatch, options, dtype):
    monkeypatch.setattr(span_attention, "CHUNK_TOKENS", 50)
    monkeypatch.setattr(span_attention, "get_merged_span_tokens", lambda _: 30)
    monkeypatch.setattr(blockwise_attention, "QUERY_BLOCK", 32)
    monkeypatch.setattr(blockwise_attention, "MAX_SAVED_BYTES", 128)
    for seed in range(6):
        check_attention(span_attention.SpanMask, dtype, seed, **OPTIONS[options])


def test_triton_attention_drops_the_same_probabilities_in_both_passes():
    torch.manual_seed(0)
    _, packing, _ = pack_sequences([[0] * 32], [0], DEVICE)
    query, key = (torch.randn(32, 2, 32, device=DEVICE, dtype=KERNEL_DTYPE, requires_grad=True) for _ in range(2))
    identity = torch.eye(32, device=DEVICE, dtype=KERNEL_DTYPE)[:, None].repeat(1, 2, 1).requires_grad_()
    causal, leaves = torch.ones(32, 32, device=DEVICE).tril(), (query, key, identity)
    actual = create_block_sparse_mask(packing, None).attend(*leaves, 0.1, dropout=0.25)  # the kept probabilities
    is_kept = actual.detach() > 0
    assert is_kept.sum() / (2 * causal.sum()) == pytest.approx(0.75, abs=0.05)
    probs = attend_densely(query, key, identity.detach(), None, causal, 0.1, None) * is_kept / 0.75
    expected, grad = torch.einsum("qhk,khd->qhd", probs, identity.double()), torch.randn_like(actual)
    gradients = (torch.autograd.grad(output, leaves, grad.to(output.dtype)) for output in (actual, expected))
    for pair in zip(*gradients, strict=True):
        assert_relative_error(*pair, TOLERANCE[KERNEL_DTYPE])


@pytest.mark.parametrize("softcap", [None, 3.0])
@pytest.mark.parametrize("mode", ["trained", "frozen", "new_tokens", "no_grad"])
@pytest.mark.parametrize("backend", ["triton", "sliced"])
def test_log_probability_head(monkeypatch, backend, mode, softcap):
    from peft import LoraConfig, get_peft_model

    monkeypatch.setattr("inkgpt.modeling.kernels.hardware.has_triton", lambda _: backend == "triton")
    monkeypatch.setattr("inkgpt.modeling.kernels.linear_logprobs.get_slice_size", lambda _: 100)
    monkeypatch.setattr(in_place_logprobs, "get_chunk_rows", lambda _: 4)
    monkeypatch.setattr(triton_logprobs, "BLOCK_SIZE", 128)
    torch.manual_seed(0)
    layers = torch.nn.ModuleDict(
        {"head": torch.nn.Linear(32, 301, mode != "new_tokens"), "other": torch.nn.Linear(1, 1)}
    )
    layers.to(DEVICE).requires_grad_(mode == "trained")
    if mode == "new_tokens":
        get_peft_model(layers, LoraConfig(target_modules=["other"], trainable_token_indices={"head": [300, 7]}))
        layers.head.token_adapter.trainable_tokens_delta["default"].data.normal_(std=0.3)
    hidden = (3 * torch.randn(9, 32, device=DEVICE)).requires_grad_()
    targets, weights = torch.tensor([300, 7, 0, 1, 299, 128, 127, 7, 50], device=DEVICE), torch.randn(9, device=DEVICE)
    transform = LogitTransform(0.8, softcap)
    with torch.autocast(DEVICE.type, KERNEL_DTYPE), torch.set_grad_enabled(mode != "no_grad"):
        actual = compute_target_log_probs(layers.head, hidden, targets, transform, temperature=0.7)
    expected = (transform.apply(layers.head(hidden)) / 0.7).log_softmax(-1)[range(9), targets]
    assert_relative_error(actual, expected, TOLERANCE[KERNEL_DTYPE])
    if mode != "no_grad":
        leaves = [hidden, *(weight for weight in layers.head.parameters() if weight.requires_grad)]
        for pair in zip(*(torch.autograd.grad(x @ weights, leaves) for x in (actual, expected)), strict=True):
            assert_relative_error(*pair, TOLERANCE[KERNEL_DTYPE])


def test_adamw_equals_torchs_and_writes_the_copies():
    torch.manual_seed(0)
    expected = [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in ((48, 64), (7,), (33, 5), (16,))]
    actual = [weight.detach().clone().requires_grad_() for weight in expected]
    copies = {weight: torch.empty_like(weight, dtype=KERNEL_DTYPE, requires_grad=False) for weight in actual[:3]}
    reference, optimizer = (
        torch.optim.AdamW([{"params": x[:2]}, {"params": x[2:], "weight_decay": 0}], 0.01, (0.8, 0.9), 1e-3, 0.5)
        for x in (expected, actual)
    )
    optimizer = TritonAdamW(optimizer.param_groups, copies)
    for step, dtype in zip(range(4), itertools.cycle((KERNEL_DTYPE, torch.float32))):
        optimizer.grad_scale = torch.tensor(2.0, device=DEVICE) if step else None
        for index, (own, other) in enumerate(zip(actual, expected, strict=True)):
            own.grad_dtype = None
            own.grad = None if index == step else torch.randn_like(own, dtype=dtype)  # so that step counts differ
            other.grad = None if own.grad is None else own.grad.float() / (2 if step else 1)
        optimizer.step()
        reference.step()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(optimizer.state_dict()["state"], reference.state_dict()["state"])
    torch.testing.assert_close([*copies.values()], [weight.detach().to(KERNEL_DTYPE) for weight in actual[:3]])
