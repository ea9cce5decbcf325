from dataclasses import replace

from pitstop.controller.metrics import generation_metrics, trainer_metrics
from pitstop.messages import Usage
from pitstop.trajectory import Sample, Trajectory
from tests.controller.table import episode_of


def test_mfu_is_over_all_gpus_and_only_known_ones():
    usage = Usage(1000, 4e14, {"one": 2e14, "another": 2e14}, 3 * 2**30)
    assert trainer_metrics(usage, 4.0) == {"tokens/trained_per_s": 250, "mfu": 0.25, "memory/trainer_gib": 3}
    assert trainer_metrics(Usage(1000), 4.0) == {"tokens/trained_per_s": 250}
    assert trainer_metrics(Usage(peak_flops={"one": 2e14}), 4.0) == {}  # every group tied


def test_generation_counts_overlapping_time_once_and_pauses_not_at_all():
    episode = episode_of(Trajectory.of([1], Sample.of([2] * 9, [0.0] * 9, [0] * 9)), 0.0)
    spans = [(20.0, 21.0), (10.0, 14.0), (11.0, 12.0), (13.0, 15.0)]
    assert generation_metrics([replace(episode, began=began, ended=ended) for began, ended in spans]) == {
        "time/generation_began": 10,
        "time/generation_ended": 21,
        "tokens/generated_per_s": 4 * 9 / 6,
    }
