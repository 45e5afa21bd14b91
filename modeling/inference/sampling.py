"""From logits to the next token of each reply."""

from collections import Counter

import numpy as np
import torch
from torch import Tensor

from inkgpt.modeling.inference.reply import Logprobs, Reply
from inkgpt.modeling.inference.settings import SAMPLING_FIELDS, Settings


def extend(replies: list[Reply], logits: Tensor) -> None:
    """Add a token to each reply. Overwrites `logits`, which are [replies, vocabulary] in float32."""
    noted = {row: logits[row].log_softmax(-1) for row, reply in enumerate(replies) if reply.top_logprobs is not None}
    penalise(logits, replies)
    alike: dict[tuple[float, ...], list[int]] = {}
    for row, reply in enumerate(replies):
        way = () if reply.settings.greedy else tuple(getattr(reply.settings, name) for name in SAMPLING_FIELDS)
        alike.setdefault(way, []).append(row)
    for rows in alike.values():
        tokens = pick([replies[row] for row in rows], logits if len(alike) == 1 else logits[rows])
        for row, token in zip(rows, tokens, strict=True):
            if row in noted:
                values, ids = noted[row].topk(min(replies[row].top_logprobs or 0, logits.shape[-1]))
                likeliest = list(zip(ids.tolist(), values.tolist(), strict=True))
                replies[row].logprobs.append(Logprobs(noted[row][token].item(), likeliest))
            replies[row].append(token)


def pick(replies: list[Reply], logits: Tensor) -> list[int]:
    """For replies that sample in the same way."""
    settings = replies[0].settings
    if settings.greedy:
        # On a CPU, numpy's argmax is vectorised and torch's is not.
        return (logits.numpy() if logits.is_cpu else logits).argmax(-1).tolist()
    draws = torch.tensor([[1 - reply.random.random()] for reply in replies], device=logits.device)
    return sample(logits, draws, settings).tolist()


def penalise(logits: Tensor, replies: list[Reply]) -> None:
    for row, reply in enumerate(replies):
        settings = reply.settings
        banned = list(settings.suppress_tokens)
        if len(reply.tokens) < settings.min_new_tokens:
            banned += reply.stop_ids
        if settings.no_repeat_ngram_size:
            banned += repeating_tokens(reply.prompt + reply.tokens, settings.no_repeat_ngram_size)
        if banned:
            logits[row, banned] = -torch.inf
        if (penalty := settings.repetition_penalty) != 1:
            seen = torch.tensor(list({*reply.prompt, *reply.tokens}), device=logits.device)
            scores = logits[row, seen]
            logits[row, seen] = torch.where(scores < 0, scores * penalty, scores / penalty)
        shifts = dict(settings.logit_bias)
        if settings.frequency_penalty or settings.presence_penalty:
            for token, count in Counter(reply.tokens).items():
                shifts[token] = shifts.get(token, 0) - count * settings.frequency_penalty - settings.presence_penalty
        if shifts:
            logits[row, list(shifts)] += logits.new_tensor(list(shifts.values()))


def repeating_tokens(ids: list[int], size: int) -> list[int]:
    """The tokens that would complete an n-gram which `ids` already holds."""
    begun = ids[len(ids) - size + 1 :]
    return [ids[end] for end in range(size - 1, len(ids)) if ids[end - size + 1 : end] == begun]


def sample(logits: Tensor, draws: Tensor, settings: Settings) -> Tensor:
    """Invert each row's cumulative distribution at its draw from (0, 1]: one random number a row, not one a token."""
    candidates = None
    if 0 < settings.top_k < logits.shape[-1]:
        logits, candidates = logits.topk(settings.top_k)
    weights = logits.sub_(logits.amax(-1, keepdim=True)).div_(settings.temperature).exp_()  # the likeliest weighs 1
    if settings.top_p < 1:
        weights.masked_fill_(weights < lightest_in_nucleus(weights, settings.top_p), 0)
    if settings.min_p:
        weights.masked_fill_(weights < settings.min_p, 0)
    cumulative = weights.cumsum_(-1)
    if cumulative[:, -1].isnan().any():
        raise ValueError("no token can be sampled: the model's logits are not finite, or every token is banned")
    picks = torch.searchsorted(cumulative, draws * cumulative[:, -1:])
    return (picks if candidates is None else candidates.gather(-1, picks))[:, 0]


def lightest_in_nucleus(weights: Tensor, top_p: float) -> Tensor:
    """[rows, 1]: the tokens that are lighter than this together hold no more than 1 - top_p of the weight."""
    ascending = torch.from_numpy(np.sort(weights.numpy())) if weights.is_cpu else weights.sort().values  # as for argmax
    cumulative = ascending.cumsum(-1)
    dropped = torch.searchsorted(cumulative, cumulative[:, -1:] * (1 - top_p), right=True)
    return ascending.gather(-1, dropped.clamp_(max=weights.shape[-1] - 1))
