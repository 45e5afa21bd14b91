"""The arithmetic of PPO and GRPO. Tensors hold real reply tokens only, so there are no masks."""

from itertools import pairwise

import torch
from torch import Tensor


def token_rewards(log_probs: Tensor, reference_log_probs: Tensor, score: float, kl_coef: float) -> Tensor:
    """One reply's rewards: a KL penalty on every token, and the score on the last."""
    rewards = -kl_coef * (log_probs - reference_log_probs)
    rewards[-1] += score
    return rewards


def advantages_and_returns(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimation over one reply. The value after its end is zero."""
    errors = rewards + gamma * torch.cat((values[1:], values.new_zeros(1))) - values
    backwards, running = [], 0.0
    for error in reversed(errors.tolist()):
        running = error + gamma * lam * running
        backwards.append(running)
    advantages = values.new_tensor(backwards[::-1])
    return advantages, advantages + values


def whiten(values: Tensor) -> Tensor:
    variance = values.var() if len(values) > 1 else values.new_zeros(())
    return (values - values.mean()) * torch.rsqrt(variance + 1e-8)


def group_advantages(scores: Tensor, scale: str) -> Tensor:
    """[prompts, replies]: how far each reply beat the others to its prompt, over the spread that `scale` names."""
    shifted = scores - scores[:, :1]  # so that a tie gives exactly 0
    gains = shifted - shifted.mean(1, keepdim=True)
    return gains if scale == "none" else gains / (scores.std(1 if scale == "group" else None, keepdim=True) + 1e-4)


def token_kl(log_probs: Tensor, old_log_probs: Tensor, reference_log_probs: Tensor) -> Tensor:
    """An estimate that is never negative, weighted by the ratio so that its gradient is the KL's too."""
    gap = reference_log_probs - log_probs
    return (gap.exp() - gap - 1) * (log_probs - old_log_probs).exp()


def policy_loss(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, clip: float, clip_high: float | None = None
) -> tuple[Tensor, Tensor]:
    """Each token's clipped surrogate loss, and whether the clip decided it."""
    ratio = (log_probs - old_log_probs).exp()
    plain, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - clip, 1 + (clip_high or clip))
    return torch.maximum(plain, clipped), clipped > plain


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    clipped = values.clamp(old_values - clip, old_values + clip)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)


def explained_variance(values: Tensor, returns: Tensor) -> float:
    """1 for a perfect critic, 0 for one no better than a constant."""
    return float(1 - (returns - values).var(correction=0) / returns.var(correction=0).clamp(min=1e-8))


def distinct_bigrams(replies: list[list[int]]) -> float:
    """The share of token pairs that are different, over all replies; it falls as a policy collapses."""
    bigrams = [pair for reply in replies for pair in pairwise(reply)]
    return len(set(bigrams)) / max(1, len(bigrams))
