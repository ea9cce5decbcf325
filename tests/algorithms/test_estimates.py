import itertools
import random
import statistics

import pytest

from pitstop.algorithms.estimates import mean_of, pass_at


@pytest.mark.parametrize("k", [1, 2, 5])
def test_pass_at_k_is_the_share_of_all_draws_of_k_that_hold_a_pass(k):
    tasks = [[index < passes for index in range(5)] for passes in (0, 1, 2, 5)]
    counted = statistics.fmean(any(draw) for task in tasks for draw in itertools.combinations(task, k))
    assert pass_at(k, tasks).value == pytest.approx(counted)


def test_no_failure_in_20_tasks_is_not_certainty():
    assert pass_at(1, [[True]] * 20) == pytest.approx((1, 0.8389, 1), abs=1e-4)


def test_one_task_gives_no_interval():
    assert mean_of([[0, 1]]) == (0.5, None, None)


def test_the_intervals_cover_the_truth_although_a_tasks_samples_are_alike():
    draws = random.Random(0)

    def tasks():
        return [[draws.random() < ease for _ in range(4)] for ease in draws.choices([0.05, 0.95], k=50)]

    for estimate in (mean_of, lambda by_task: pass_at(1, by_task)):
        found = [estimate(tasks()) for _ in range(300)]
        assert 0.91 < statistics.fmean(each.low < 0.5 < each.high for each in found) < 0.995
