"""`optimize_model`: hooks that run any transformers causal model or classifier on packed rows.

Three forwards are wrapped. The backbone's unpads, runs packed and scatters back. Each decoder layer's selects packed
attention, also when activation checkpointing runs it again. The model's own can replace its head.
"""

import functools
import inspect
import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutputWithPast

from inkgpt.modeling.kernels import verification
from inkgpt.modeling.kernels.attention import get_config_lock, get_mask_factory, is_packed_mask, use_packed_attention
from inkgpt.modeling.kernels.cpu import onednn
from inkgpt.modeling.kernels.hardware import get_compute_dtype
from inkgpt.modeling.kernels.heads import LogitTransform, get_backbone, get_head
from inkgpt.modeling.kernels.linear_logprobs import compute_target_log_probs
from inkgpt.modeling.kernels.packing import Packing, pack_documents

logger = logging.getLogger(__name__)

Model = TypeVar("Model", bound=nn.Module)
Forward = Callable[..., Any]
PACKED_ARGUMENTS = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "use_cache", "return_dict"}
# These leave packed attention as it is. Any other argument, unless it is a false `output_` flag, needs the plain path.
PASSED_ARGUMENTS = {
    *("labels", "shift_labels", "num_items_in_batch", "output_router_logits"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"),
}


@dataclass
class FastPath:
    """What was verified for a model. It is kept on the backbone."""

    packs: bool = False
    transform: LogitTransform | None = None  # None: only the model's own forward gives its logits
    has_plain_loss: bool = False  # its loss is the cross-entropy, with no other term
    positions_follow_mask: bool | None = None  # by default; found out when a row is first padded on the left
    graph_runner: Forward | None = None  # set for the duration of a training step


def optimize_model(model: Model) -> Model:
    """Put a transformers causal model or classifier on the fast path, in place, and return it. PEFT may wrap it.

    The fast path is compared with the plain forward on one small batch. What disagrees is logged and left off.
    """
    get_fast_path(model)
    return model


def get_transformers_model(model: nn.Module) -> Any:
    """The model under whatever wraps it: PEFT, DDP or DeepSpeed."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            return module
    raise TypeError(f"model must be or contain a transformers PreTrainedModel, got {type(model).__name__}")


def get_decoder_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def get_fast_path(wrapped_model: nn.Module) -> FastPath:
    model = get_transformers_model(wrapped_model)
    backbone = get_backbone(model)
    if hasattr(backbone, "fast_path"):
        return backbone.fast_path
    backbone.fast_path = fast_path = FastPath()
    if not isinstance(backbone, PreTrainedModel) or not verification.is_causal(model):
        return fast_path  # a classic baseline or an encoder, which nobody expects to be packed

    wrap_forward(backbone, forward_backbone)
    for layer in get_decoder_layers(backbone):
        wrap_forward(layer, functools.partial(forward_layer, backbone.config.get_text_config()))
    name = type(model).__name__
    if backbone is not model:
        fast_path.transform, fast_path.has_plain_loss, reason = verification.verify_head(model)
        if reason:
            logger.warning("%s runs its plain forward on padded batches: %s", name, reason)
            return fast_path
        wrap_forward(model, forward_model)
    if reason := verification.verify_packing(backbone):
        logger.warning("%s runs on padded batches: %s", name, reason)
    fast_path.packs = not reason
    return fast_path


def wrap_forward(module: nn.Module, function: Forward) -> None:
    """A partial survives `deepcopy` and pickling. Trainer and `generate` read the original's signature through it."""
    module.forward = functools.update_wrapper(functools.partial(function, module, module.forward), module.forward)
    vars(module)["_replicate_for_data_parallel"] = functools.partial(replicate_without_wrapper, module)


def replicate_without_wrapper(module: nn.Module) -> nn.Module:
    """`nn.DataParallel`'s replicas run the plain forward. The wrapper would run the original module for them."""
    replica = type(module)._replicate_for_data_parallel(module)
    del replica.forward
    return replica


def bind_arguments(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    named = dict(zip(inspect.signature(forward).parameters, args, strict=False)) if args else {}
    return {name: value for name, value in (named | kwargs).items() if value is not None}


def forward_model(model: Any, forward: Forward, *args: Any, read_out: Forward | None = None, **kwargs: Any) -> Any:
    """`read_out(head, hidden)` replaces the logits. It runs in here because sharded weights exist only here."""
    if read_out is not None:
        inputs = {name: kwargs.get(name) for name in ("input_ids", "attention_mask", "packing")}
        hidden = get_backbone(model)(**inputs, use_cache=False).last_hidden_state
        return CausalLMOutputWithPast(logits=read_out(get_head(model), hidden))
    inputs, backbone = bind_arguments(forward, args, kwargs), get_backbone(model)
    labels, shifted, item_count = (inputs.pop(name, None) for name in ("labels", "shift_labels", "num_items_in_batch"))
    if labels is None or model.get_output_embeddings() is None or not can_pack_call(backbone, inputs):
        return forward(*args, **kwargs)
    targets = F.pad(labels[:, 1:], (0, 1), value=-100) if shifted is None else shifted
    is_label, mask = targets != -100, inputs.get("attention_mask")
    if mask is not None and (is_label & (mask == 0)).any():  # predicted from padding, which is not computed
        return forward(*args, **kwargs, packing=False)

    head, fast_path = model.get_output_embeddings(), backbone.fast_path
    is_customized = hasattr(model, "_loss_function") or head._forward_hooks or head._forward_pre_hooks
    needs_router_loss = inputs.get("output_router_logits", getattr(model.config, "output_router_logits", False))
    if not (model.training and fast_path.has_plain_loss) or is_customized or needs_router_loss:
        return forward(*args, **kwargs)
    inputs.pop("logits_to_keep", None)
    hidden = backbone(**inputs | {"use_cache": False}).last_hidden_state
    log_probs = compute_target_log_probs(
        head, hidden[is_label], targets[is_label].to(hidden.device), fast_path.transform
    )
    return CausalLMOutputWithPast(loss=-log_probs.sum() / (len(log_probs) if item_count is None else item_count))


def can_pack_call(backbone: Any, inputs: dict[str, Any]) -> bool:
    """False for a call that needs a KV cache or each layer's outputs, or has inputs such as images."""
    config, mask, positions = backbone.config, inputs.get("attention_mask"), inputs.get("position_ids")
    caches_by_default = getattr(config, "use_cache", False) and not torch.is_grad_enabled()
    defaults = {name: getattr(config, name) for name in ("output_hidden_states", "output_attentions")}
    others = {name: x for name, x in (defaults | inputs).items() if name not in PACKED_ARGUMENTS | PASSED_ARGUMENTS}
    return not (
        inputs.get("use_cache", caches_by_default)
        or not inputs.get("return_dict", config.return_dict)
        or any(not name.startswith(("output_", "logits_")) or isinstance(x, Tensor) or x for name, x in others.items())
        or any(not isinstance(x, Tensor) or x.ndim != 2 for x in (mask, positions) if x is not None)
        or (mask is not None and not mask.any())
    )


def forward_backbone(backbone: Any, forward: Forward, *args: Any, packing: Any = None, **kwargs: Any) -> Any:
    """`packing` is the layout of `input_ids` if they are packed already, or False for the plain forward."""
    fast_path = backbone.fast_path
    if packing:
        run = functools.partial(run_packed, backbone, forward)
        if fast_path.graph_runner is None:
            return run(packing, input_ids=kwargs["input_ids"])
        return BaseModelOutput(fast_path.graph_runner(run, kwargs["input_ids"], packing))
    inputs = bind_arguments(forward, args, kwargs)
    name = "input_ids" if "input_ids" in inputs else "inputs_embeds"
    if not (fast_path.packs and packing is None and name in inputs and can_pack_call(backbone, inputs)):
        with get_config_lock(backbone.config.get_text_config()):
            return forward(*args, **kwargs)

    tokens, mask = inputs[name], inputs.get("attention_mask")
    is_real = torch.ones(tokens.shape[:2], dtype=torch.bool, device=tokens.device) if mask is None else mask.bool()
    counts, indices = is_real.cumsum(-1), is_real.flatten().nonzero()[:, 0]
    if (positions := inputs.get("position_ids")) is None:
        positions = torch.arange(is_real.shape[1], device=tokens.device)
        if fast_path.positions_follow_mask is None and (is_real & (positions != counts - 1)).any():
            fast_path.positions_follow_mask = verification.derives_positions_from_mask(backbone)
        positions = counts - 1 if fast_path.positions_follow_mask else positions
    positions = positions.expand_as(is_real)
    packing = pack_documents(((positions == 0) | (counts == 1)).flatten()[indices], positions.flatten()[indices])
    options = {key: value for key, value in inputs.items() if key not in PACKED_ARGUMENTS}
    outputs = run_packed(backbone, forward, packing, **options, **{name: tokens.flatten(0, 1)[indices][None]})

    def scatter_rows(rows: Tensor) -> Tensor:
        return rows.new_zeros(is_real.numel(), rows.shape[-1]).index_copy(0, indices, rows)

    outputs.last_hidden_state = scatter_rows(outputs.last_hidden_state[0]).unflatten(0, is_real.shape)
    if getattr(outputs, "router_logits", None):
        outputs.router_logits = tuple(map(scatter_rows, outputs.router_logits))
    return outputs


def run_packed(backbone: Any, forward: Forward, packing: Packing, **inputs: Any) -> Any:
    config, positions = backbone.config.get_text_config(), packing.positions[None]
    dtype = get_compute_dtype(next(backbone.parameters()))
    if getattr(config, "num_kv_shared_layers", 0):  # for a number of tokens to keep, Gemma 4 would slice the mask
        inputs["logits_to_keep"] = None
    with use_packed_attention(config, get_mask_factory(config, packing, dtype)):
        # Without a mask, transformers would look for packed sequences itself, which synchronizes with the device.
        mask = torch.ones_like(positions, dtype=torch.bool)
        return forward(**inputs, attention_mask=mask, position_ids=positions, use_cache=False)


def forward_layer(config: Any, layer: Any, forward: Forward, *args: Any, **kwargs: Any) -> Any:
    """`layer.packed_forward`, a compiled or fused form of the layer, is set for the duration of a training step."""
    if not any(map(is_packed_mask, (*args, *kwargs.values()))):
        return forward(*args, **kwargs)
    checkpoints, replacement = layer.gradient_checkpointing, vars(layer).get("packed_forward")
    is_float32_on_cpu = args and args[0].is_cpu and get_compute_dtype(args[0]) == torch.float32

    def run(*args: Any) -> Any:
        vars(layer)["gradient_checkpointing"] = False  # the layer's own checkpoint would recompute outside this block
        try:
            mode = onednn.Float32Linears() if is_float32_on_cpu and not replacement else nullcontext()
            with use_packed_attention(config), mode:
                return (replacement or forward)(*args, **kwargs)
        finally:
            vars(layer)["gradient_checkpointing"] = checkpoints

    if checkpoints and layer.training and torch.is_grad_enabled():
        return layer._gradient_checkpointing_func(run, *args)
    return run(*args)
