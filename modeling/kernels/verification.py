"""Compare the fast path with a model's plain forward on one small batch. A failed check returns its reason."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from inkgpt.modeling.kernels.attention import summarize_error
from inkgpt.modeling.kernels.hardware import get_compute_dtype
from inkgpt.modeling.kernels.heads import LogitTransform, get_backbone, get_head, is_scalar_head, read_logit_transform
from inkgpt.modeling.kernels.packing import pack_sequences

PACKABLE_LAYER_TYPES = {"full_attention", "sliding_attention"}
ROW_LENGTH, PREFIX_LENGTH = 8, 3
MAX_CENTERED_LOGIT = 16.0  # from here, bfloat16 steps by 0.125


def is_causal(model: Any) -> bool:
    config = model.config.get_text_config()
    flags = [module.is_causal for module in model.modules() if isinstance(getattr(module, "is_causal", None), bool)]
    return not config.is_encoder_decoder and (any(flags) or bool(model.can_generate()))


@contextmanager
def use_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.inference_mode(False), torch.no_grad():
            model.eval()
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def draw_token_ids(model: Any, row_count: int, length: int) -> Tensor:
    """Ordinary tokens: special ones are usually at either end of the vocabulary."""
    size = model.config.get_text_config().vocab_size
    return torch.randint(size // 8, size // 2, (row_count, length), generator=torch.Generator().manual_seed(0))


def get_relative_error(actual: Tensor, expected: Tensor) -> float:
    """The upper quartile over tokens, since rounding can send a few tokens to another expert."""
    errors = (actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1).clamp(min=1e-3)
    return errors.quantile(0.75).item()


def get_tolerance(model: nn.Module) -> float:
    return 2e-3 if get_compute_dtype(next(model.parameters())) == torch.float32 else 0.1


def verify_head(model: Any) -> tuple[LogitTransform | None, bool, str | None]:
    """Also returns whether the model's loss is the plain cross-entropy of its logits."""
    head, transform, hidden_states = get_head(model), read_logit_transform(model), []
    if head is None:
        return None, False, "its head was not found"
    hook = get_backbone(model).register_forward_hook(lambda _, __, outputs: hidden_states.append(outputs[0]))
    try:
        with use_eval_mode(model):
            inputs: dict[str, Any] = {"input_ids": draw_token_ids(model, 1, 2).to(model.device), "use_cache": False}
            labels = (
                {"labels": inputs["input_ids"]}
                if head is model.get_output_embeddings() and not is_scalar_head(head)
                else {}
            )
            outputs = model(**inputs, **labels)
            expected = outputs.logits.float()
            has_plain_loss = bool(labels) and torch.allclose(
                outputs.loss.float(), F.cross_entropy(expected[0, :-1], inputs["input_ids"][0, 1:]), rtol=1e-5
            )
            hidden = hidden_states[0] if hidden_states else get_backbone(model)(**inputs)[0]
            actual = transform.apply(head(hidden))
            if expected.ndim == 2:  # a sequence classifier. InkGPT's subtracts the offset itself.
                actual, expected = actual[:, -1], expected + getattr(model, "score_offset", 0.0)
            tolerance = get_tolerance(model) / 4
            torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance * expected.abs().max().item())
    except Exception as error:  # whatever a model does with its head, its own forward still works
        return None, False, f"its logits are not those of its head ({summarize_error(error)})"
    finally:
        hook.remove()
    return (
        replace(transform, is_off_center=bool(expected.mean(-1).abs().max() > MAX_CENTERED_LOGIT)),
        has_plain_loss,
        None,
    )


def derives_positions_from_mask(backbone: Any) -> bool:
    """Without `position_ids`, most models count positions from the first column, and some from the first real token."""
    with use_eval_mode(backbone):
        input_ids = draw_token_ids(backbone, 1, ROW_LENGTH).to(backbone.device)
        columns = torch.arange(ROW_LENGTH, device=input_ids.device)[None]
        inputs = {"input_ids": input_ids, "attention_mask": (columns >= PREFIX_LENGTH).long(), "packing": False}
        default, by_column = (backbone(**inputs, position_ids=x, use_cache=False)[0][0, -1] for x in (None, columns))
    return not torch.equal(default, by_column)


def verify_packing(backbone: Any) -> str | None:
    config = backbone.config.get_text_config()
    if unknown := set(getattr(config, "layer_types", None) or ()) - PACKABLE_LAYER_TYPES:
        return f"its {min(unknown)} layers would leak between packed rows"
    embeddings: list[Tensor] = []

    def record_embeddings(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        embeddings.append(output.detach().requires_grad_())
        return embeddings[-1].clone()

    try:
        with use_eval_mode(backbone):
            rows = draw_token_ids(backbone, 3, ROW_LENGTH)
            rows[2, :PREFIX_LENGTH] = rows[1, :PREFIX_LENGTH]
            expected = backbone(input_ids=rows.to(backbone.device), use_cache=False)[0]
            input_ids, packing, indices = pack_sequences(rows.tolist(), [0, 0, PREFIX_LENGTH], backbone.device)
            with backbone.get_input_embeddings().register_forward_hook(record_embeddings), torch.enable_grad():
                hidden = backbone(input_ids=input_ids, packing=packing)[0][0]
                (gradient,) = torch.autograd.grad(hidden[-1, ::2].sum(), embeddings[0])
    except Exception as error:  # a model can reject the packed mask in any way
        return f"its packed forward failed ({summarize_error(error)})"
    # Unlike a comparison of outputs, this finds a leak that is smaller than the rounding error.
    if gradient.flatten(0, -2)[:ROW_LENGTH].nan_to_num().any():
        return "its layers would leak between packed rows"
    error_size = get_relative_error(torch.stack([hidden.detach()[row] for row in indices]), expected)
    if not error_size <= get_tolerance(backbone):
        return f"packed rows differ from plain ones by a relative error of {error_size:.2g}"
    return None
