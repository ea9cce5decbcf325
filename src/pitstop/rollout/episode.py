"""Sums up episodes."""

import statistics
from collections.abc import Sequence

from pitstop.algorithms.advantages import tied
from pitstop.tasks.episode import Episode

Group = list[Episode]  # of one task


def is_tied(group: Group) -> bool:
    return tied([episode.reward for episode in group])


def summary(episodes: Sequence[Episode], multi_turn: bool) -> dict[str, float]:
    names = dict.fromkeys(name for episode in episodes for name in episode.rewards)
    counts = ("turns", "tool_calls", "tool_errors") if multi_turn else ()
    return {
        "reward/mean": statistics.fmean(episode.reward for episode in episodes),
        **{f"rewards/{n}": statistics.fmean(e.rewards[n] for e in episodes if n in e.rewards) for n in names},
        "completion/tokens": statistics.fmean(episode.sampled_count for episode in episodes),
        "completion/stopped": statistics.fmean(episode.stopped for episode in episodes),
        **{f"episode/{n}": statistics.fmean(getattr(e, n) for e in episodes) for n in counts},
    }
