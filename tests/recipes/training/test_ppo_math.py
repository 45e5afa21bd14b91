import math

import pytest
import torch

from inkgpt.recipes.training import ppo_math
from inkgpt.recipes.training.kl_control import KLControl

tensor = torch.tensor


def test_the_score_is_added_once_on_the_last_action():
    rewards = ppo_math.token_rewards(tensor([-1.0, -2.0, -3.0]), tensor([-1.5, -1.0, -3.0]), score=2.0, kl_coef=0.1)
    assert rewards.tolist() == pytest.approx([-0.05, 0.1, 2.0])


@pytest.mark.parametrize("seed", range(20))
def test_gae_equals_its_definition(seed):
    torch.manual_seed(seed)
    (rewards, values), (gamma, lam) = torch.randn(2, seed + 1), torch.rand(2).tolist()
    after = [*values[1:], 0.0]
    errors = [
        reward + gamma * next_value - value for reward, next_value, value in zip(rewards, after, values, strict=True)
    ]
    expected = tensor([sum((gamma * lam) ** k * e for k, e in enumerate(errors[t:])) for t in range(len(errors))])
    torch.testing.assert_close(
        ppo_math.advantages_and_returns(rewards, values, gamma, lam), (expected, expected + values)
    )


def test_with_no_discount_returns_are_the_rewards_to_come():
    _, returns = ppo_math.advantages_and_returns(tensor([1.0, 2.0, 3.0]), tensor([9.0, -4.0, 5.0]), 1.0, 1.0)
    assert returns.tolist() == [6, 5, 3]


def test_whitening():
    assert ppo_math.whiten(tensor([1.0, 2.0, 3.0])).tolist() == pytest.approx([-1, 0, 1])
    assert ppo_math.whiten(tensor([4.0])).tolist() == ppo_math.whiten(tensor([4.0, 4.0]))[:1].tolist() == [0]


def test_the_policy_gains_nothing_beyond_the_clip_and_is_always_blamed():
    log_probs = tensor([1.5, 1.5, 0.5, 0.5, 1.1]).log().requires_grad_()
    loss, clipped = ppo_math.policy_loss(log_probs, torch.zeros(5), tensor([1.0, -1, 1, -1, 2]), clip=0.2)
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([-1.2, 1.5, -0.5, 0.8, -2.2])
    assert clipped.tolist() == [True, False, False, True, False]
    assert log_probs.grad.tolist() == pytest.approx([0, 1.5, -0.5, 0, -2.2])


def test_the_value_loss_is_the_worse_of_plain_and_clipped():
    loss = ppo_math.value_loss(tensor([0.9, -1.0]), torch.zeros(2), torch.ones(2), clip=0.2)
    assert loss.tolist() == pytest.approx([0.5 * 0.8**2, 0.5 * 2**2])


def test_the_kl_weight_is_idle_far_below_the_target_and_lets_go_after_an_excursion():
    control, weights = KLControl(), []
    for kl in [3] * 20 + [600] * 200 + [0] * 80:
        control = control.after(kl, target=6)
        weights.append(control.weight)
    assert set(weights[:20]) == {0} == {weights[-1]}
    assert 0 < weights[20] < weights[60] < weights[219] < 13


@pytest.mark.parametrize("lure", [0.05, 0.3, 1.5])
def test_the_kl_weight_holds_a_drifting_policy_at_its_target(lure):
    """A toy policy, which drifts towards the KL at which the weight balances the reward's lure."""
    control, kl, seen = KLControl(), 0.0, []
    for _ in range(400):
        kl += 0.5 * math.tanh(lure / (0.05 + control.weight) - kl / 6)
        control = control.after(kl, target=6)
        seen.append(kl)
    assert max(seen) < 12
    assert 3 < seen[-1] < 6.3


def test_the_token_kl_has_the_true_kl_as_its_mean_and_its_gradient():
    logits, reference = torch.randn(2, 5, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    own, reference = logits.requires_grad_().log_softmax(0), reference.log_softmax(0)
    mean = (own.detach().exp() * ppo_math.token_kl(own, own.detach(), reference)).sum()
    true = (own.exp() * (own - reference)).sum()
    torch.testing.assert_close(mean, true)
    torch.testing.assert_close(*(torch.autograd.grad(kl, logits, retain_graph=True) for kl in (mean, true)))


def test_diagnostics():
    assert ppo_math.explained_variance(tensor([0.0, 1.0]), tensor([0.0, 2.0])) == 0.75
    assert ppo_math.distinct_bigrams([[1, 2, 1, 2], [1, 2], [7]]) == 2 / 4
