import math

from pitstop.controller.logprob_check import Baseline, Gap, LogprobCheck, gap_tolerance
from pitstop.trajectory import Sample, Trajectory
from tests.support.cluster import config_for


def steps_passed(means, tokens=10_000, dtype="bfloat16", earlier=(), **settings):
    config, baseline = config_for("m", **settings), Baseline(earlier)
    for passed, mean in enumerate(means):
        gap = Gap(tokens, mean * tokens, max=1.0)
        if gap.mean > gap_tolerance(config, [dtype], baseline, tokens):
            return passed
        baseline.add(gap)
    return len(means)


def test_a_large_model_that_rounds_coarsely_is_not_stopped_even_as_its_gap_drifts():
    assert steps_passed([0.12, 0.09, 0.15, 0.001, 0.2, 0.3]) == 6


def test_a_jump_from_the_runs_own_baseline_stops_it():
    assert steps_passed([0.005, 0.006, 0.08]) == 2
    assert steps_passed([0.054, 0.08, 0.4]) == 2


def test_a_gap_is_never_its_own_excuse():
    assert steps_passed([1.2]) == 0
    assert steps_passed([0.2, 0.4, 0.8]) == 2


def test_fp8_may_differ_by_more_but_not_by_as_much_as_other_weights():
    fp8 = {"engine": {"quantization": "fp8"}}
    assert steps_passed([0.3]) == 0 and steps_passed([0.57, 0.7, 1.0], **fp8) == 2 and steps_passed([1.0], **fp8) == 0
    assert steps_passed([0.04, 0.05, 0.3], **fp8) == 2


def test_a_resumed_run_keeps_its_baseline():
    assert steps_passed([0.08], earlier=[0.005]) == 0
    assert steps_passed([0.3], earlier=[0.1, 0.28]) == 1


def test_one_outlier_among_few_tokens_passes():
    assert steps_passed([0.005, 0.005 + 3 / 64], tokens=64) == 2


def test_the_limit_is_fixed_in_float32_grows_as_temperature_sharpens_and_can_be_set():
    assert steps_passed([9e-4, 2e-3], dtype="float32") == 1
    assert steps_passed([1.9e-3, 2.1e-3], dtype="float32", rollout={"temperature": 0.5}) == 1
    assert steps_passed([0.001, 0.9, 1.1], algorithm={"max_logprob_gap": 1.0}) == 2


def test_tokens_that_the_trainer_could_not_score_are_left_out():
    assert Gap.of([-1.0, math.nan, -2.0], [-1.5, -1.0, -3.0], [2, 2, 1], version=2) == Gap(1, 0.5, 0.5)


def test_with_routing_replay_a_segment_is_as_old_as_its_first_experts():
    segment = Trajectory.of([1], Sample.of([2, 3], [0, 0], [0, 1])).extended([4], Sample.of([5], [0], [1]))
    for replays, expected in ((False, [0, 1, 1]), (True, [0, 0, 0])):
        check = LogprobCheck(config_for("m", trainer={"routing_replay": replays}), None, None, [1], Baseline())
        assert check._versions([segment]).tolist() == expected
