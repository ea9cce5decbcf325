"""A rollout: one episode of a task, with its rewards."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pitstop.algorithms.advantages import tied
from pitstop.rollout.environment import Episode
from pitstop.tasks.task import Task


@dataclass(frozen=True, eq=False)
class Rollout:
    """Its lists have a value for each sampled token, one segment after another."""

    task: Task
    episode: Episode
    replica: str
    reward: float
    rewards: dict[str, float]  # by name, before their weights
    teacher: list[float] = field(default_factory=list)  # logprobs
    span: tuple[float, float] = (0, 0)  # when its group was begun and done, in Unix seconds

    @cached_property
    def logprobs(self) -> list[float]:
        return [logprob for segment in self.episode.segments for logprob in segment.sampled_logprobs]

    @cached_property
    def versions(self) -> list[int]:
        return [version for segment in self.episode.segments for version in segment.sampled_versions]

    def row(self, multi_turn: bool) -> dict[str, Any]:
        return {
            "task_id": self.task.id,
            "prompt": self.task.prompt,
            "completion": self.episode.completion,
            "reward": self.reward,
            "rewards": self.rewards,
            "stopped": self.episode.stopped,
        } | ({"transcript": self.episode.messages} if multi_turn else {})


Group = list[Rollout]


def is_tied(group: Group) -> bool:
    return tied([rollout.reward for rollout in group])


def summary(rollouts: Sequence[Rollout], multi_turn: bool) -> dict[str, float]:
    names = dict.fromkeys(name for rollout in rollouts for name in rollout.rewards)
    counts = ("turns", "tool_calls", "tool_errors") if multi_turn else ()
    return {
        "reward/mean": statistics.fmean(rollout.reward for rollout in rollouts),
        **{f"rewards/{n}": statistics.fmean(r.rewards[n] for r in rollouts if n in r.rewards) for n in names},
        "completion/tokens": statistics.fmean(len(rollout.logprobs) for rollout in rollouts),
        "completion/stopped": statistics.fmean(rollout.episode.stopped for rollout in rollouts),
        **{f"episode/{n}": statistics.fmean(getattr(r.episode, n) for r in rollouts) for n in counts},
    }
