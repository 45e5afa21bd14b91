"""Move a model from its memory-mapped checkpoint to its device, one tensor at a time, each in its final dtype."""

import ctypes
import mmap
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from inkgpt.modeling.kernels import quantization
from inkgpt.modeling.kernels.cpu.allocator import release_freed_memory
from inkgpt.modeling.kernels.heads import get_backbone, get_head, is_scalar_head

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
UNQUANTIZED_LAYERS = ("gate", "router", "shared_expert_gate", "dt_proj")  # small, and sensitive or read directly


@dataclass(frozen=True)
class Placement:
    device: torch.device
    compute_dtype: torch.dtype  # of matmuls
    hidden_dtype: torch.dtype = torch.float32  # of the residual stream, embeddings and norms

    def autocast(self, device: torch.device | None = None) -> AbstractContextManager[Any]:
        if self.compute_dtype == torch.float32:
            return nullcontext()
        return torch.autocast((device or self.device).type, self.compute_dtype)


def choose_placement(device: torch.device, compute_dtype: torch.dtype, process_count: int = 1) -> Placement:
    """One GPU in bfloat16 computes on 16-bit copies. Distributed wrappers must see the float32 weights' gradients,
    and a float16 residual stream can overflow, so those runs use autocast on the float32 weights.
    """
    uses_copies = device.type == "cuda" and compute_dtype == torch.bfloat16 and process_count == 1
    return Placement(device, compute_dtype, compute_dtype if uses_copies else torch.float32)


def get_small_head_parameters(model: Any) -> set[nn.Parameter]:
    """A reward, value or class head, which stays in float32."""
    head: Any = get_head(model)
    is_small = head is not None and (head is not model.get_output_embeddings() or is_scalar_head(head))
    return set(head.parameters()) if is_small else set()


def get_float32_parameters(model: Any) -> set[nn.Parameter]:
    names = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    named = {parameter for name, parameter in model.named_parameters() if any(part in name for part in names)}
    return named | get_small_head_parameters(model)


def choose_dtypes(model: Any, placement: Placement) -> dict[nn.Parameter, torch.dtype]:
    """Trained weights are float32, since small updates round away in less. Frozen ones are cast once, here."""
    dtypes: dict[nn.Parameter, torch.dtype] = {}
    float32_parameters = get_float32_parameters(model)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            # A tied table is met first as the embedding.
            is_matmul = isinstance(module, nn.Linear | Conv1D) or type(module).__name__.endswith("Experts")
            frozen_dtype = placement.compute_dtype if is_matmul else placement.hidden_dtype
            dtype = torch.float32 if parameter.requires_grad or parameter in float32_parameters else frozen_dtype
            dtypes.setdefault(parameter, dtype if parameter.dtype in FLOAT_DTYPES else parameter.dtype)
    return dtypes


def iterate_quantizable_layers(model: Any) -> Iterator[str]:
    for name, module in get_backbone(model).named_modules():
        if type(module) is nn.Linear and name.rpartition(".")[2] not in UNQUANTIZED_LAYERS:
            yield name


def count_placed_bytes(model: Any, placement: Placement, bits: int | None = None) -> int:
    sizes = {weight: weight.numel() * dtype.itemsize for weight, dtype in choose_dtypes(model, placement).items()}
    for name in iterate_quantizable_layers(model) if bits else ():
        weight = get_backbone(model).get_submodule(name).weight
        sizes[weight] = int(weight.numel() * quantization.BITS_PER_WEIGHT[bits or 0] / 8)
    return sum(sizes.values())


def place_model(model: Any, placement: Placement, bits: int | None = None) -> None:
    """With `bits`, the backbone's linear layers are quantized on the way."""
    if bits == 4 or getattr(model, "is_loaded_in_4bit", False):
        release_freed_memory()
    for name in [*iterate_quantizable_layers(model)] if bits else ():
        linear = get_backbone(model).get_submodule(name)
        quantized = quantization.quantize_linear(linear, bits or 0, placement.device, placement.compute_dtype)
        get_backbone(model).set_submodule(name, quantized)
        release_checkpoint_pages(linear.weight)
    if bits == 4:
        model.is_loaded_in_4bit = True  # PEFT chooses its layers by this
    for parameter, dtype in choose_dtypes(model, placement).items():
        if parameter.dtype in FLOAT_DTYPES:
            move_parameter(parameter, placement.device, dtype)
    for module in model.modules():
        quantization.prepare_for_training(module, placement.compute_dtype)
    nn.Module.to(model, placement.device)  # buffers, and weights that the checkpoint holds quantized
    model.config.dtype = torch.float32  # what a checkpoint of the trained weights holds


def convert_to_float32(module: nn.Module) -> None:
    """In place, with quantized layers dequantized."""
    for name, child in [*module.named_modules()]:
        if isinstance(child, nn.Linear) and quantization.is_quantized(child):
            module.set_submodule(name, quantization.dequantize_linear(child))
    for parameter in module.parameters():
        if parameter.is_floating_point():
            move_parameter(parameter, parameter.device, torch.float32)


def move_parameter(parameter: Tensor, device: torch.device, dtype: torch.dtype) -> None:
    """Always out of the checkpoint: while one tensor lives in its memory map, the file stays mapped."""
    source = parameter.data
    parameter.data = source.to(device, dtype, copy=is_in_checkpoint(source))
    release_checkpoint_pages(source)


def is_in_checkpoint(tensor: Tensor) -> bool:
    if sys.platform != "linux" or not tensor.is_cpu:
        return False
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        if b".safetensors" in line or b"/blobs/" in line:  # the Hub's cache names files by their hash
            start, end = (int(address, 16) for address in line.partition(b" ")[0].split(b"-"))
            if start <= tensor.data_ptr() < end:
                return True
    return False


def release_checkpoint_pages(tensor: Tensor) -> None:
    """Pages of a memory map count as resident once read. After this call, `tensor` is read from its file again.

    That discards in-place changes, so call it on an unchanged tensor or on one that is no longer needed.
    """
    start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
    length = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if length > 0 and is_in_checkpoint(tensor):
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
