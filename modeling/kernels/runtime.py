"""The kernels that a training run uses, chosen by device, precision and size. Trainers test for none of these."""

import functools
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from inkgpt.modeling.kernels import hardware, quantization
from inkgpt.modeling.kernels.attention import summarize_error, uses_triton_attention
from inkgpt.modeling.kernels.cuda.compilation import run_compiled_layer
from inkgpt.modeling.kernels.cuda.graphs import BackboneGraphs
from inkgpt.modeling.kernels.fast_path import get_decoder_layers, get_fast_path
from inkgpt.modeling.kernels.fused import FusedBlocks, can_fuse
from inkgpt.modeling.kernels.heads import get_backbone
from inkgpt.modeling.kernels.linear_logprobs import verify_triton_head
from inkgpt.modeling.kernels.mixed_precision import ComputeWeights
from inkgpt.modeling.kernels.packing import pack_sequences
from inkgpt.modeling.kernels.peft_forward import replace_peft_forwards
from inkgpt.modeling.kernels.placement import Placement, get_float32_parameters
from inkgpt.modeling.kernels.verification import draw_token_ids, get_relative_error

logger = logging.getLogger(__name__)

# Compiling speeds up only the elementwise work, so it repays its time from this many tokens × layers × width.
MIN_WORK_TO_COMPILE = {"cpu": 6e9, "cuda": 2e11}
# From this many tokens × the mean size of a layer's weight matrices, an H100 is slower than the host that feeds it.
MAX_WORK_TO_GRAPH = 2e10
PROBE_ROW_LENGTH = 61  # a prime, so that no activation has the size of a weight


def get_transformers_models(model: nn.Module) -> list[Any]:
    """The outermost ones: PPO's policy and critic are two."""
    if isinstance(model, PreTrainedModel):
        return [model]
    return [found for child in model.children() for found in get_transformers_models(child)]


class TrainingRuntime:
    """`references` are frozen models that must round as `model` does, or their KL from it would not start at 0."""

    def __init__(
        self,
        model: nn.Module,
        references: Sequence[nn.Module],
        placement: Placement,
        *,
        is_distributed: bool,
        is_sharded: bool,
    ) -> None:
        self.model, self.placement, self.is_sharded = model, placement, is_sharded
        self.device, self.dtype = placement.device, placement.compute_dtype
        self.trained_models = get_transformers_models(model)
        self.models: list[Any] = [*self.trained_models, *references]
        replace_peft_forwards(model)

        self.compute_weights: ComputeWeights | None = None
        if placement.hidden_dtype != torch.float32:
            excluded = set().union(*map(get_float32_parameters, self.trained_models))
            masters = [weight for weight in model.parameters() if weight.requires_grad and weight not in excluded]
            self.compute_weights = ComputeWeights(model, masters, self.dtype)
        self.layer_forwards: dict[nn.Module, Callable[..., Any]] = {}
        self.graphs: list[BackboneGraphs] = []
        self.fused_blocks: FusedBlocks | None = None
        self.packed_models = [each for each in self.models if get_fast_path(each).packs]
        self.is_padded = len(self.packed_models) < len(self.models)
        for each in self.models:
            each.input_device = self.device

        is_whole_on_cpu = self.device.type == "cpu" and not is_sharded and not self.compute_weights
        self.table_gradients = TableGradients(model) if is_whole_on_cpu and not is_distributed else None
        if is_whole_on_cpu and self.dtype != torch.float16 and self.packed_models and can_fuse(model):
            self.fused_blocks = FusedBlocks(self.packed_models, self.dtype)
        self.reads_16_bit_gradients = False

    def autocast(self, device: torch.device | None = None) -> AbstractContextManager[Any]:
        return self.placement.autocast(device)

    @contextmanager
    def activate(self, micro_batch_count: int = 0, is_compiled: bool = False) -> Iterator[None]:
        """Passes run inside this block. `micro_batch_count` is how many of them will have a backward pass.

        Evaluation leaves `is_compiled` off, since it would not repay programs and graphs of its own.
        """
        with ExitStack() as stack:
            if self.compute_weights:
                self.compute_weights.keeps_gradient_dtype = micro_batch_count == 1 and self.reads_16_bit_gradients
                stack.enter_context(self.compute_weights.use_copies())
            if self.fused_blocks:
                stack.enter_context(self.fused_blocks.activate())
            if micro_batch_count and self.table_gradients:
                self.table_gradients.attach()
            if not self.is_sharded:  # autocast keeps its casts of the weights until its outermost block ends
                stack.enter_context(torch.autocast(self.device.type, enabled=False))
            for layer, forward in self.layer_forwards.items() if is_compiled else ():
                vars(layer)["packed_forward"] = forward
                stack.callback(vars(layer).pop, "packed_forward")
            for graphs in self.graphs if is_compiled else ():
                fast_path: Any = graphs.backbone.fast_path
                fast_path.graph_runner = graphs
                stack.callback(setattr, fast_path, "graph_runner", None)
            yield

    def uses_triton(self, model: Any) -> bool:
        return uses_triton_attention(model.config.get_text_config(), self.device, self.dtype)

    def is_worth_compiling(self, token_count: int) -> bool:
        """Decided by the size of the job and not by what is cached, so that a resumed run rounds the same."""
        config = self.models[0].config.get_text_config()
        work = token_count * len(get_decoder_layers(self.model)) * getattr(config, "hidden_size", 0)
        can_compile = self.fused_blocks or (self.packed_models and all(map(self.uses_triton, self.packed_models)))
        return bool(can_compile) and not self.is_sharded and work >= MIN_WORK_TO_COMPILE[self.device.type]

    def enable_compilation(self, typical_tokens: int) -> bool:
        """Returns whether the run is compiled. Kernels are tuned for a micro-batch of `typical_tokens`."""
        if self.device.type == "cpu" and not has_cpp_compiler():
            logger.warning("No C++ compiler was found, so this run is not compiled, and is a little slower.")
            return False
        if self.fused_blocks:
            self.fused_blocks.enable_compilation()
            return True
        # The compiler would save a quantized layer's dequantized weights for the backward pass.
        if not self.packed_models or any(map(quantization.is_quantized, self.model.modules())):
            return False
        logger.info("Compiling the decoder layers, which can take a minute.")
        layers = [layer for model in self.packed_models for layer in get_decoder_layers(model)]
        self.layer_forwards = {layer: functools.partial(run_compiled_layer, layer) for layer in layers}
        try:
            for model in self.packed_models if not self.is_sharded else ():  # which is not on its device yet
                self.verify_compiled(model, typical_tokens)
        except Exception as error:  # the compiler's errors have no common base class
            logger.warning("This run is not compiled, and is slower: %s", summarize_error(error))
            self.layer_forwards = {}
        return bool(self.layer_forwards)

    def verify_compiled(self, model: Any, token_count: int) -> None:
        is_trained = model in self.trained_models
        with self.activate(is_compiled=True), self.autocast(), torch.set_grad_enabled(is_trained):
            actual = run_probe(model.train(is_trained), token_count)
            if is_trained:
                weights = [weight for weight in get_backbone(model).parameters() if weight.requires_grad]
                torch.autograd.grad(actual, weights, torch.zeros_like(actual), allow_unused=True)
        with self.activate(), self.autocast(), torch.no_grad():
            expected = run_probe(model, token_count)
        has_dropout = any(isinstance(module, nn.Dropout) and module.p for module in model.modules())
        if not has_dropout and not (error := get_relative_error(actual.detach(), expected)) < 0.1:
            raise ValueError(f"compiled layers differ from plain ones by a relative error of {error:.2g}")

    def enable_checkpointing(self) -> None:
        for model in self.trained_models:
            if model.supports_gradient_checkpointing:
                get_backbone(model).activation_checkpointing_enable({"use_reentrant": False})

    def trade_memory_for_speed(self, spare_tokens: int) -> None:
        """Packed copies of frozen weights on a CPU; CUDA graphs, whose pool holds a second set of activations."""
        if self.fused_blocks:
            self.fused_blocks.enable_packed_weights()
        if not (self.compute_weights and all(map(self.uses_triton, self.packed_models))):
            return
        self.graphs = []
        with self.activate():
            for model in self.packed_models:
                layers = get_decoder_layers(model)
                sizes = [weight.numel() for layer in layers for weight in layer.parameters() if weight.ndim > 1]
                limit = min(spare_tokens // 2, int(MAX_WORK_TO_GRAPH * len(sizes) / sum(sizes)))
                self.graphs.append(BackboneGraphs(get_backbone(model), limit))

    def disable_graphs(self) -> bool:
        """Returns whether any had been captured."""
        graphs, self.graphs = self.graphs, []
        return any(each.warm_modes for each in graphs)

    def wrap_optimizer(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        if not self.compute_weights:
            return optimizer
        is_plain = type(optimizer) is torch.optim.AdamW and not optimizer.defaults["amsgrad"]
        if is_plain and hardware.has_triton(self.device) and verify_triton_head(self.device, self.dtype):
            from inkgpt.modeling.kernels.cuda.triton_adamw import TritonAdamW

            self.reads_16_bit_gradients = True
            return TritonAdamW(optimizer.param_groups, self.compute_weights.copies)
        optimizer.register_step_post_hook(self.compute_weights.mark_stale)
        return optimizer

    def clip_in_optimizer(self, optimizer: Any, max_norm: float) -> Tensor | None:
        """Fused AdamW divides the gradients as it reads them, which saves a pass over all of them.

        Returns their norm, or None if `optimizer` cannot do that.
        """
        gradients = [x.grad for group in optimizer.param_groups for x in group["params"] if x.grad is not None]
        is_fused = type(optimizer) is torch.optim.AdamW and optimizer.defaults["fused"] and self.device.type == "cpu"
        if not (is_fused or self.reads_16_bit_gradients) or self.dtype == torch.float16 or self.is_sharded:
            return None
        if self.device.type == "cpu":  # where a dot product is several times as fast as a norm
            norm = torch.stack([flat @ flat for flat in (x.flatten().float() for x in gradients)]).sum().sqrt()
        else:
            by_dtype = ([x for x in gradients if x.dtype == dtype] for dtype in (self.dtype, torch.float32))
            norms = [x for group in by_dtype if group for x in torch._foreach_norm(group, 2, torch.float32)]
            norm = torch.stack(norms).norm()
        optimizer.grad_scale = (norm / max_norm).clamp(min=1)
        return norm


def run_probe(model: Any, token_count: int) -> Tensor:
    """The backbone's final hidden states for about `token_count` random tokens."""
    length = min(PROBE_ROW_LENGTH, getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**30)
    rows = draw_token_ids(model, max(1, token_count // length), length)
    if not get_fast_path(model).packs:
        if isinstance(get_backbone(model), PreTrainedModel):
            return get_backbone(model)(rows.to(model.device))[0]
        return get_backbone(model)(rows.to(model.device))  # a classic baseline
    input_ids, packing, _ = pack_sequences(rows.tolist(), [0] * len(rows), model.device)
    return get_backbone(model)(input_ids=input_ids, packing=packing)[0]


def has_cpp_compiler() -> bool:
    return any(map(shutil.which, [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]))


class TableGradients:
    """Persistent gradient buffers for the vocabulary tables, which the backward pass adds to in place.

    Otherwise each micro-batch makes and sums several temporaries of a table's size. That suits one CPU process only:
    distributed wrappers must see every gradient pass through autograd.
    """

    def __init__(self, model: nn.Module) -> None:
        self.buffers: dict[Tensor, Tensor] = {}
        for each in get_transformers_models(model):
            for table in (each.get_input_embeddings(), each.get_output_embeddings()):
                if isinstance(table, nn.Embedding | nn.Linear) and table.weight.requires_grad:
                    vars(table)["sparse"] = vars(table.weight)["accumulates_in_place"] = True
                    self.buffers[table.weight] = torch.empty_like(table.weight)

    def attach(self) -> None:
        for weight, buffer in self.buffers.items():
            if weight.grad is None:
                weight.grad = buffer.zero_()
