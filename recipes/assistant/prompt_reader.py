"""A judge's next token after prompts that begin alike. The common beginning is read once, and kept between calls."""

from collections.abc import Iterator

import torch
from torch import Tensor

from inkgpt.modeling.inference.batching import common_length
from inkgpt.modeling.inference.cache import KVCache, Prefill
from inkgpt.modeling.inference.decoder import Decoder

KEPT_PROMPTS = 2  # a guard has a briefing for each language
TOKENS_AT_A_TIME = 512


class PromptReader:
    """Attention stores and reads prompts in order, so those of one pass can take turns in one slot of the cache."""

    def __init__(self, decoder: Decoder) -> None:
        precision = decoder.precision
        self.decoder = decoder
        self.cache = KVCache(decoder.config, KEPT_PROMPTS, 0, precision.attention_dtype, precision.device)
        self.kept: dict[int, list[int]] = {slot: [] for slot in range(KEPT_PROMPTS)}  # least recently used first

    @torch.inference_mode()
    def likeliest(self, prompts: list[list[int]], count: int) -> list[dict[int, float]]:
        """As `Engine.next_tokens` gives them."""
        self.decoder.pack(True)
        self.cache.resize(KEPT_PROMPTS, max(self.cache.capacity, *map(len, prompts)))
        order = sorted(range(len(prompts)), key=prompts.__getitem__)
        kept, self.kept = self.kept, {slot: [] for slot in self.kept}  # an interrupted pass leaves nothing to reuse
        found = []
        for logits in self.read([prompts[number] for number in order], kept):
            values, tokens = logits.log_softmax(1).topk(min(count, logits.shape[1]))
            found += [dict(zip(*row, strict=True)) for row in zip(tokens.tolist(), values.tolist(), strict=True)]
        self.kept = kept
        by_number = dict(zip(order, found, strict=True))
        return [by_number[number] for number in range(len(prompts))]

    def read(self, prompts: list[list[int]], kept: dict[int, list[int]]) -> Iterator[Tensor]:
        group: list[Prefill] = []
        for number, ids in enumerate(prompts, 1):
            shared, donor = max((common_length(ids[:-1], held), slot) for slot, held in kept.items())
            slot = donor if 2 * shared >= len(kept[donor]) else next(iter(kept))
            del kept[slot]
            kept[slot] = ids
            group.append(Prefill(ids, slot, shared, donor, self.decoder.precision))
            if number == len(prompts) or sum(prompt.size for prompt in group) >= TOKENS_AT_A_TIME:
                yield self.decoder.prefill(group, self.cache)
                group = []
