"""Log-probabilities without gradients, for many sequences at once.

Models get packed rows where they allow it, and the vocabulary is projected only where a token is scored.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from inkgpt.modeling.inference.decoder import Decoder
from inkgpt.modeling.kernels.fast_path import get_fast_path
from inkgpt.modeling.kernels.hardware import copy_to_device
from inkgpt.modeling.scoring import Batch, build_packed_batch, build_padded_batch
from inkgpt.recipes.evaluation.packed_pass import Row, compute_hidden_states

HEAD_ROWS = {"cpu": 128}  # logits of [rows, vocabulary] are made at a time
HEAD_ROWS_ON_ACCELERATORS = 2048
EXACT_LOGITS = 4


class Request(NamedTuple):
    ids: Sequence[int]
    scored: int  # this many tokens at the end are scored, at least 1 and fewer than all


class Scores(NamedTuple):
    log_probs: list[float]
    is_greedy: bool  # each scored token was the likeliest


class Pass(NamedTuple):
    members: list[int]  # the indices of its requests
    states: Tensor  # hidden states, or logits where only the model's own forward gives them
    places: Tensor  # for each scored token of each member, the row of `states` that predicts it


class Scorer:
    def __init__(self, model: Any, decoder: Decoder | None, max_tokens: int) -> None:
        self.model, self.decoder, self.max_tokens = model, decoder, max_tokens
        self.device = model.device if decoder is None else decoder.precision.device
        self.table = None if decoder is None else model.lm_head.weight.to(self.device)
        self.fast_path = get_fast_path(model) if decoder is None else None

    @torch.no_grad()
    def score(self, requests: Sequence[Request]) -> Iterator[tuple[int, Scores]]:
        """Each request's index and scores, in the order that is quickest."""
        inputs = [tuple(request.ids[:-1]) for request in requests]  # a last token is only ever predicted
        counts = [request.scored for request in requests]
        passes = (
            self.padded(inputs, counts) if self.fast_path and not self.fast_path.packs else self.packed(inputs, counts)
        )
        for members, states, places in passes:
            sizes = [counts[index] for index in members]
            targets = [token for index in members for token in requests[index].ids[-counts[index] :]]
            log_probs, is_greedy = self.read_out(states, places, torch.tensor(targets, device=self.device))
            for index, values, flags in zip(members, log_probs.split(sizes), is_greedy.split(sizes), strict=True):
                yield index, Scores(values.tolist(), bool(flags.all()))

    def packed(self, inputs: list[tuple[int, ...]], counts: list[int]) -> Iterator[Pass]:
        for members, row in self.rows(inputs):
            batch = build_packed_batch(row.sequences, row.prefix_lengths, self.device)
            yield self.run_batch(batch, dict(zip(members, batch.token_indices, strict=True)), counts)

    def run_batch(self, batch: Batch, token_indices: dict[int, np.ndarray], counts: list[int]) -> Pass:
        scored = np.concatenate([indices[-counts[member] :] for member, indices in token_indices.items()])
        distinct, inverse = (copy_to_device(x, self.device) for x in np.unique(scored, return_inverse=True))
        if self.decoder is not None:
            states = compute_hidden_states(self.decoder, batch, distinct)
        elif self.fast_path and self.fast_path.transform:
            states = batch.run(self.model, distinct, lambda _, hidden: hidden)
        else:
            states = self.model(**batch.inputs, use_cache=False).logits.flatten(0, 1)[distinct]
        return Pass(list(token_indices), states, inverse)

    def rows(self, inputs: list[tuple[int, ...]]) -> Iterator[tuple[list[int], Row]]:
        members: list[int] = []
        row = Row()
        for index in sorted(range(len(inputs)), key=inputs.__getitem__):
            ids = inputs[index]
            shared = row.get_prefix_length(ids)
            # Long few-shot examples alone can fill a batch, and must still be shared.
            if members and row.token_count + len(ids) - shared > self.max_tokens + shared:
                yield members, row
                members, row, shared = [], Row(), 0
            row.add(ids, shared)
            members.append(index)
        if members:
            yield members, row

    def padded(self, inputs: list[tuple[int, ...]], counts: list[int]) -> Iterator[Pass]:
        """Choices of one token have the same input, and share a row of the batch."""
        order = sorted(range(len(inputs)), key=lambda index: (-len(inputs[index]), inputs[index]))
        alike = [list(indices) for _, indices in groupby(order, key=inputs.__getitem__)]
        start = 0
        while start < len(alike):
            groups = alike[start : start + max(1, self.max_tokens // len(inputs[alike[start][0]]))]
            start += len(groups)
            batch = build_padded_batch([inputs[group[0]] for group in groups], self.device)
            paths = {index: path for group, path in zip(groups, batch.token_indices, strict=True) for index in group}
            yield self.run_batch(batch, paths, counts)

    def read_out(self, states: Tensor, places: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probability of each target after its place, and whether it was the likeliest token there."""
        size = HEAD_ROWS.get(self.device.type, HEAD_ROWS_ON_ACCELERATORS)
        log_probs, is_greedy = [], []
        for rows, wanted in zip(places.split(size), targets[:, None].split(size), strict=True):
            logits = self.logits(states[rows], wanted)
            log_probs.append(logits.log_softmax(-1).gather(1, wanted)[:, 0])
            is_greedy.append(logits.argmax(-1) == wanted[:, 0])
        return torch.cat(log_probs).cpu(), torch.cat(is_greedy).cpu()

    def logits(self, states: Tensor, wanted: Tensor) -> Tensor:
        if self.decoder is None or self.table is None:
            transform = self.fast_path and self.fast_path.transform
            return transform.apply(self.model.get_output_embeddings()(states)) if transform else states.float()
        logits = self.decoder.head(states)
        if self.decoder.precision.dtype != torch.float32:
            # bfloat16 would round close logits into ties, so those that decide the result are made again in float32.
            decisive = torch.cat((logits.topk(EXACT_LOGITS).indices, wanted), dim=1)
            logits.scatter_(1, decisive, (self.table[decisive] * states[:, None]).sum(-1))
        return logits
