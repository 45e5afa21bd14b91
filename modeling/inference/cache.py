"""The keys and values of the replies in progress, and attention over them."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from inkgpt.modeling.configuration_inkgpt import InkGPTConfig
from inkgpt.modeling.inference.pages import PAGE_TOKENS
from inkgpt.modeling.inference.projection import Precision
from inkgpt.modeling.kernels.attention import get_head_dim
from inkgpt.modeling.kernels.span_attention import compute_sdpa


class KVCache:
    """One slot for each reply. The slots in use are always the first ones, so a step reads them without gathering."""

    def __init__(
        self, config: InkGPTConfig, slots: int, capacity: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        capacity = whole_pages(capacity)
        shape = (config.num_hidden_layers, 2, slots, config.num_key_value_heads, capacity, config.head_dim)
        # Zeros, because a masked place still poisons attention if it holds NaN.
        self.states = torch.zeros(shape, dtype=dtype, device=device)
        self.slots, self.capacity = slots, capacity
        self.version = 0  # changes when `states` moves
        self.views: dict[tuple[int, bool], list[tuple[Tensor, Tensor]]] = {}

    def layers(self, rows: int, paged: bool = False) -> list[tuple[Tensor, Tensor]]:
        """Each layer's keys and values in the first `rows` slots: [rows, heads, capacity, head_dim].

        If `paged`, the capacity is split into pages and their tokens.
        """
        if (rows, paged) not in self.views:
            states = self.states.unflatten(-2, (-1, PAGE_TOKENS)) if paged else self.states
            self.views = {(rows, paged): [(keys, values) for keys, values in states[:, :, :rows]]}
        return self.views[rows, paged]

    def resize(self, slots: int, capacity: int) -> None:
        capacity = whole_pages(capacity)
        if (slots, capacity) != (self.slots, self.capacity):
            self.states = F.pad(self.states, (0, 0, 0, capacity - self.capacity, 0, 0, 0, slots - self.slots))
            self.slots, self.capacity, self.views, self.version = slots, capacity, {}, self.version + 1

    def cast(self, dtype: torch.dtype) -> None:
        if dtype != self.states.dtype:
            self.states, self.views = self.states.to(dtype), {}

    def move(self, source: int, target: int, length: int) -> None:
        self.states[:, :, target, :, :length] = self.states[:, :, source, :, :length]


def count_kv_elements(config: Any) -> int:
    """For one token, in all layers."""
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    return 2 * config.num_hidden_layers * heads * get_head_dim(config)


def whole_pages(tokens: int) -> int:
    return tokens + -tokens % PAGE_TOKENS


@dataclass
class Prefill:
    """A prompt on its way into `slot`. Its first `shared` tokens are copied from the slot `donor`, not computed."""

    ids: list[int]
    slot: int
    shared: int
    donor: int
    precision: Precision
    masks: dict[int | None, Tensor] = field(default_factory=dict)  # by window; all layers share them

    @property
    def size(self) -> int:
        return len(self.ids) - self.shared

    def get_mask(self, window: int | None) -> Tensor | None:
        """None where it is plainly causal."""
        if not self.shared and len(self.ids) <= (window or len(self.ids)):
            return None
        if window not in self.masks:
            mask = torch.ones(self.size, len(self.ids), dtype=torch.bool, device=self.precision.device)
            self.masks[window] = mask.tril_(self.shared).triu_(self.shared + 1 - (window or len(self.ids)))
        return self.masks[window]


def attend_prompts(
    prompts: list[Prefill], window: int | None, keys: Tensor, values: Tensor, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """Store and attend over prompts laid end to end. A donor comes before those that copy from it."""
    sizes = [prompt.size for prompt in prompts]
    pieces = (states.transpose(0, 1).split_with_sizes(sizes, dim=1) for states in (query, key, value))
    outputs = []
    for prompt, own_query, *own_states in zip(prompts, *pieces, strict=True):
        dtype, stored = prompt.precision.attention_dtype, []
        for cache, new in zip((keys, values), own_states, strict=True):
            slot = cache[prompt.slot, :, : len(prompt.ids)]
            if prompt.shared:
                slot[:, : prompt.shared] = cache[prompt.donor, :, : prompt.shared]
            slot[:, prompt.shared :] = new
            stored.append(slot.transpose(0, 1).to(dtype))
        outputs.append(compute_sdpa(own_query.transpose(0, 1).to(dtype), stored[0], stored[1], prompt.get_mask(window)))
    return torch.cat(outputs)


def attend_step(
    slots: Tensor,
    positions: Tensor,
    mask: Tensor,
    keys: Tensor,
    values: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
) -> Tensor:
    """Store and attend over one new token in each slot. mask: [rows, 1, 1, longest row], added to the scores."""
    keys[slots, :, positions] = key.to(keys.dtype)
    values[slots, :, positions] = value.to(keys.dtype)
    keys, values = keys.narrow(2, 0, mask.shape[-1]), values.narrow(2, 0, mask.shape[-1])
    # Heads that share keys pose as successive queries, so the keys are read once: [rows, heads, group, head_dim].
    query = query.unflatten(1, (keys.shape[1], -1))
    if not torch.compiler.is_exporting():
        return F.scaled_dot_product_attention(query.to(mask.dtype), keys.to(mask.dtype), values.to(mask.dtype), mask)
    # Written out for the compiler, whose loops beat the library's on so few queries.
    scores = (query.float()[..., None, :] * keys.float()[:, :, None]).sum(-1) * keys.shape[-1] ** -0.5
    return ((scores + mask).softmax(-1)[..., None] * values.float()[:, :, None]).sum(-2)
