"""A frozen base with fewer bits, for LoRA: NF4 through bitsandbytes (QLoRA, arXiv:2305.14314), or int8."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from inkgpt.modeling.kernels.hardware import get_compute_dtype

BITS_PER_WEIGHT = {4: 4.13, 8: 8.01}  # with their scales


def quantize_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Int8 weights, and one bfloat16 scale for each output."""
    scales = (weight.abs().amax(dim=1).float() / 127).clamp(min=1e-30).bfloat16()
    return weight.div(scales[:, None].float()).round_().clamp_(-127, 127).to(torch.int8), scales


def dequantize_int8(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The weights are scaled and not the outputs, since a sum of unscaled codes overflows float16."""
    return codes.to(dtype).mul_(scales[:, None])


class Int8Linear(nn.Linear):
    """PEFT takes it for the layer that it replaces."""

    codes: Tensor
    scales: Tensor

    def __init__(self, weight: Tensor, bias: nn.Parameter) -> None:
        nn.Module.__init__(self)
        (self.out_features, self.in_features), self.bias = weight.shape, bias
        codes, scales = quantize_int8(weight)
        self.register_buffer("codes", codes, persistent=False)
        self.register_buffer("scales", scales, persistent=False)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return nn.Parameter(dequantize_int8(self.codes, self.scales, torch.float32), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        y = Int8Matmul.apply(x.to(get_compute_dtype(x)), self.codes, self.scales)
        return y if self.bias is None else y + self.bias.to(y.dtype)


class Int8Matmul(torch.autograd.Function):
    """Dequantizes again in the backward pass, since saving the weights would undo the gain."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        ctx.save_for_backward(codes, scales)
        return F.linear(x, dequantize_int8(codes, scales, x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        codes, scales = ctx.saved_tensors
        return grad @ dequantize_int8(codes, scales, grad.dtype), None, None


def quantize_linear(linear: nn.Linear, bits: int, device: torch.device, compute_dtype: torch.dtype) -> nn.Linear:
    weight = linear.weight.detach().to(device)
    if bits == 8:
        return Int8Linear(weight, linear.bias)
    import bitsandbytes

    layer = bitsandbytes.nn.LinearNF4(linear.in_features, linear.out_features, False, compute_dtype, device="meta")
    # bitsandbytes dequantizes to the dtype that it was given, and quantizes when the parameter is moved.
    layer.weight = bitsandbytes.nn.Params4bit(weight.to(compute_dtype), False, quant_type="nf4", module=layer).to(
        device
    )
    layer.bias = linear.bias
    return layer


def is_quantized(module: nn.Module) -> bool:
    weight = module._parameters.get("weight")
    return isinstance(module, Int8Linear) or (weight is not None and not weight.is_floating_point())


def prepare_for_training(module: Any, compute_dtype: torch.dtype) -> None:
    if hasattr(module, "compute_dtype"):  # a 4-bit layer of bitsandbytes
        module.compute_dtype, module.compute_type_is_set = compute_dtype, True
        module.support_avx512bf16_for_cpu = False  # or an evaluation would repack it into a form with no backward pass


def dequantize_linear(module: Any) -> nn.Linear:
    """A float32 copy of a quantized layer."""
    from peft.utils.integrations import dequantize_module_weight

    linear = nn.Linear(module.in_features, module.out_features, bias=False, device="meta")
    linear.weight = nn.Parameter(dequantize_module_weight(module).float(), requires_grad=False)
    vars(linear)["source_cls"] = getattr(module, "source_cls", None)  # what bitsandbytes' layer replaced
    if module.bias is not None:
        linear.bias = nn.Parameter(module.bias.float(), requires_grad=False)
    return linear
