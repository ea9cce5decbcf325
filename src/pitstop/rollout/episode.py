"""Sums up episodes."""

import statistics
from collections.abc import Iterable, Sequence

from pitstop.algorithms.advantages import tied
from pitstop.tasks.episode import Episode

Group = list[Episode]  # of one task


def without_failed(groups: Iterable[Group]) -> list[Group]:
    """Leaves out the failed episodes, and the groups that have no others."""
    return list(filter(None, ([episode for episode in group if not episode.failed] for group in groups)))


def is_tied(group: Group) -> bool:
    """Says whether the group has no two different rewards."""
    return tied([episode.reward for episode in group if not episode.failed] or [0.0])


def summary(episodes: Sequence[Episode], multi_turn: bool) -> dict[str, float]:
    """Returns the means over episodes, none of which may have failed."""
    names = dict.fromkeys(name for episode in episodes for name in episode.rewards)
    counts = ("turns", "tool_calls", "tool_errors") if multi_turn else ()
    rewards = [episode.reward for episode in episodes if not episode.unscored]
    return {
        **({"reward/mean": statistics.fmean(rewards)} if rewards else {}),
        **{f"rewards/{n}": statistics.fmean(e.rewards[n] for e in episodes if n in e.rewards) for n in names},
        "completion/tokens": statistics.fmean(episode.sampled_count for episode in episodes),
        "completion/stopped": statistics.fmean(episode.stopped for episode in episodes),
        **{f"episode/{n}": statistics.fmean(getattr(e, n) for e in episodes) for n in counts},
    }
