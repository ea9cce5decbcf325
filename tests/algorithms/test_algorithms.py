import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pitstop.algorithms.advantages import group_advantages
from pitstop.algorithms.losses import policy_loss
from pitstop.algorithms.packing import pack
from pitstop.algorithms.schedule import lr_factor


def test_advantages_are_rewards_standardised_within_the_group():
    assert group_advantages([0, 0, 0, 2]) == pytest.approx([-0.5, -0.5, -0.5, 1.5], abs=1e-3)


@given(st.floats(-1e9, 1e9), st.integers(2, 64))
def test_equal_rewards_give_exactly_zero(reward, samples):
    assert group_advantages([reward] * samples) == [0.0] * samples


def test_rewards_that_differ_by_rounding_give_exactly_zero():
    assert group_advantages([0.1 + 0.2, 0.3, 0.3]) == [0.0] * 3


def test_each_token_is_pushed_by_its_advantage_over_the_batchs_token_count():
    logprobs = torch.tensor([-1.0, -2.0, -3.0], requires_grad=True)
    policy_loss(logprobs, torch.tensor([2.0, 0.0, -1.0]), batch_tokens=10).backward()
    assert logprobs.grad.tolist() == pytest.approx([-0.2, 0, 0.1])


@pytest.mark.parametrize(
    ("schedule", "after_warmup"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.8536, 0.5, 0.1464])],
)
def test_the_learning_rate_warms_up_and_then_follows_its_schedule(schedule, after_warmup):
    assert [lr_factor(step, 6, 2, schedule) for step in range(1, 7)] == pytest.approx([0.5, 1, *after_warmup], abs=1e-4)


@given(st.lists(st.integers(1, 50), min_size=1, max_size=40), st.integers(1, 5), st.integers(1, 200))
def test_packing_places_each_sequence_once_within_the_budget_and_keeps_ranks_in_step(lengths, ranks, budget):
    shares = pack(lengths, ranks, budget)
    micro_batches = list(itertools.chain(*shares))
    assert sorted(itertools.chain(*micro_batches)) == list(range(len(lengths)))
    assert len(shares) == ranks and len({len(share) for share in shares}) == 1
    assert all(len(rows) <= 1 or len(rows) * max(lengths[row] for row in rows) <= budget for rows in micro_batches)
    tokens = [sum(lengths[row] for rows in share for row in rows) for share in shares]
    assert max(tokens) - min(tokens) <= max(lengths)
