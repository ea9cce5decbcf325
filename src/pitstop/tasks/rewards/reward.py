"""Holds a run's rewards: checks them against the tasks, and scores episodes with them, trying again after a failure.

Each function has one `Reward`, in the controller, so `reward.concurrency` holds over all rollout workers.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from pitstop.concurrency import retried, together
from pitstop.config.schema import Config
from pitstop.errors import RewardError
from pitstop.tasks.episode import ENVIRONMENT, Episode
from pitstop.tasks.forks import Nursery, PinnedImports
from pitstop.tasks.rewards.built_in import is_built_in
from pitstop.tasks.rewards.conventions import (
    RewardValue,
    Signature,
    TrlLog,
    arguments_for_list,
    arguments_for_one,
    arguments_for_verl_list,
)
from pitstop.tasks.rewards.function import RewardFunctions, Source, label_of, name_of
from pitstop.tasks.rewards.runner import ProcessLostError, RewardRunner
from pitstop.tasks.saved_instance import SavedInstance
from pitstop.tasks.task import Task
from pitstop.trajectory import Sample, Trajectory

Result = RewardValue | RewardError | None  # for one episode; None where the reward does not apply
Report = Callable[[RewardError], None]  # gets the error of each call that fails


class Reward:
    """Scores episodes with one function. A call that fails costs as few episodes as it can."""

    def __init__(self, name: str, weight: float, runner: RewardRunner, config: Config) -> None:
        self.name, self.weight, self.runner = name, weight, runner
        self.takes_batches = False  # a call should get the episodes of many tasks; `check` finds that out
        self.config, self._label = config, runner.label
        self._as_messages = runner.is_model

    def __str__(self) -> str:
        text = self.name if self.weight == 1 else f"{self.weight:g} x {self.name}"
        if self.runner.is_model:  # the plan adds how it runs
            return text
        if self.takes_batches:
            return f"{text} (whole batches, in one process)"
        if self.runner.batched:
            return f"{text} (in one process)"
        return f"{text} (in one process, since its file {self.runner.large})" if self.runner.large else text

    async def signature(self) -> Signature:
        """Returns what the function takes. The first call imports its file."""
        return await self.runner.signature()

    async def check(self, tasks: Sequence[Task], with_instances: bool = False) -> None:
        """Refuses tasks that lack what the function needs, then tries it on the first, with the answer as its reply.

        `with_instances` says that episodes will have instances of a class of tools.
        """
        signature, trial = await self.signature(), _trial_of(tasks[0])
        if with_instances:
            trial = replace(trial, instance=SavedInstance(None, {}))
        offered = [*self._offered(signature, [trial]), *(TrlLog(0).arguments if signature.is_trl else ())]
        if missing := sorted(signature.needs.difference(offered)):
            raise RewardError(
                f"{self._label} takes {', '.join(missing)}, which {tasks[0].where} does not have; "
                f"it can take {', '.join(offered)}"
            )
        # Functions of TRL's and verl's serve mixed datasets, in which only some rows have an answer.
        some_suffice = signature.is_trl or signature.is_verl
        lacking = [task for task in tasks if task.answer in (None, "")]
        if "answer" in signature.needs and lacking and not (some_suffice and len(lacking) < len(tasks)):
            raise RewardError(
                f"{self._label} needs an answer, and {lacking[0].where} has none; "
                f"data.answer_column can name one of {', '.join(lacking[0].columns)}"
            )
        await self.runner.check_answers([(task.where, task.answer) for task in tasks])
        self.runner.join_a_large_neighbour()
        if with_instances and "environments" in signature.takes:  # only a real episode has one to try it on
            self._as_messages = True  # as in TRL, where tools need conversations
        else:
            await self._try(signature, trial)
        await self.runner.look_for_a_model()
        self.takes_batches = self.runner.batched and signature.takes_lists

    async def score(self, groups: Sequence[Sequence[Episode]], report: Report) -> list[Result]:
        """Returns a result for each episode, one group after another. An error is that of the last retry."""
        groups, episodes = list(filter(None, groups)), list(itertools.chain(*groups))
        if not (await self.signature()).takes_lists:
            return _flat(await together(self._settled([episode], report) for episode in episodes))
        if len(groups) > 1:
            try:
                return list(await self._call(episodes, len(groups) * self.config.reward.timeout_s))
            except RewardError as error:
                report(error)
        return _flat(await together(self._score_group(group, report) for group in groups))

    async def _score_group(self, group: Sequence[Episode], report: Report) -> list[Result]:
        """Scores a list. If that keeps failing, it finds the episodes that fail alone, and leaves only those out.

        The others are then scored together again, because the function may compare them.
        """
        results = await self._settled(group, report)
        if len(group) == 1 or not isinstance(results[0], RewardError):
            return results
        singles = await together(self._settled([episode], report, retries=0) for episode in group)
        found = dict(zip(group, _flat(singles), strict=True))
        if sound := [episode for episode in group if not isinstance(found[episode], RewardError)]:
            found.update(zip(sound, await self._settled(sound, report), strict=True))
        return list(found.values())

    async def _settled(self, episodes: Sequence[Episode], report: Report, retries: int | None = None) -> list[Result]:
        """Makes one call, with its retries. If they all fail, each episode gets the error."""
        alone = not (await self.signature()).is_async

        async def attempt() -> list[RewardValue | None]:
            nonlocal alone
            try:
                return await self._call(episodes, self.config.reward.timeout_s, alone)
            except ProcessLostError as error:
                if alone:
                    raise
                report(error)
            alone = True  # any of the calls in that process may have been the cause, so that try does not count
            return await attempt()

        try:
            retries = self.config.reward.retries if retries is None else retries
            return list(await retried(attempt, RewardError, retries, report))
        except RewardError as error:
            return [error] * len(episodes)

    async def _call(self, episodes: Sequence[Episode], limit_s: float, alone: bool = False) -> list[RewardValue | None]:
        signature = await self.signature()
        arguments = signature.chosen(self._offered(signature, episodes))
        try:
            return await self.runner.call(arguments, len(episodes), limit_s, alone)
        except RewardError as error:
            others = f" and {len(episodes) - 1} more" if len(episodes) > 1 else ""
            where = f"{episodes[0].task.where} with the completion {episodes[0].completion!r:.200}{others}"
            located = type(error)(f"{error}\n  on {where}")
            for note in getattr(error, "__notes__", ()):
                located.add_note(note)
            raise located from None

    async def _try(self, signature: Signature, trial: Episode) -> None:
        """Makes the trial call. A TRL function that fails on text is tried with messages, and then keeps to those."""
        failures = []
        may_change = signature.is_trl and isinstance(trial.task.prompt, str) and not self._as_messages
        for as_messages in [False, True] if may_change else [self._as_messages]:
            self._as_messages = as_messages
            [result] = await self._settled([trial], lambda _: None)
            if not isinstance(result, RewardError):
                return
            failures.append(str(result))
        problems = "\nGiven messages in place of text, ".join(dict.fromkeys(failures))
        raise RewardError(f"{problems}\n  (a trial call before training)")

    def _offered(self, signature: Signature, episodes: Sequence[Episode]) -> dict[str, Any]:
        if signature.is_trl:
            return arguments_for_list(episodes, self.config, self._as_messages)
        if signature.takes_lists:
            return arguments_for_verl_list(episodes)
        return arguments_for_one(signature, episodes[0])


def load_rewards(config: Config, given: Sequence[Source] = ()) -> list[Reward]:
    """Returns those of `reward.functions`, then those `given`. Nothing is imported until one is checked or called."""
    if odd := [source for source in given if not (isinstance(source, str) or callable(source))]:
        raise RewardError(f"a reward is a function or the name of one, not {odd[0]!r:.60}")
    sources = [*config.reward.functions, *given]
    if repeated := [source for source in sources if sources.count(source) > 1]:
        raise RewardError(f"{label_of(repeated[0])} is listed twice; to count it more, set reward.weights")
    names = _distinct(list(map(name_of, sources)), taken=[ENVIRONMENT] if config.environment.own_code else [])
    if len(weights := config.reward.weights or [1.0] * len(sources)) != len(sources):
        raise RewardError(
            f"reward.weights has {len(weights)} for {len(sources)} rewards ({', '.join(names)}); give one for each"
        )
    _check_settings(config, dict(zip(names, sources, strict=True)))
    if not sources:
        return []
    nursery = Nursery(lambda _: RewardFunctions(sources, names, config), PinnedImports())
    runners: list[RewardRunner] = []
    for name, source in zip(names, sources, strict=True):
        runners.append(RewardRunner(source, name, config, nursery, runners))
    return [Reward(*parts, config) for parts in zip(names, weights, runners, strict=True)]


def close_rewards(rewards: Sequence[Reward]) -> None:
    """Ends the rewards' processes. Calls in flight are killed, and idle processes may clean up."""
    for reward in rewards:
        reward.runner.kill_calls()
    for reward in rewards:
        reward.runner.close()


async def parameters_of(rewards: Sequence[Reward]) -> set[str]:
    """Returns every name that the rewards take. It imports their files."""
    signatures = [await reward.signature() for reward in rewards]
    return {name for signature in signatures for name in signature.takes}


def _check_settings(config: Config, sources: dict[str, Source]) -> None:
    """Refuses settings for a reward that the run does not have. `sources` has its rewards by their names."""
    for key in ("batched", "args"):
        if unknown := [name for name in getattr(config.reward, key) if name not in sources]:
            raise RewardError(f"reward.{key} names {unknown[0]!r}, but the rewards are: {', '.join(sources) or 'none'}")
    for name in config.reward.args:
        if isinstance(source := sources[name], str) and is_built_in(source):
            raise RewardError(f"reward.args names {name!r}, which is built in and takes no arguments")
    if config.judge.url and "judge" not in sources.values():
        raise RewardError('judge.url is set, but nothing asks the judge; add "judge" to reward.functions')


def _trial_of(task: Task) -> Episode:
    text = "42" if task.answer is None else str(task.answer)
    segment = Trajectory.of([0], Sample.of([0], [0.0], [0]))
    return Episode(task, [segment], text, [{"role": "assistant", "content": text}], stopped=True)


def _flat(lists: Sequence[list[Result]]) -> list[Result]:
    return list(itertools.chain(*lists))


def _distinct(names: list[str], taken: list[str]) -> list[str]:
    chosen = list(taken)
    for name in names:
        candidates = [name, *(f"{name}_{number}" for number in range(2, len(chosen) + 2))]
        chosen.append(next(candidate for candidate in candidates if candidate not in chosen))
    return chosen[len(taken) :]
