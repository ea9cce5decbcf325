"""The options of a loss, each against values worked out by hand."""

import math

import numpy as np
import pytest
import torch

from pitstop.algorithms.advantages import leave_one_out_standardised
from pitstop.algorithms.credit import AdvantageEstimator, shaped
from pitstop.algorithms.objective import Objective
from pitstop.algorithms.registry import check_algorithm, loss_of
from pitstop.errors import InputError
from tests.algorithms.batches import scored
from tests.support.cluster import config_for


def objective(**algorithm):
    return Objective(loss_of(config_for("m", algorithm=algorithm)))


def example_of(advantage, old, sampled=None, reference=None):
    example = scored(0, 0, np.log(sampled or old), reference and np.log(reference))
    example.advantages, example.old = advantage, np.log(old)
    return example


def gradient(example, now, **algorithm):
    logprobs = torch.tensor(now, dtype=torch.float64).log().requires_grad_()
    return torch.autograd.grad(objective(**algorithm).policy([example], logprobs), logprobs)[0].tolist()


def test_a_dual_clip_stops_the_gradient_of_a_large_ratio_with_a_negative_advantage_only():
    now, old = [0.1, 0.25, 0.4], [0.1] * 3
    assert gradient(example_of(-2.0, old), now) == pytest.approx([2, 5, 8])
    assert gradient(example_of(-2.0, old), now, dual_clip=3.0) == pytest.approx([2, 5, 0])
    assert gradient(example_of(2.0, old), now, dual_clip=3.0, clip_high=9.0) == pytest.approx([-2, -5, -8])


@pytest.mark.parametrize(
    ("estimator", "penalties", "slopes"),
    [
        ("k1", [math.log(2), -math.log(4)], [1, 1]),
        ("abs", [math.log(2), math.log(4)], [1, -1]),
        ("k2", [math.log(2) ** 2 / 2, math.log(4) ** 2 / 2], [math.log(2), -math.log(4)]),
        ("k3", [math.log(2) - 0.5, 3 - math.log(4)], [0.5, -3]),
    ],
)
def test_a_kl_estimator_in_the_loss_and_in_the_reward(estimator, penalties, slopes):
    now, settings = [0.2, 0.1], {"kl": 1.0, "kl_estimator": estimator}
    example = example_of(0.0, now, reference=[0.1, 0.4])
    assert gradient(example, now, **settings) == pytest.approx(slopes)
    unmoved = example_of(0.0, now, reference=now)
    AdvantageEstimator(config_for("m", algorithm={"name": "rloo"} | settings))([[example, unmoved]])
    assert example.advantages == pytest.approx(-sum(penalties), abs=1e-6)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [1, 1, 1]),
        ({"importance": "token"}, [0.25, 1.5, 2]),
        ({"importance_floor": 0.5}, [0, 1.5, 0]),
        ({"importance": "sequence"}, [1.5] * 3),
        ({"importance": "sequence_mask", "importance_cap": 1.1}, [0] * 3),
        ({"importance": "sequence_mask", "importance_floor": 1.0, "importance_cap": 1.2}, [0.25, 1.5, 4]),
        ({"importance": "off", "max_staleness": 1}, [1, 1, 1]),
        ({"importance": "sequence", "importance_cap": 1.2}, [1.2] * 3),
        ({"importance": "sequence", "importance_cap": 1.2, "importance_floor": 0.0}, [0] * 3),
    ],
)
def test_importance_weights(settings, weights):
    old = [0.05, 0.3, 0.8]
    assert gradient(example_of(-1.0, old, sampled=[0.2] * 3), old, **settings) == pytest.approx(weights, abs=1e-6)


def test_a_corrected_k3_has_the_gradient_of_k2_and_none_past_its_clamp():
    now, settings = [0.2, 0.1, 0.01], {"kl": 1.0, "kl_clamp": 10.0}
    example, slopes = example_of(0.0, now, [0.1, 0.2, 0.01], [0.1, 0.4, 0.9]), np.log([2, 1 / 4, 1])
    assert gradient(example, now, kl_correction="current", **settings) == pytest.approx(slopes)
    assert gradient(example, now, kl_correction="sampling", **settings) == pytest.approx(slopes * [2, 0.5, 1])


def test_an_advantage_is_divided_by_the_deviation_of_the_other_rewards_unless_those_are_tied():
    assert leave_one_out_standardised([0, 1, 2, 9], eps=0)[3] == pytest.approx(8)
    assert leave_one_out_standardised([0, 0, 0, 3], eps=0) == pytest.approx([-(3**-0.5)] * 3 + [3])
    assert leave_one_out_standardised([0, 2]) == [-2, 2]


def test_a_reward_is_stretched_unless_its_episode_was_cut_off():
    settings = config_for("m", algorithm={"reward_range": [-1.0, 1.0], "truncated_reward": 0.0}).algorithm
    assert [shaped(reward, True, settings) for reward in (-3, 0.25, 7)] == [-1, -0.5, 1]
    assert shaped(1, False, settings) == 0


@pytest.mark.parametrize(("name", "advantage", "count"), [("grpo", 1.0, 2), ("grpo", -1.0, 1), ("gspo", 1.0, 4)])
def test_only_tokens_that_the_clip_holds_back_count_as_clipped(name, advantage, count):
    logprobs = np.log([0.05, 0.1, 0.2, 0.3])
    assert objective(name=name).clipped_tokens(example_of(advantage, [0.1] * 4), logprobs) == count


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "cispo", "dual_clip": 3.0}, "dual_clip has no effect with cispo"),
        ({"loss": "a.py:b", "dual_clip": 3.0}, "dual_clip has no effect with algorithm.loss"),
        ({"kl_estimator": "k2"}, "kl_estimator has no effect without algorithm.kl"),
        ({"kl_clamp": 10.0}, "kl_clamp has no effect without algorithm.kl"),
        ({"kl": 0.1, "kl_in": "reward", "kl_correction": "current"}, "kl_correction has no effect on a KL in the"),
        ({"loss": "sapo", "dual_clip": 3.0}, "dual_clip has no effect with sapo"),
        ({"loss": "sapo", "clip_low": 0.0}, "neither can be 0"),
        ({"loss": "dppo"}, "'dppo' is none of clipped, .*dppo_tv"),
        ({"advantage": "grpo"}, "'grpo' is none of centred"),
        ({"name": "distill", "loss": "gspo"}, "learns from rewards, and distill does not"),
        ({"name": "dr_grpo", "advantage_eps": 1e-6}, "advantage_eps has no effect"),
        ({"name": "ppo", "advantage": "centred"}, "advantage has no effect with ppo"),
        ({"name": "reinforce++", "advantage": "centred", "gamma": 0.5}, "gamma has no effect"),
        ({"value_clip": 0.5}, "value_clip has no effect with grpo"),
        ({"importance": "off", "importance_cap": 2.0}, "importance_cap has no effect"),
        ({"overlong_penalty": 0.5}, "overlong_penalty has no effect without"),
        ({"reward_range": [1.0, -1.0]}, "lower end first"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        check_algorithm(config_for("m", algorithm=settings))


@pytest.mark.parametrize("key", ["warmup_from", "min_lr_ratio"])
def test_a_part_of_a_schedule_that_would_do_nothing_is_refused(key):
    with pytest.raises(InputError, match=f"trainer.{key} has no effect"):
        check_algorithm(config_for("m", trainer={key: 0.1}))
