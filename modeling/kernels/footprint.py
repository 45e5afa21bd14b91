"""The memory that a training step takes. Activations are measured on one short row, so any architecture is covered."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from inkgpt.modeling.kernels import hardware, linear_logprobs, span_attention
from inkgpt.modeling.kernels.cpu import blockwise_attention
from inkgpt.modeling.kernels.fast_path import get_decoder_layers, get_fast_path
from inkgpt.modeling.kernels.in_place_logprobs import get_chunk_rows
from inkgpt.modeling.kernels.placement import get_small_head_parameters
from inkgpt.modeling.kernels.quantization import is_quantized
from inkgpt.modeling.kernels.runtime import PROBE_ROW_LENGTH, TrainingRuntime, run_probe

FUSED_BACKWARD_TEMPORARIES = 0.95  # relative to what a layer saves
EAGER_ATTENTION_TEMPORARIES = 3.2  # relative to its probabilities, with the mask
LINEAR_ATTENTION_CHUNK_SIZE = 64
PLAIN_LOGIT_BYTES = 14  # a logit, its float32 copy, log-softmax and gradient


@dataclass
class Footprint:
    """Bytes on one device."""

    is_fused: bool
    trained_count: int
    resident_bytes: int  # allocated already
    weight_bytes: int  # of all models, with their 16-bit copies
    optimizer_bytes: int
    gradient_bytes: int  # summed in float32
    single_gradient_bytes: int  # of a step with one micro-batch
    table_gradient_bytes: int = 0  # of the vocabulary head, which comes first in the backward pass
    table_temporary_bytes: int = 0  # of the embedding's backward pass, which comes last
    cast_bytes: int = 0  # weights that autocast holds until the backward pass
    packed_bytes: int = 0  # oneDNN's copies of frozen weights, which checkpointing does without
    scratch_bytes: int = 0  # the largest temporary that does not grow with the tokens
    is_4_bit: bool = False
    layer_count: int = 0
    saved_per_token: int = 0  # in all layers, apart from attention's probabilities
    checkpointed_per_token: int = 0
    widest_per_token: int = 0  # the largest saved activation, which is the MLP's
    head_per_label: int = 0
    attention_per_key: int = 0  # for one token in one layer
    is_eager: bool = False  # attention holds the scores of whole rows
    chunk_size: int = 1  # linear attention pads a row to a multiple of it
    count_saved_keys: Callable[[int], float] = float  # from a row's length, the mean over its tokens

    def get_layer_bytes(self, length: int) -> float:
        """What one layer saves for a row."""
        probabilities = self.attention_per_key * (self.count_saved_keys(length) - PROBE_ROW_LENGTH)
        padding = -length % self.chunk_size / 4  # about a quarter of such a layer's activations are chunked
        return (length + padding) * (self.saved_per_token / max(1, self.layer_count) + probabilities)

    def get_activation_bytes(self, lengths: Sequence[int], label_count: int, recompute: bool) -> tuple[float, float]:
        """At the start of the backward pass, and at its end."""
        layer_bytes = sum(map(self.get_layer_bytes, lengths))
        stored = sum(lengths) * self.checkpointed_per_token if recompute else layer_bytes * max(1, self.layer_count)
        scores = self.is_eager * EAGER_ATTENTION_TEMPORARIES * self.attention_per_key * sum(n**2 for n in lengths)
        # A gated MLP holds the gradients of two factors. Bloom's hand-written GELU holds five such tensors.
        mlp_gradients = (5 if self.is_eager else 2) * self.widest_per_token * sum(lengths)
        temporaries = layer_bytes * FUSED_BACKWARD_TEMPORARIES if self.is_fused else max(scores, mlp_gradients)
        temporaries += layer_bytes * recompute
        return stored + max(label_count * self.head_per_label, temporaries), temporaries

    def get_token_bytes(self, longest: int, recompute: bool) -> int:
        """An upper bound, for a micro-batch whose tokens are all labelled."""
        return max(1, int(self.get_activation_bytes([longest], longest, recompute)[0] / longest))

    def get_peak(self, lengths: Sequence[int], label_count: int, recompute: bool, accumulates: bool) -> int:
        """For one micro-batch. If it `accumulates`, the gradients of earlier ones exist throughout."""
        start, end = self.get_activation_bytes(lengths, label_count, recompute)
        start, end = start + self.cast_bytes + self.table_gradient_bytes, end + self.table_temporary_bytes
        single, summed = max(start, self.single_gradient_bytes + end), self.gradient_bytes + max(start, end)
        fixed = self.weight_bytes + self.optimizer_bytes + self.scratch_bytes + (0 if recompute else self.packed_bytes)
        return int(fixed + (summed if accumulates else single))


def count_storage_bytes(tensors: list[Any], device_type: str | None = None) -> int:
    """Each storage once. Of a sharded tensor, this process's part."""
    local = [x.to_local() if hasattr(x, "to_local") else x for x in tensors]
    storages = [x.untyped_storage() for x in local if device_type in (None, x.device.type)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def measure_footprint(
    runtime: TrainingRuntime, frozen_models: list[nn.Module], state_bytes: int, shards: int, is_exact: bool
) -> Footprint:
    """`state_bytes` is the optimizer's, for each trained parameter. `is_exact` is the log-probability head's."""
    own = [*runtime.model.parameters(), *runtime.model.buffers()]
    others = [x for model in frozen_models for x in (*model.parameters(), *model.buffers())]
    others += runtime.compute_weights.copies.values() if runtime.compute_weights else ()
    weights = count_storage_bytes(own + others) - count_storage_bytes(own) * (shards - 1) // shards
    buffers = [*runtime.table_gradients.buffers.values()] if runtime.table_gradients else []
    count = sum(weight.numel() for weight in runtime.model.parameters() if weight.requires_grad) // shards
    gradient_size = runtime.dtype.itemsize if runtime.compute_weights and state_bytes == 8 else 4
    resident = count_storage_bytes(own + others + buffers, runtime.device.type)
    footprint = Footprint(
        bool(runtime.fused_blocks), count, resident, weights, count * state_bytes, 4 * count, gradient_size * count
    )
    if buffers:  # they are never freed
        footprint.weight_bytes += (buffer_bytes := count_storage_bytes(buffers))
        footprint.gradient_bytes -= buffer_bytes
        footprint.single_gradient_bytes -= buffer_bytes
    if runtime.fused_blocks:
        footprint.packed_bytes = 2 * sum(each.nbytes for each in runtime.fused_blocks.select_packed_projections())
    for model in runtime.trained_models:
        add_layers(footprint, runtime, model)
        add_attention(footprint, runtime, model)
        add_vocabulary_head(footprint, runtime, model, is_exact)
    return footprint


def add_layers(footprint: Footprint, runtime: TrainingRuntime, model: Any) -> None:
    saved: list[Tensor] = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.detach()), lambda _: torch.empty(0))
    with runtime.activate(is_compiled=True), runtime.autocast(model.device), torch.enable_grad(), hooks:
        hidden = run_probe(model, PROBE_ROW_LENGTH)
        weights = [*model.parameters(), *model.buffers()]
    addresses = {weight.untyped_storage().data_ptr() for weight in weights}
    # Sorted, since a cast weight may be saved transposed. The last two axes are one expert's.
    weight_shapes = [sorted(shape) for shape in {y for x in weights if x.ndim > 1 for y in (x.shape, x.shape[-2:])}]
    saved = [x for x in saved if x.untyped_storage().data_ptr() not in addresses]
    footprint.cast_bytes += count_storage_bytes([x for x in saved if sorted(x.shape) in weight_shapes])
    saved = [x for x in saved if sorted(x.shape) not in weight_shapes]
    activations = count_storage_bytes(saved) // hidden.shape[1]
    widest = max((x.nbytes for x in saved), default=0) // hidden.shape[1]
    footprint.widest_per_token = max(footprint.widest_per_token, widest)

    layers = get_decoder_layers(model)
    footprint.layer_count += len(layers)
    hidden_bytes = hidden.shape[-1] * runtime.placement.hidden_dtype.itemsize
    footprint.saved_per_token += activations + hidden_bytes
    footprint.checkpointed_per_token += (len(layers) + 4) * hidden_bytes if layers else activations
    largest = max((x.numel() * (2 if x.dtype == torch.uint8 else 1) for y in layers for x in y.parameters()), default=0)
    footprint.is_4_bit = getattr(model, "is_loaded_in_4bit", False)
    is_cast = not runtime.compute_weights or any(map(is_quantized, model.modules()))
    footprint.scratch_bytes = max(footprint.scratch_bytes, is_cast * 2 * largest * runtime.dtype.itemsize)


def add_attention(footprint: Footprint, runtime: TrainingRuntime, model: Any) -> None:
    """Fused kernels save nothing for each key. The other backends save their probabilities."""
    config, itemsize = model.config.get_text_config(), runtime.dtype.itemsize
    heads, device_type = getattr(config, "num_attention_heads", 0), runtime.device.type
    has_sinks = any(name.endswith("sinks") for name, _ in model.named_parameters())
    has_softcap = bool(getattr(config, "attn_logit_softcapping", None))
    score_bytes = heads * (4 + 4 * has_softcap + (itemsize if has_sinks or itemsize < 4 else 0))
    merged = span_attention.get_merged_span_tokens(runtime.device) * 0.8  # short rows share a span

    def count_span_keys(length: int) -> float:
        return max(merged, min(length, span_attention.CHUNK_TOKENS))

    def count_block_keys(length: int) -> float:
        saved = min(length, blockwise_attention.MAX_SAVED_BYTES // itemsize)
        block = length / math.ceil(length / blockwise_attention.QUERY_BLOCK)
        return max(merged, (saved + block + blockwise_attention.KEY_ALIGNMENT) / 2 * saved / length)

    if not get_fast_path(model).packs:
        if "linear_attention" in (getattr(config, "layer_types", None) or ()):
            footprint.chunk_size = LINEAR_ATTENTION_CHUNK_SIZE
        footprint.is_eager = config._attn_implementation == "eager"
        footprint.attention_per_key = score_bytes * footprint.is_eager
    elif runtime.uses_triton(model):
        return
    elif has_sinks or has_softcap or device_type not in ("cpu", "cuda"):
        footprint.attention_per_key, footprint.count_saved_keys = score_bytes + 1, count_span_keys
    elif device_type == "cpu" and (runtime.fused_blocks or runtime.dtype == torch.bfloat16):
        footprint.attention_per_key, footprint.count_saved_keys = heads * itemsize, count_block_keys
    else:  # SDPA saves only its mask, which a row that has a span to itself does not need
        footprint.attention_per_key = itemsize
        footprint.count_saved_keys = count_span_keys if getattr(config, "sliding_window", None) else lambda _: merged


def add_vocabulary_head(footprint: Footprint, runtime: TrainingRuntime, model: Any, is_exact: bool) -> None:
    config, itemsize = model.config.get_text_config(), runtime.dtype.itemsize
    embedding = next(model.get_input_embeddings().parameters())
    gradient_size = itemsize if runtime.compute_weights else 4
    is_dense = embedding.requires_grad and embedding.shape[0] >= config.vocab_size and not runtime.table_gradients
    table_bytes = embedding.numel() * gradient_size * is_dense
    footprint.table_temporary_bytes = max(footprint.table_temporary_bytes, 2 * table_bytes)
    if model.get_output_embeddings() is None or get_small_head_parameters(model):
        return
    footprint.table_gradient_bytes += table_bytes
    hidden_bytes = 3 * 4 * embedding.shape[-1]
    if get_fast_path(model).transform is None:
        footprint.head_per_label = config.vocab_size * PLAIN_LOGIT_BYTES
    elif hardware.has_triton(runtime.device):
        footprint.head_per_label = hidden_bytes + config.vocab_size * itemsize * is_dense
        footprint.scratch_bytes += get_chunk_rows(config.vocab_size) * config.vocab_size * itemsize * (not is_dense)
        footprint.scratch_bytes += (
            embedding.numel() * itemsize * (embedding.dtype != runtime.dtype and not runtime.compute_weights)
        )
    else:
        slice_size = min(config.vocab_size, linear_logprobs.get_slice_size(runtime.device))
        is_sliced = is_exact or runtime.dtype == torch.float16 or config.vocab_size % 16 != 0
        footprint.head_per_label = hidden_bytes + config.vocab_size * itemsize + 8 * slice_size * is_sliced
        footprint.scratch_bytes = max(footprint.scratch_bytes, 8 * slice_size * embedding.shape[-1])
