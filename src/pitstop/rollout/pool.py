"""Plays a task's group of episodes on the rollout workers, and has it scored. The training loop calls only this."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import msgspec

from pitstop.concurrency import together
from pitstop.config.schema import Config, EvalConfig
from pitstop.fleet.left_out import LeftOut, RequestError
from pitstop.fleet.pool import Fleet
from pitstop.fleet.router import Route
from pitstop.images import Image
from pitstop.messages import SamplingParams
from pitstop.rollout.client import RolloutClient, WorkerLostError, WorkerPlan
from pitstop.rollout.episode import Group
from pitstop.rollout.failures import FailureLog
from pitstop.rollout.prompter import Prompter
from pitstop.rollout.scores import Scorer
from pitstop.tasks.episode import Episode
from pitstop.tasks.rewards.reward import Reward
from pitstop.tasks.task import Task


class RolloutPool:
    """Turns tasks into scored groups, whichever replicas, workers, environments and rewards fail meanwhile."""

    def __init__(
        self,
        config: Config,
        *,
        prompter: Prompter,
        workers: WorkerPlan,
        rewards: Sequence[Reward],
        fleet: Fleet,
        teachers: Fleet | None,
        left_out: LeftOut,
        logs: Path,
        say: Callable[[str], None],
    ) -> None:
        self.params = SamplingParams.of(config.rollout, prompter.stop_tokens, config.trainer.routing_replay)
        self.multi_turn, self.left_out = not prompter.plain, left_out
        self._config, self._prompter, self._fleet, self._teachers = config, prompter, fleet, teachers
        self._workers, self._failures = RolloutClient(config, workers, say), FailureLog(logs, say)
        self._scorer = Scorer(rewards, config, self._failures.failed_try)
        self._only_environment_scores = not (rewards or teachers)

    async def __aenter__(self) -> Self:
        try:
            await self._workers.start()
        except BaseException:
            self._workers.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await self._scorer.close()
        finally:
            self._workers.close()

    async def play(
        self, task: Task, index: int, samples: int | None = None, params: SamplingParams | None = None
    ) -> Group | None:
        """Returns an episode for each sample, failed ones too, or None if the engines cannot answer the task.

        The seeds depend only on the config's seed and `index`, the prompt's place in the run.
        """
        seeds = [f"{self._config.seed} {index} {sample}" for sample in range(samples or self._config.rollout.samples)]
        return await self._group(task, index, seeds, params or self.params, self._teachers)

    async def validate(self, task: Task, settings: EvalConfig) -> Group | None:
        """Plays a task as `play` does, but with an evaluation's settings and seeds of its own, and with no teacher.

        The seeds are the same at every step, so that two versions differ only by their weights.
        """
        seeds = [f"{self._config.seed} eval {task.id} {sample}" for sample in range(settings.samples)]
        sampling = settings.model_dump(include={"max_tokens", "temperature", "top_p", "top_k"})
        params = msgspec.structs.replace(self.params, **sampling, sampling_mask=False, routing=False)
        return await self._group(task, task.id, seeds, params, None)

    def probe(self, task: Task) -> tuple[list[int], list[Image]]:
        """Returns a prompt in the task's format, with an image of it but not its text, which may crash an engine."""
        mark = next((file.mark for file in task.images.values()), "")
        prompt = self._prompter.renderer.render(replace(task, prompt=f"{mark}Hi"))
        return prompt.tokens.tolist(), list(prompt.images)

    def stepped(self) -> None:
        """Counts a training step for each replica in service."""
        for fleet in filter(None, (self._fleet, self._teachers)):
            fleet.stepped()

    async def _group(
        self, task: Task, index: int, seeds: list[str], params: SamplingParams, teachers: Fleet | None
    ) -> Group | None:
        began = time.time()
        try:
            group = await self._scorer.scored(self._played(task, seeds, params), index)
            if teachers:
                group = await self._taught(task, group, teachers)
        except RequestError:
            self.left_out.add(task)
            return None
        self.left_out.answered()
        for episode in group:
            if episode.failed:
                self._failures.failed_episode(episode)
        ended = time.time()
        return [replace(episode, began=began, ended=ended) for episode in group]

    async def _played(self, task: Task, seeds: list[str], params: SamplingParams) -> Group:
        async with Route(self._fleet, len(seeds), self.left_out.health_of(task)) as route:
            return await self._played_on(route, task, seeds, params)

    async def _played_on(self, route: Route, task: Task, seeds: list[str], params: SamplingParams) -> Group:
        """Plays a group. If that kills workers, it plays each episode by itself, so that only those at fault fail."""
        try:
            episodes, errors = await self._workers.call(task, route, "play", task, seeds, params)
        except WorkerLostError as error:
            if len(seeds) == 1:
                return [Episode.unplayed(task, str(error))]
            singles = await together(self._played_on(route, task, [seed], params) for seed in seeds)
            return [episode for [episode] in singles]
        for each in errors:
            self._failures.failed_try(each)
        return [self._received(replace(episode, task=task, replica=route.name)) for episode in episodes]

    def _received(self, episode: Episode) -> Episode:
        if self._only_environment_scores and not (episode.rewards or episode.failed):
            has_agent = self._config.environment.has_agent
            who, error = ("agent", "the API's error") if has_agent else ("environment", "LimitReached")
            problem = f"the {who} returned no reward, and reward.functions is empty"
            if not episode.stopped:
                problem += f". It had reached a limit: catch {error}, and return a reward for such episodes"
            return replace(episode, error=f"{problem}\n  on {episode.task.where}")
        return episode

    async def _taught(self, task: Task, group: Group, teachers: Fleet) -> Group:
        sound = [episode for episode in group if not episode.failed]
        async with Route(teachers, len(sound), self.left_out.health_of(task)) as route:
            logprobs = await self._workers.call(task, route, "teach", [episode.segments for episode in sound])
        taught = dict(zip(sound, logprobs, strict=True))
        return [replace(episode, teacher=taught.get(episode)) for episode in group]
