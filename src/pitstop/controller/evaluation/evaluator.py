"""Samples a model on validation tasks, and sums up the results. A run and `pitstop eval` both use it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pitstop.algorithms.estimates import Estimate, mean_of, pass_at
from pitstop.concurrency import together
from pitstop.config.schema import EvalConfig
from pitstop.controller.evaluation.sets import by_set, sets_of
from pitstop.rollout.episode import Group, summary, without_failed
from pitstop.rollout.pool import RolloutPool
from pitstop.tasks.episode import ENVIRONMENT, Episode
from pitstop.tasks.task import Task


@dataclass(frozen=True)
class Evaluation:
    """Holds what a model answered to some tasks."""

    tasks: Sequence[Task]
    groups: Sequence[Group]  # one for each task, with its failed episodes; empty if the engines could not answer it
    settings: EvalConfig
    multi_turn: bool

    @property
    def episodes(self) -> list[Episode]:
        """Returns every episode, failed ones too."""
        return [episode for group in self.groups for episode in group]

    def figures(self) -> dict[str, Estimate | float]:
        """Returns the figures of all the tasks, and then of each set. Those of the rewards have an interval."""
        return by_set(self.groups, self.tasks, self._figures_of)

    def metrics(self) -> dict[str, float]:
        """Returns the figures without their intervals."""
        return {name: each.value if isinstance(each, Estimate) else each for name, each in self.figures().items()}

    def samples(self) -> Iterator[dict[str, Any]]:
        """Yields a row for each episode that has not failed."""
        narrowest = {place: name for name, places in sets_of(self.tasks).items() for place in places}
        for place, group in enumerate(self.groups):
            for episode in group:
                if not episode.failed:
                    yield {"set": narrowest.get(place)} | episode.row(self.multi_turn)

    def _figures_of(self, groups: Sequence[Group]) -> dict[str, Estimate | float]:
        sound = without_failed(groups)
        figures: dict[str, Estimate | float] = {
            "tasks": len(sound),
            "left_out": sum(not group for group in groups),
            "episode/failed": sum(episode.failed for group in groups for episode in group),
        }
        if sound:  # the estimates replace the summary's rewards, since they weigh each task alike
            figures.update(summary([episode for group in sound for episode in group], self.multi_turn))
            figures.update(estimates(sound, self.settings))
        return figures


async def evaluate(pool: RolloutPool, tasks: Sequence[Task], settings: EvalConfig) -> Evaluation:
    """Plays and scores every task on the weights that the engines have. Those must not change meanwhile."""
    groups = await together(pool.validate(task, settings) for task in tasks)
    return Evaluation(tasks, [group or [] for group in groups], settings, pool.multi_turn)


def estimates(groups: Sequence[Group], settings: EvalConfig) -> dict[str, Estimate]:
    """Returns the mean rewards, avg@k and pass@k. No episode may have failed.

    A figure leaves out the samples that its reward does not apply to, and pass@k also the tasks that then have fewer
    than k.
    """
    values = {"reward/mean": [[episode.reward for episode in group if not episode.unscored] for group in groups]}
    for name in dict.fromkeys(name for group in groups for episode in group for name in episode.rewards):
        values[f"rewards/{name}"] = [[each.rewards[name] for each in group if name in each.rewards] for group in groups]
    found = {name: mean_of(list(filter(None, by_task))) for name, by_task in values.items() if any(by_task)}
    if not (reward := settings.pass_reward):
        return found
    if mean := found.get(f"rewards/{reward}"):
        found[f"avg@{settings.samples}"] = mean
    passed = [
        [each.rewards.get(reward, -math.inf) >= settings.pass_threshold for each in group if _applies(reward, each)]
        for group in groups
    ]
    for k in ks_up_to(settings.samples):
        if enough := [each for each in passed if len(each) >= k]:
            found[f"pass@{k}"] = pass_at(k, enough)
    return found


def ks_up_to(samples: int) -> list[int]:
    """Returns each k for which there is a pass@k: 1, 2, 4 and so on, and the samples themselves."""
    return sorted({*(2**power for power in range(samples.bit_length())), samples})


def _applies(name: str, episode: Episode) -> bool:
    """Says whether the reward applies. An environment always does: one that gave no reward was cut off, and fails."""
    reward = name.partition("/")[0]
    return reward == ENVIRONMENT or name in episode.rewards or reward in episode.rewards
