"""The contract with torch's private names for oneDNN. Small whole numbers make every product exact."""

import pytest
import torch
from torch.nn import functional as F

from inkgpt.modeling.kernels.cpu import onednn


@pytest.fixture(params=[torch.float32, torch.bfloat16])
def operands(request):
    if not onednn.has_kernels(request.param):
        pytest.skip("this CPU has no oneDNN kernels for the type")
    torch.manual_seed(0)
    return [torch.randint(-3, 4, shape).to(request.param) for shape in ((5, 21), (67, 21), (67,))]


def test_it_multiplies_plain_and_packed_weights_and_unpacks_them(operands):
    x, weight, bias = operands
    packed = onednn.pack(weight)
    assert torch.equal(packed.to_dense(), weight)
    for layout in (weight, packed):
        assert torch.equal(onednn.linear(x, layout, bias), F.linear(x, weight, bias))


def test_it_adds_a_term_and_leaves_it_unchanged(operands):
    x, weight, bias = operands
    term = bias.repeat(5, 1)
    for _ in range(2):
        assert torch.equal(onednn.linear_plus(x, onednn.pack(weight), term), F.linear(x, weight, bias))


def test_it_applies_the_tanh_form_of_gelu(operands):
    x, weight, bias = (operand / 4 for operand in operands)
    expected = F.gelu(F.linear(x.float(), weight.float(), bias.float()), approximate="tanh").to(x.dtype)
    torch.testing.assert_close(onednn.linear_gelu(x, onednn.pack(weight), bias), expected)


def test_products_take_operands_of_any_layout(operands):
    x, weight, _ = operands
    for left, right in ((x, weight.T), (weight.T, weight), (x[:, 3:], weight[:18, 1:]), (x[:0].T, weight[:0])):
        assert torch.equal(onednn.product(left, right), left @ right)
