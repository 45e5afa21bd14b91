"""Continuous batching: a reply leaves the batch when it ends, and a waiting prompt takes its slot."""

from collections import deque

import torch
from torch import Tensor

from inkgpt.modeling.inference.cache import KVCache, Prefill, count_kv_elements
from inkgpt.modeling.inference.compiled import CompiledSteps
from inkgpt.modeling.inference.cuda_graphs import GRAPHED_DEVICES, GraphedSteps
from inkgpt.modeling.inference.decoder import Decoder
from inkgpt.modeling.inference.reply import Reply
from inkgpt.modeling.inference.sampling import extend
from inkgpt.modeling.kernels.hardware import copy_to_device, free_memory

PREFILL_TOKENS = {"cpu": 512}  # read at a time; on a CPU, few enough for the activations to stay in its cache
PREFILL_TOKENS_ON_ACCELERATORS = 2048
READS_BETWEEN_STEPS = 4  # so that long or many prompts do not halt the replies in progress
SHORTEST_SHARED_PREFIX = 4  # copying fewer tokens costs more than computing them
FIRST_REPLY_CAPACITY = 256  # most replies end long before a generous limit, so the cache grows on demand


class Batch:
    """At most `slots` replies in progress, none longer than `longest` with its prompt. More may be added any time."""

    def __init__(
        self, decoder: Decoder, steps: CompiledSteps, slots: int, longest: int, graphs: GraphedSteps | None = None
    ) -> None:
        """`graphs` are those of an earlier batch that has ended. Their cache is used again."""
        self.decoder, self.steps, self.slots, self.longest = decoder, steps, slots, longest
        self.device = decoder.precision.device
        self.waiting: deque[Reply] = deque()
        self.active: list[Reply] = []  # by slot
        with torch.inference_mode():
            if graphs:
                graphs.cache.states.zero_()
            # Two slots from the start, since the compiled step tells a batch from a single reply by its cache.
            dtype = steps.prepare(decoder, slots)
            self.cache = graphs.cache if graphs else KVCache(decoder.config, min(slots, 2), 0, dtype, self.device)
            self.graphs = graphs or (GraphedSteps(decoder, self.cache) if self.device.type in GRAPHED_DEVICES else None)
        self.max_cache_tokens = count_affordable_tokens(decoder, self.cache)
        self.finished = self.finished_tokens = self.reads_in_a_row = 0

    def add(self, replies: list[Reply]) -> None:
        # A step attends as far as its longest row, so prompts of like length go together.
        self.waiting.extend(sorted(replies, key=lambda reply: (-len(reply), reply.prompt)))

    def advance(self) -> bool:
        """Read some prompts if there are any to read, and otherwise take a step. Returns whether work is left."""
        with torch.inference_mode(), torch.autocast(self.device.type, enabled=False):
            self.retire()  # those cancelled since the last call
            overdue = self.reads_in_a_row >= READS_BETWEEN_STEPS and any(reply.tokens for reply in self.active)
            if not overdue and (prompts := self.next_prompts()):
                self.read(prompts)
            elif self.active:
                self.step()
            self.retire()
        return bool(self.waiting or self.active)

    def next_prompts(self) -> list[Prefill]:
        """The rest of any prompt that was too long for one read, and then waiting prompts, which get their slots."""
        budget = PREFILL_TOKENS.get(self.device.type, PREFILL_TOKENS_ON_ACCELERATORS)
        unread = deque((slot, reply.cached, slot) for slot, reply in enumerate(self.active) if reply.needs_prefill)
        prompts: list[Prefill] = []
        while sum(prompt.size for prompt in prompts) < budget and (place := unread.pop() if unread else self.admit()):
            slot, shared, donor = place
            reply = self.active[slot]
            reply.cached = min(len(reply), shared + 2 * budget)
            prompts.append(
                Prefill((reply.prompt + reply.tokens)[: reply.cached], slot, shared, donor, self.decoder.precision)
            )
        return prompts

    def admit(self) -> tuple[int, int, int] | None:
        """The next waiting reply's slot, how many of its tokens another slot holds already, and which slot that is."""
        while self.waiting and self.waiting[0].done:
            self.waiting.popleft()
        if not self.waiting or len(self.active) == self.slots:
            return None
        capacity = self.get_initial_capacity(max(map(len, (*self.active, self.waiting[0]))))
        if self.active and (len(self.active) + 1) * capacity > self.max_cache_tokens:
            return None
        reply = self.waiting.popleft()
        head = reply.prompt[:-1]  # the last token is always computed, for its logits
        overlaps = (
            (min(common_length(head, other.prompt), other.cached), slot) for slot, other in enumerate(self.active)
        )
        shared, donor = max(overlaps, default=(0, 0))
        self.active.append(reply)
        return len(self.active) - 1, shared if shared >= SHORTEST_SHARED_PREFIX else 0, donor

    def get_initial_capacity(self, span: int) -> int:
        return min(self.longest, span + FIRST_REPLY_CAPACITY)

    def read(self, prompts: list[Prefill]) -> None:
        slots, capacity, span = self.cache.slots, self.cache.capacity, max(map(len, self.active))
        if len(self.active) > slots:
            slots = min(self.slots, max(2 * slots, len(self.active) + len(self.waiting)))
        if span > capacity or len(self.active) * capacity > self.max_cache_tokens:
            capacity = self.get_initial_capacity(span)
        self.cache.resize(max(len(self.active), min(slots, self.max_cache_tokens // capacity)), capacity)
        self.reads_in_a_row += 1
        extend_those_read([self.active[prompt.slot] for prompt in prompts], self.decoder.prefill(prompts, self.cache))

    def step(self) -> None:
        """A reply whose prompt is only partly read keeps its row, and reads one more token of the prompt."""
        span = max(reply.cached for reply in self.active) + 1
        if span > self.cache.capacity:
            self.lengthen_cache(min(2 * self.cache.capacity, self.longest))
        rows = [[reply.first_uncached for reply in self.active], [reply.cached for reply in self.active]]
        tokens, positions = copy_to_device(rows, self.device)
        if self.graphs:
            logits = self.graphs(tokens, positions, span)
        else:
            logits = self.steps(self.decoder, tokens, positions, span, self.cache, self.steps_left())
        for reply in self.active:
            reply.cached += 1
        self.reads_in_a_row = 0
        extend_those_read(self.active, logits)

    def lengthen_cache(self, capacity: int) -> None:
        """Replies that no longer fit are preempted: they wait, and are then read again with what they had written."""
        slots = max(1, min(self.cache.slots, self.max_cache_tokens // capacity))
        while len(self.active) > slots:
            self.waiting.appendleft(self.active.pop())
            self.waiting[0].cached = 0
        self.cache.resize(slots, capacity)

    def retire(self) -> None:
        for slot in reversed(range(len(self.active))):
            if self.active[slot].done:
                self.finished += 1
                self.finished_tokens += len(self.active[slot].tokens)
                last = self.active.pop()
                if slot < len(self.active):
                    self.cache.move(len(self.active), slot, last.cached)
                    self.active[slot] = last

    def steps_left(self) -> int:
        """A cautious guess: waiting replies will be as long as finished ones were. Limits are seldom reached."""
        return len(self.waiting) * self.finished_tokens // (max(1, self.finished) * self.slots)


def extend_those_read(replies: list[Reply], logits: Tensor) -> None:
    rows = [row for row, reply in enumerate(replies) if reply.cached == len(reply)]
    if rows:
        extend([replies[row] for row in rows], logits if len(rows) == len(replies) else logits[rows])


def common_length(first: list[int], second: list[int]) -> int:
    differences = (place for place, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def count_affordable_tokens(decoder: Decoder, cache: KVCache) -> int:
    """Half of the memory, since resizing the cache copies it."""
    available = free_memory(decoder.precision.device) + cache.states.nbytes
    return available // (2 * count_kv_elements(decoder.config) * decoder.precision.attention_dtype.itemsize)
