"""One sentence seen from inside a model: each token's surprise, and where its attention goes."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray

from inkgpt.recipes.evaluation.internals import attention_implementation
from inkgpt.recipes.evaluation.language_modelling import token_log_probs
from inkgpt.recipes.evaluation.subject import Subject

MAX_ATTENDING_PIECES = 32


@dataclass
class Inspection:
    pieces: list[str]  # tokens, joined where several make one character
    bits: list[float]  # of surprise, for each piece
    attention: NDArray[Any] | None  # [layers, heads, queries, keys] over the start token and the first pieces

    @property
    def log_probability(self) -> float:
        return -sum(self.bits) * math.log(2)


def inspect(subject: Subject, sentence: str) -> Inspection:
    pieces, owners = whole_characters(subject, sentence)
    bits = [0.0] * len(pieces)
    for owner, log_prob in zip(owners, token_log_probs(subject, sentence), strict=True):
        bits[owner] -= log_prob / math.log(2)
    shown = [owner for owner in owners[: subject.max_length - 1] if owner < MAX_ATTENDING_PIECES]
    ids = [subject.start_id, *subject.encode(sentence)[: len(shown)]]
    return Inspection(pieces, bits, attention(subject.model, ids, [0, *(owner + 1 for owner in shown)]))


def whole_characters(subject: Subject, sentence: str) -> tuple[list[str], list[int]]:
    """The sentence in pieces, and the piece that each token belongs to. Byte tokens split Chinese characters."""
    if not subject.tokenizer.is_fast:  # it gives no offsets
        tokens = subject.encode(sentence)
        return [subject.tokenizer.decode([token]) for token in tokens], list(range(len(tokens)))
    encoded = subject.tokenizer(
        sentence, add_special_tokens=False, split_special_tokens=True, return_offsets_mapping=True
    )
    ends: list[int] = []
    owners = []
    for start, end in encoded["offset_mapping"]:
        if ends and (start < ends[-1] or end <= ends[-1]):
            ends[-1] = max(ends[-1], end)
        else:
            ends.append(end)
        owners.append(len(ends) - 1)
    return [sentence[start:end] for start, end in zip([0, *ends], ends, strict=False)], owners


@torch.no_grad()
def attention(model: Any, ids: list[int], owners: list[int]) -> NDArray[Any] | None:
    """None for a model that has none. A piece gives the mean of its tokens' attention, and gets the sum."""
    if not getattr(model.config.get_text_config(), "num_attention_heads", None):
        return None
    usual = attention_implementation(model)
    model.set_attn_implementation("eager")  # the fused kernels keep no weights
    try:
        layers = getattr(
            model(torch.tensor([ids], device=model.device), output_attentions=True, use_cache=False), "attentions", None
        )
    finally:
        model.set_attn_implementation(usual)
    layers = [layer for layer in layers or () if layer is not None]
    if not layers or len({layer.shape for layer in layers}) > 1:
        return None
    members = torch.nn.functional.one_hot(torch.tensor(owners)).float()  # [tokens, pieces]
    return ((members / members.sum(0)).T @ torch.cat(layers).float().cpu() @ members).numpy()
