import dataclasses

from pitstop.config.schema import EvalConfig
from pitstop.controller.evaluation.evaluator import estimates
from pitstop.rollout.episode import summary
from pitstop.tasks.episode import Episode
from tests.support.episodes import TASK


def test_a_task_with_fewer_than_k_samples_left_does_not_count_in_pass_at_k():
    blank = Episode(TASK, [], "", [], stopped=True)
    rewards = [[0], [1, 0], [0, 0, 0, 1]]
    groups = [[dataclasses.replace(blank, reward=r, rewards={"f": r}) for r in each] for each in rewards]
    found = {
        name: estimate.value for name, estimate in estimates(groups, EvalConfig(samples=4, pass_reward="f")).items()
    }
    assert found == {"reward/mean": 0.25, "rewards/f": 0.25, "avg@4": 0.25, "pass@1": 0.25, "pass@2": 0.75, "pass@4": 1}


def test_a_sample_counts_only_in_the_figures_of_the_rewards_that_apply_to_it():
    blank = Episode(TASK, [], "", [], stopped=True)
    settings = EvalConfig(pass_reward="f")
    unscored = dataclasses.replace(blank, reward=0.0, unscored=True)
    judged, other = (dataclasses.replace(blank, reward=r, rewards={name: r}) for name, r in [("f", 1), ("g", 3)])
    found = {name: each.value for name, each in estimates([[judged], [other], [unscored]], settings).items()}
    assert found == {"reward/mean": 2, "rewards/f": 1, "rewards/g": 3, "avg@1": 1, "pass@1": 1}
    assert summary([judged, other, unscored], multi_turn=False)["reward/mean"] == 2
    assert estimates([[unscored]], settings) == {} and "reward/mean" not in summary([unscored], multi_turn=False)


def test_an_episode_to_which_the_environment_gave_no_reward_does_not_pass():
    cut_off = Episode(TASK, [], "", [], stopped=False, reward=1, rewards={"format": 1})
    assert estimates([[cut_off]], EvalConfig(pass_reward="environment"))["pass@1"].value == 0
