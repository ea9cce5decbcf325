"""Gives episodes their rewards: it calls all functions side by side, gathers batches, and adds up the results."""

import asyncio
import statistics
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, replace

from pitstop.concurrency import cancel, together
from pitstop.config.schema import Config
from pitstop.errors import RewardError
from pitstop.rollout.episode import Group
from pitstop.tasks.episode import ENVIRONMENT, Episode
from pitstop.tasks.rewards.reward import Report, Result, Reward


class Scorer:
    """Scores groups as they are played."""

    def __init__(self, rewards: Sequence[Reward], config: Config, report: Report) -> None:
        self._rewards, self._report = rewards, report
        self._batchers = {reward: _Batcher(reward, config, report) for reward in rewards if reward.takes_batches}

    async def scored(self, playing: Awaitable[Group], index: int) -> Group:
        """Awaits a group, and returns it with its rewards. In a batch, groups are in the order of their `index`."""
        places = {reward: batcher.expect(index) for reward, batcher in self._batchers.items()}
        try:
            group = await playing
            played = [episode for episode in group if not episode.failed]
            results = await together(
                places[reward].fill(played) if reward in places else reward.score([played], self._report)
                for reward in self._rewards
            )
        finally:
            for place in places.values():
                place.results.cancel()
        added = {episode: self._added(episode, [each[n] for each in results]) for n, episode in enumerate(played)}
        # An episode that no reward applies to gets the mean of the others, so that it is neither praised nor blamed.
        neutral = statistics.mean([each.reward for each in added.values() if each.rewards] or [0.0])
        for episode, scored in added.items():
            if self._rewards and not (scored.rewards or scored.failed):
                added[episode] = replace(scored, reward=neutral, unscored=True)
        return [added.get(episode, episode) for episode in group]

    async def close(self) -> None:
        await cancel(*(batcher.call for batcher in self._batchers.values() if batcher.call))

    def _added(self, episode: Episode, results: Sequence[Result]) -> Episode:
        total, named = episode.rewards.get(ENVIRONMENT, 0.0), dict(episode.rewards)
        for reward, result in zip(self._rewards, results, strict=True):
            if isinstance(result, RewardError):
                return replace(episode, rewards={}, error=str(result))
            if result:
                total += reward.weight * result.value
                named[reward.name] = result.value
                named |= {f"{reward.name}/{key}": value for key, value in result.details.items()}
        return replace(episode, reward=total, rewards=named, instance=None)


@dataclass(eq=False)
class _Place:
    """Holds a group's place in a batch, from when the group starts. Cancelling `results` gives the place up."""

    index: int
    results: asyncio.Future[list[Result]]
    batcher: "_Batcher"
    episodes: Group | None = None  # once they have been played

    async def fill(self, episodes: Group) -> list[Result]:
        self.episodes = episodes
        self.batcher.filled(self)
        return await self.results


class _Batcher:
    """Gathers the groups for a reward that takes whole batches, and makes one call at a time.

    Where generation and training take turns, a call waits until no group is still being played, or a step's worth is
    ready. With staleness it takes whatever is ready, because one slow episode must not hold up the others.
    """

    def __init__(self, reward: Reward, config: Config, report: Report) -> None:
        self.call: asyncio.Task[None] | None = None
        self._reward, self._report = reward, report
        self._size, self._waits = config.rollout.prompts * config.rollout.samples, not config.algorithm.max_staleness
        self._playing: set[_Place] = set()
        self._ready: list[_Place] = []

    def expect(self, index: int) -> _Place:
        place = _Place(index, asyncio.get_running_loop().create_future(), self)
        self._playing.add(place)
        place.results.add_done_callback(lambda _: self._left(place))
        return place

    def filled(self, place: _Place) -> None:
        self._ready.append(place)
        self._left(place)

    def _left(self, place: _Place) -> None:
        self._playing.discard(place)
        if not self.call or self.call.done():
            self.call = asyncio.create_task(self._call_while_ready())

    async def _call_while_ready(self) -> None:
        while batch := self._next_batch():
            try:
                results = await self._reward.score([place.episodes or [] for place in batch], self._report)
            except Exception as error:
                for place in batch:
                    if not place.results.done():
                        place.results.set_exception(error)
                continue
            for place in batch:
                count = len(place.episodes or [])
                if not place.results.done():
                    place.results.set_result(results[:count])
                del results[:count]

    def _next_batch(self) -> list[_Place]:
        self._ready = [place for place in self._ready if not place.results.done()]
        batch, episodes = [], 0
        for place in self._ready:
            if episodes < self._size:
                batch.append(place)
                episodes += len(place.episodes or [])
        if self._waits and self._playing and episodes < self._size:
            return []
        del self._ready[: len(batch)]
        return sorted(batch, key=lambda place: place.index)
