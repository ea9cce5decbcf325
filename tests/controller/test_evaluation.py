import dataclasses

from pitstop.controller.evaluation import estimates
from pitstop.tasks.episode import Episode
from tests.support.episodes import TASK


def test_a_task_with_fewer_than_k_samples_left_does_not_count_in_pass_at_k():
    blank = Episode(TASK, [], "", [], stopped=True)
    rewards = [[0], [1, 0], [0, 0, 0, 1]]
    groups = [[dataclasses.replace(blank, reward=r, rewards={"f": r}) for r in each] for each in rewards]
    found = {name: estimate.value for name, estimate in estimates(groups, "f", 1).items()}
    assert found == {"reward/mean": 0.25, "rewards/f": 0.25, "pass@1": 0.25, "pass@2": 0.75, "pass@4": 1}
