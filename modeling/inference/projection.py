"""A frozen linear layer, with the fastest product for its precision, layout and number of rows."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from inkgpt.modeling.inference.torch_internals import int8_linear
from inkgpt.modeling.inference.weights import read_weights
from inkgpt.modeling.kernels.cpu import onednn
from inkgpt.modeling.kernels.quantization import quantize_int8

INT8_KERNEL_ROWS = 48  # with more rows, widening the weights first costs less than the int8 kernel's slower arithmetic


@dataclass(frozen=True)
class Precision:
    device: torch.device
    dtype: torch.dtype
    int8: bool = False

    def __str__(self) -> str:
        return f"{self.device}, in {str(self.dtype).removeprefix('torch.')}{' with int8 weights' if self.int8 else ''}"

    @property
    def attention_dtype(self) -> torch.dtype:
        """On a CPU, the library's attention is up to five times as fast in float32 as in bfloat16."""
        return torch.float32 if self.device.type == "cpu" else self.dtype


class Projection(nn.Module):
    weight: Tensor
    bias: Tensor | None
    scales: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None, precision: Precision) -> None:
        super().__init__()
        self.dtype = precision.dtype
        weight, scales = weight.to(precision.device), None
        if precision.int8:
            weight, scales = quantize_int8(weight)
        self.register_buffer("weight", weight if precision.int8 else weight.to(self.dtype))
        self.register_buffer("scales", scales)
        self.register_buffer("bias", None if bias is None else bias.to(precision.device, self.dtype))
        self.can_pack = onednn.supports(self.weight)
        self.packed = False

    @classmethod
    def of(cls, *linears: nn.Module, precision: Precision) -> "Projection":
        """One product that gives the outputs of all the `linears`, side by side."""
        parts = [read_weights(linear) for linear in linears]
        bias = torch.cat([part["bias"] for part in parts]) if "bias" in parts[0] else None
        weights = [part["weight"] if precision.int8 else part["weight"].to(precision.dtype) for part in parts]
        return cls(torch.cat(weights), bias, precision)

    def pack(self, packed: bool = True) -> None:
        """Library products are twice as fast on packed weights, but only plain ones can be read by generated code."""
        if self.can_pack and packed != self.packed:
            self.weight = onednn.pack(self.weight) if packed else self.weight.to_dense()
            self.packed = packed

    def forward(self, x: Tensor) -> Tensor:
        """[rows, inputs] → [rows, outputs]"""
        if not self.packed and torch.compiler.is_exporting():
            return self.multiply_and_sum(x)
        if self.can_pack:
            return onednn.linear(x.to(self.dtype), self.weight, self.bias)
        if self.scales is None:
            return F.linear(x.to(self.dtype), self.weight, self.bias)
        if x.is_cpu and len(x) <= INT8_KERNEL_ROWS and x.shape[1] % 16 == 0:
            return self.add_bias(int8_linear(x, self.weight, self.scales))
        return self.add_bias(F.linear(x.to(self.dtype), self.weight.to(self.dtype)) * self.scales)

    def multiply_and_sum(self, x: Tensor) -> Tensor:
        """For one row the compiler turns this into a loop that runs at the speed of memory.

        Four parts of the matrix are summed in one loop, so that no addition waits for the one before it.
        """
        y = torch.cat([(part.float() * x.float()).sum(-1) for part in self.weight.chunk(4)])[None]
        return self.add_bias(y if self.scales is None else y * self.scales)

    def add_bias(self, y: Tensor) -> Tensor:
        return y if self.bias is None else y + self.bias
