"""The contract with torch's private name."""

import torch

from inkgpt.modeling.inference.torch_internals import int8_linear


def test_the_int8_product_scales_each_output():
    torch.manual_seed(0)
    x, weight, scales = torch.randint(-2, 3, (3, 32)), torch.randint(-2, 3, (5, 32)), 2.0 ** torch.arange(5)
    assert torch.equal(int8_linear(x.float(), weight.to(torch.int8), scales.bfloat16()).float(), x @ weight.T * scales)
