"""A frozen copy of an InkGPT model that does two things: read prompts, and take one step for every reply."""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from inkgpt.modeling.inference.block import freeze_block
from inkgpt.modeling.inference.cache import KVCache, Prefill, attend_prompts, attend_step
from inkgpt.modeling.inference.pages import cut_into_pages
from inkgpt.modeling.inference.projection import Precision, Projection
from inkgpt.modeling.inference.weights import fill, read_weights
from inkgpt.modeling.kernels.cpu.aot_cache import Kernel
from inkgpt.modeling.layers_inkgpt import InkGPTRotaryEmbedding, Rotation, make_norm
from inkgpt.modeling.modeling_inkgpt import InkGPTForCausalLM


class Head(nn.Module):
    """Keeps the mean row out of the rounding: GPT-2's logits lie near -100, where bfloat16 steps by 0.5."""

    def __init__(self, lm_head: nn.Module, precision: Precision) -> None:
        super().__init__()
        weight = read_weights(lm_head)["weight"].to(precision.device, torch.float32, copy=True)
        self.mean_row = nn.Buffer(weight.mean(0))
        self.projection = Projection(weight.sub_(self.mean_row), None, precision)
        self.projection.pack()

    def forward(self, hidden: Tensor) -> Tensor:
        return self.projection(hidden).float().add_((hidden * self.mean_row).sum(-1, keepdim=True))


def iterate_frozen_parts(model: InkGPTForCausalLM, precision: Precision) -> Iterator[tuple[str, nn.Module]]:
    config, backbone, device = model.config, model.model, precision.device
    yield "head", Head(model.lm_head, precision)
    for name in (
        ("embed_tokens", "embed_positions") if config.position_embedding_type == "learned" else ("embed_tokens",)
    ):
        yield name, nn.Embedding.from_pretrained(read_weights(getattr(backbone, name))["weight"].to(device, copy=True))
    for index, layer in enumerate(backbone.layers):
        yield f"block_{index}", freeze_block(layer, precision)
    if config.norm_position == "pre":
        yield "norm", fill(make_norm(config), backbone.norm, device)


class Decoder:
    def __init__(self, model: InkGPTForCausalLM, precision: Precision) -> None:
        self.config, self.precision = model.config, precision
        self.windows = [self.config.get_sliding_window(index) for index in range(self.config.num_hidden_layers)]
        self.parts = nn.ModuleDict(dict(iterate_frozen_parts(model, precision)))
        self.head, self.embed_tokens = self.parts["head"], self.parts["embed_tokens"]
        self.norm = getattr(self.parts, "norm", None)
        self.embed_positions = getattr(self.parts, "embed_positions", model.model.embed_positions)
        self.rotary = model.model.rotary_emb and InkGPTRotaryEmbedding(self.config).to(precision.device)
        self.blocks = [self.parts[f"block_{index}"] for index in range(len(self.windows))]
        self.projections = [part for block in self.blocks for part in block.modules() if isinstance(part, Projection)]
        self.block_weights = [list(weights_of(block).values()) for block in self.blocks]

    @torch.no_grad()
    def copy_weights(self, model: InkGPTForCausalLM) -> None:
        """Into the same addresses, which CUDA graphs hold. Not for weights in oneDNN's layout."""
        for name, part in iterate_frozen_parts(model, self.precision):
            for old, new in zip(weights_of(self.parts[name]).values(), weights_of(part).values(), strict=True):
                old.copy_(new)

    @property
    def packed(self) -> bool:
        return self.projections[0].packed

    def pack(self, packed: bool) -> None:
        """Switch the blocks' weights to one layout; keeping both would double their memory."""
        if self.projections[0].can_pack and packed != self.packed:
            self.block_weights.clear()
            for projection in self.projections:
                projection.pack(packed)
            self.block_weights = [list(weights_of(block).values()) for block in self.blocks]

    def prefill(self, prompts: list[Prefill], cache: KVCache) -> Tensor:
        """The logits that follow each prompt."""
        last_tokens = [end - 1 for end in accumulate(prompt.size for prompt in prompts)]
        return self.logits(self.read(prompts, cache)[last_tokens])

    def read(self, prompts: list[Prefill], cache: KVCache) -> Tensor:
        """Fill the prompts' slots, and return the hidden states of the tokens that were computed, end to end."""
        as_tensor = partial(torch.tensor, device=self.precision.device)
        tokens = as_tensor([token for prompt in prompts for token in prompt.ids[prompt.shared :]])
        positions = as_tensor([place for prompt in prompts for place in range(prompt.shared, len(prompt.ids))])
        hidden, rotation = self.embed(tokens, positions)
        for block, window, states in zip(self.blocks, self.windows, cache.layers(cache.slots), strict=True):
            hidden = block(hidden, rotation=rotation, attend=partial(attend_prompts, prompts, window, *states))
        return hidden

    def step(
        self, tokens: Tensor, positions: Tensor, span: int, cache: KVCache, kernel: Kernel | None = None
    ) -> Tensor:
        """The logits that follow one more token in each of the first slots. `span` exceeds every position."""
        hidden, rotation = self.embed(tokens, positions)
        paged = kernel is not None and self.packed
        by_window = {window: self.places(positions, span, paged, window) for window in set(self.windows)}
        layers = zip(self.blocks, self.windows, self.block_weights, cache.layers(len(tokens), paged), strict=True)
        for block, window, weights, states in layers:
            places = by_window[window]
            if kernel is None:
                hidden = block(hidden, rotation=rotation, attend=partial(attend_step, *(*places, *states)))
            else:
                (hidden,) = kernel([hidden, *(rotation or ()), *places, *states, *weights])
        return self.logits(hidden)

    def places(self, positions: Tensor, span: int, paged: bool, window: int | None = None) -> Any:
        """Where a step's attention writes and reads: the tensors for `attend_pages` or for `attend_step`."""
        if paged:
            return tuple(cut_into_pages(positions, window))
        distances = positions.view(-1, 1, 1, 1) - torch.arange(span, device=positions.device)
        is_hidden = distances < 0 if window is None else (distances < 0) | (distances >= window)
        mask = torch.zeros_like(is_hidden, dtype=self.precision.attention_dtype).masked_fill_(is_hidden, -torch.inf)
        return torch.arange(len(positions), device=positions.device), positions, mask

    def embed(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Rotation | None]:
        hidden = self.embed_tokens(tokens).float()
        if self.embed_positions is not None:
            hidden += self.embed_positions(positions)
        return hidden, None if self.rotary is None else self.rotary(positions)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden if self.norm is None else self.norm(hidden))


def weights_of(block: nn.Module) -> dict[str, Tensor]:
    return dict(block.named_parameters()) | dict(block.named_buffers())
