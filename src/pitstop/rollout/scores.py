"""Adds up the rewards of a task's episodes."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from pitstop.tasks.episode import Episode
from pitstop.tasks.rewards.conventions import Attempt
from pitstop.tasks.rewards.reward import ENVIRONMENT, Reward
from pitstop.tasks.task import Task


@dataclass(frozen=True)
class Score:
    total: float  # weighted
    by_name: dict[str, float]  # unweighted, with each function's details as `name/key`; empty if no reward applied


async def scores(rewards: Sequence[Reward], task: Task, episodes: Sequence[Episode]) -> list[Score]:
    """An episode that no reward applies to gets the mean of the others, so that it is neither praised nor blamed."""
    attempts = list(map(_attempt, episodes))
    named = [dict(episode.rewards) for episode in episodes]
    totals = [episode.rewards.get(ENVIRONMENT, 0.0) for episode in episodes]
    for reward in rewards:
        for index, result in enumerate(await reward(task, attempts)):
            if result:
                totals[index] += reward.weight * result.value
                named[index][reward.name] = result.value
                named[index] |= {f"{reward.name}/{key}": value for key, value in result.details.items()}
    neutral = statistics.mean([total for total, names in zip(totals, named, strict=True) if names] or [0.0])
    return [Score(total if names else neutral, names) for total, names in zip(totals, named, strict=True)]


def _attempt(episode: Episode) -> Attempt:
    ids = [token for part in episode.segments for token in part.sampled_tokens.tolist()]
    return Attempt(episode.completion, episode.stopped, episode.messages, ids, episode.segments[-1].spans[-1].version)
