"""The private name of torch that only the engine needs. tests/modeling/inference/test_torch_internals.py pins it."""

import torch
from torch import Tensor


def int8_linear(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    """x: [rows, width], where the width must be a multiple of 16. Only bfloat16 inputs have a vectorised kernel."""
    return torch._weight_int8pack_mm(x.bfloat16().contiguous(), weight, scales)
