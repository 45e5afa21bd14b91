"""Write a model in float32 with its adapter merged, a decoder layer at a time, so that it is never whole in memory."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from peft.tuners import lora
from safetensors import safe_open
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from inkgpt.modeling.kernels.fast_path import get_decoder_layers, get_transformers_model
from inkgpt.modeling.kernels.peft_forward import merge_adapter
from inkgpt.modeling.kernels.placement import convert_to_float32

MIN_SHARD_BYTES = 550_000_000  # a 135M model is one file
MAX_SHARD_COUNT = 64


@torch.no_grad()
def save_merged_model(wrapped_model: nn.Module, directory: Path) -> None:
    """`wrapped_model` may have an adapter or quantized layers. It is unusable afterwards."""
    model = get_transformers_model(wrapped_model)
    for owner, name in ((model, "hf_quantizer"), (model, "_weight_conversions"), (model.config, "quantization_config")):
        vars(owner).pop(name, None)  # they describe the checkpoint that was read, and not the one that is written
    shard_bytes = max(MIN_SHARD_BYTES, 4 * model.num_parameters() // MAX_SHARD_COUNT)
    layers, pending = set(get_decoder_layers(model)), dict[str, Tensor]()
    with tempfile.TemporaryDirectory(dir=directory) as scratch:
        shards: list[Path] = []

        def write_shard() -> None:
            shards.append(Path(scratch) / str(len(shards)))
            model.save_pretrained(shards[-1], state_dict=dict(pending), max_shard_size=2**62)
            pending.clear()

        for name, layer in [*model.named_modules()]:
            if layer in layers:
                merge_layer(layer)
                pending |= layer.state_dict(prefix=f"{name}.")
                layer.to("meta")
                if sum(tensor.nbytes for tensor in pending.values()) > shard_bytes:
                    write_shard()
        if shards and pending:
            write_shard()
        convert_to_float32(model)
        if isinstance(wrapped_model, PeftModel):
            wrapped_model.merge_and_unload()
        pending |= {name: tensor for name, tensor in model.state_dict().items() if not tensor.is_meta}
        write_shard()
        collect_shards(shards, directory)


def merge_layer(layer: nn.Module) -> None:
    """In float32, since a small update would round away in a 16-bit weight."""
    convert_to_float32(layer)
    child: Any
    for name, child in [*layer.named_modules()][::-1]:  # innermost first: adapters of experts are nested
        if isinstance(child, lora.LoraLayer):
            merge_adapter(child)
            layer.set_submodule(name, child.base_layer)
    for child in layer.modules():
        if getattr(child, "source_cls", None) is Conv1D:  # GPT-2's weights are [inputs, outputs]
            child.weight.data = child.weight.T.contiguous()


def collect_shards(shards: list[Path], directory: Path) -> None:
    """Each shard is a directory that `save_pretrained` wrote. The last has the final config."""
    weight_map, total_size = dict[str, str](), 0
    for number, shard in enumerate(shards if len(shards) > 1 else [], start=1):
        path = (shard / "model.safetensors").rename(directory / f"model-{number:05}-of-{len(shards):05}.safetensors")
        with safe_open(path, "pt") as file:
            weight_map |= dict.fromkeys(file.keys(), path.name)
        total_size += path.stat().st_size
    if weight_map:
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        (directory / "model.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")
    for path in shards[-1].iterdir():
        path.replace(directory / path.name)
