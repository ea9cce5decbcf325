"""Each algorithm against its paper's formula, written out here a token at a time."""

import math
import random
import statistics

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pitstop.algorithms import losses
from pitstop.algorithms.advantages import centred, gae, leave_one_out, overlong_penalty, standardised, whitened
from pitstop.algorithms.credit import AdvantageEstimator
from pitstop.algorithms.objective import Objective
from pitstop.algorithms.registry import ALGORITHMS
from pitstop.messages import LossSpec
from tests.algorithms.batches import examples_for, policy_loss, scored
from tests.support.cluster import config_for

REWARDS, LENGTHS, LIMIT, KL = [1.0, 0.0, 0.5, 2.5], [3, 10, 1, 9], 10, 0.3
SAMPLES = range(len(REWARDS))


def noisy(rows, scale, seed):
    draws = random.Random(seed)
    return [[value + draws.gauss(0, scale) for value in row] for row in rows]


OLD = noisy([[-3.0] * length for length in LENGTHS], 0.5, 0)
SAMPLED, REFERENCE, VALUES = noisy(OLD, 0.6, 1), noisy(OLD, 0.5, 2), noisy(OLD, 1, 3)


def configured(name, **settings):
    return config_for("m", rollout={"max_tokens": LIMIT, "samples": 4}, algorithm={"name": name} | settings)


def outcomes(critic=False):
    group = [scored(REWARDS[i], LENGTHS[i], SAMPLED[i], REFERENCE[i], VALUES[i] if critic else None) for i in SAMPLES]
    for example, old in zip(group, OLD, strict=True):
        example.old = np.array(old)
    return group


def surrogate(ratio, advantage, low=0.2, high=0.2):
    return torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)


def ratios(new, i):
    return (new[i] - torch.tensor(OLD[i])).exp()


def z(rewards):
    return [(reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-4) for reward in rewards]


def penalties(i):
    return [KL * (ours - theirs) for ours, theirs in zip(OLD[i], REFERENCE[i], strict=True)]


def over_the_batch(rows):
    flat = [value for row in rows for value in row]
    return [(torch.tensor(row) - statistics.mean(flat)) / statistics.stdev(flat) for row in rows]


def grpo(new):
    quotients = [(torch.tensor(REFERENCE[i]) - new[i]).exp() for i in SAMPLES]
    kls = [quotient - quotient.log() - 1 for quotient in quotients]
    return sum((surrogate(ratios(new, i), z(REWARDS)[i]) - KL * kls[i]).mean() for i in SAMPLES) / 4


def dr_grpo(new):
    return sum(surrogate(ratios(new, i), REWARDS[i] - 1).sum() for i in SAMPLES) / (4 * LIMIT)


def dapo(new):
    shaped = z([1.0, 0.0 - 1, 0.5, 2.5 - 0.5])  # the last two tokens before the limit cost a half each
    return sum(surrogate(ratios(new, i), shaped[i], 0.2, 0.28).sum() for i in SAMPLES) / sum(LENGTHS)


def gspo(new):
    return sum(surrogate(ratios(new, i).prod() ** (1 / LENGTHS[i]), z(REWARDS)[i], 3e-4, 4e-4) for i in SAMPLES) / 4


def cispo(new):
    return sum((ratios(new, i).clamp(max=5).detach() * z(REWARDS)[i] * new[i]).sum() for i in SAMPLES) / sum(LENGTHS)


def reinforce_plus_plus(new):
    advantages = over_the_batch([[REWARDS[i] - sum(penalties(i)[t:]) for t in range(LENGTHS[i])] for i in SAMPLES])
    return sum(surrogate(ratios(new, i), advantages[i]).mean() for i in SAMPLES) / 4


def ppo_advantages(i, gamma=0.9, lam=0.8):
    rewards, values = [-penalty for penalty in penalties(i)], [*VALUES[i], 0]
    rewards[-1] += REWARDS[i]
    errors = [rewards[t] + gamma * values[t + 1] - values[t] for t in range(LENGTHS[i])]
    return [sum((gamma * lam) ** ahead * error for ahead, error in enumerate(errors[t:])) for t in range(LENGTHS[i])]


def ppo(new):
    advantages = over_the_batch([ppo_advantages(i) for i in SAMPLES])
    return sum(surrogate(ratios(new, i), advantages[i]).sum() for i in SAMPLES) / sum(LENGTHS)


def truncated(new):
    weights = [(torch.tensor(OLD[i]) - torch.tensor(SAMPLED[i])).exp().clamp(max=2) for i in SAMPLES]
    assert 0 < (torch.cat(weights) == 2).sum() < sum(LENGTHS)
    return sum((weights[i] * surrogate(ratios(new, i), z(REWARDS)[i])).mean() for i in SAMPLES) / 4


@pytest.mark.parametrize("moved", [0, 3e-4, 1])
@pytest.mark.parametrize(
    ("objective", "name", "settings"),
    [
        (grpo, "grpo", {"kl": KL}),
        (dr_grpo, "dr_grpo", {}),
        (dapo, "dapo", {}),
        (gspo, "gspo", {}),
        (cispo, "cispo", {}),
        (reinforce_plus_plus, "reinforce++", {"kl": KL}),
        (ppo, "ppo", {"kl": KL, "gamma": 0.9, "gae_lambda": 0.8}),
        (truncated, "grpo", {"max_staleness": 1}),
    ],
)
def test_the_loss_and_its_gradient_are_the_papers(objective, name, settings, moved):
    config, new = configured(name, **settings), [torch.tensor(row, requires_grad=True) for row in noisy(OLD, moved, 4)]
    examples = examples_for(config, [outcomes(critic=name == "ppo")], OLD if moved else ())
    actual, expected = policy_loss(config, examples, new), -objective(new)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(torch.autograd.grad(actual, new), torch.autograd.grad(expected, new))


def test_rloos_gradient_is_reinforce_with_the_other_samples_as_the_baseline():
    config, new = configured("rloo", kl=KL), [torch.tensor(row, requires_grad=True) for row in OLD]
    rewards = [REWARDS[i] - sum(penalties(i)) for i in SAMPLES]
    expected = -sum((rewards[i] - (sum(rewards) - rewards[i]) / 3) * new[i].sum() for i in SAMPLES) / 4
    actual = policy_loss(config, examples_for(config, [outcomes()], OLD), new)
    torch.testing.assert_close(torch.autograd.grad(actual, new), torch.autograd.grad(expected, new))


def test_the_value_model_regresses_on_the_returns_of_gae():
    config = configured("ppo", kl=KL, gamma=0.9, gae_lambda=0.8)
    values = torch.tensor([value for row in noisy(VALUES, 1, 5) for value in row])
    returns = torch.cat([torch.tensor(ppo_advantages(i)) + torch.tensor(VALUES[i]) for i in SAMPLES])
    actual = Objective(LossSpec()).value(examples_for(config, [outcomes(critic=True)], OLD), values)
    torch.testing.assert_close(actual, (values - returns).square().mean() / 2)


def test_the_expected_gradient_of_distillation_is_that_of_the_reverse_kl():
    torch.manual_seed(0)
    logits, teacher = torch.randn(7, requires_grad=True), torch.randn(7).log_softmax(0)
    student = logits.log_softmax(0)
    every_token = losses.LossInputs(student, student.detach(), student.detach(), teacher, torch.zeros(7), [1] * 7)
    actual = (student.detach().exp() * losses.clipped(losses.taught(every_token), 0.2, 0.2)).sum()
    expected = (student.exp() * (student - teacher)).sum()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits, retain_graph=True) for loss in (actual, expected)))


def test_figures_worked_by_hand():
    assert standardised([0, 0, 0, 2]) == pytest.approx([-0.5, -0.5, -0.5, 1.5], abs=1e-3)
    assert centred([0, 0, 0, 2]) == [-0.5, -0.5, -0.5, 1.5]
    assert leave_one_out([0, 0, 3, 3]) == [-2, -2, 2, 2]
    assert gae([0, 0, 1], [0.5, 0.25, 0.5], gamma=1, lam=0.5).tolist() == [0, 0.5, 0.5]
    assert np.concatenate(whitened([np.array([1, 2]), np.array([3])])) == pytest.approx([-1, 0, 1])
    assert [overlong_penalty(length, 20, 4) for length in (1, 16, 17, 20)] == [0, 0, -0.25, -1]


@pytest.mark.parametrize("name", [name for name in ALGORITHMS if name not in ("ppo", "sft")])
@given(reward=st.floats(-1e9, 1e9), samples=st.integers(2, 9))
def test_rewards_that_are_equal_but_for_rounding_give_exactly_zero(name, reward, samples):
    group = [scored(reward, 1, [-1.0] * length) for length in range(1, samples)]
    group.append(scored(math.nextafter(reward, 0), 1, [-1.0]))
    AdvantageEstimator(configured(name))([group])
    assert not any(np.any(example.advantages) for example in group)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_the_shares_of_any_cut_add_up_and_stay_finite_when_the_policy_has_moved_far(name):
    config, new = configured(name), [torch.tensor(row, requires_grad=True) for row in noisy(OLD, 0.3, 4)]
    examples = examples_for(config, [outcomes(critic=name == "ppo")], OLD)
    parts = [policy_loss(config, examples[cut], new[cut]) for cut in (slice(1), slice(1, 4))]
    torch.testing.assert_close(sum(parts), policy_loss(config, examples, new))
    far = policy_loss(config, examples, [row + 200 for row in new])
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(far, new))


@pytest.mark.parametrize("name", ["grpo", "dr_grpo", "rloo"])
def test_an_episode_whose_group_has_failed_has_no_advantage(name):
    [example] = examples_for(config_for("m", algorithm={"name": name}), [[scored(1.0, 1, [-1.0])]])
    assert example.advantages == 0
