"""A run's rewards: checks them against the tasks, and calls them under the time limit.

Plain functions share one process, which alone imports their files, so that a model they load is loaded once and is
not forked. Async functions run on the controller's event loop.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from pitstop.concurrency import together
from pitstop.config.schema import Config
from pitstop.errors import RewardError
from pitstop.tasks.clock import Cancelled, Clock, Overdue
from pitstop.tasks.forks import Died, Forks
from pitstop.tasks.rewards.conventions import (
    Attempt,
    RewardValue,
    Signature,
    TrlLog,
    arguments_for_group,
    arguments_for_one,
)
from pitstop.tasks.rewards.function import RewardFunction, Source, label_of, name_of
from pitstop.tasks.task import Task

ENVIRONMENT = "environment"  # the name of what an environment returns


class Reward:
    def __init__(self, name: str, weight: float, source: Source, config: Config, in_fork: Callable[..., Any]) -> None:
        self.name, self.weight = name, weight
        self._source, self._config, self._in_fork = source, config, in_fork
        self._label = label_of(source)
        self._description: tuple[Signature, bool] | None = None
        self._as_messages = False

    def __str__(self) -> str:
        return self.name if self.weight == 1 else f"{self.weight:g} x {self.name}"

    async def signature(self) -> Signature:
        """Returns what the function takes. The first call imports its file."""
        return (await self._described())[0]

    async def check(self, tasks: Sequence[Task]) -> None:
        """Refuses tasks that lack what the function needs, then tries it on the first, with the answer as its reply."""
        signature, checks_answers = await self._described()
        text = "42" if tasks[0].answer is None else str(tasks[0].answer)
        trial = Attempt(text, True, [{"role": "assistant", "content": text}], ids=[0], version=0)
        offered = [*self._offered(signature, tasks[0], [trial]), *(TrlLog(0).arguments if signature.is_trl else ())]
        if missing := sorted(signature.needs.difference(offered)):
            raise RewardError(
                f"{self._label} takes {', '.join(missing)}, which {tasks[0].where} does not have; "
                f"it can take {', '.join(offered)}"
            )
        # Functions of TRL's and verl's serve mixed datasets, in which only some rows have an answer.
        some_suffice = signature.is_trl or "solution_str" in signature.takes
        lacking = [task for task in tasks if task.answer in (None, "")]
        if "answer" in signature.needs and lacking and not (some_suffice and len(lacking) < len(tasks)):
            raise RewardError(
                f"{self._label} needs an answer, and {lacking[0].where} has none; "
                f"data.answer_column can name one of {', '.join(lacking[0].columns)}"
            )
        if checks_answers:
            await self._untimed(RewardFunction.check_answers, [(task.where, task.answer) for task in tasks])
        await self._try(signature, tasks[0], trial)

    async def __call__(self, task: Task, attempts: Sequence[Attempt]) -> list[RewardValue | None]:
        """None where the reward does not apply."""
        signature = await self.signature()
        calls = [attempts] if signature.is_trl else [[attempt] for attempt in attempts]
        return [each for some in await together(self._call(signature, task, call) for call in calls) for each in some]

    async def _try(self, signature: Signature, task: Task, trial: Attempt) -> None:
        """A TRL function that was written for conversations gets them, even if the prompts are text."""
        failures = []
        may_change = signature.is_trl and isinstance(task.prompt, str) and not self._as_messages
        for as_messages in [False, True] if may_change else [self._as_messages]:
            self._as_messages = as_messages
            try:
                await self._call(signature, task, [trial])
                return
            except RewardError as error:
                failures.append(str(error))
        problems = "\nGiven messages in place of text, ".join(dict.fromkeys(failures))
        raise RewardError(f"{problems}\n  (a trial call before training)")

    async def _call(self, signature: Signature, task: Task, attempts: Sequence[Attempt]) -> list[RewardValue | None]:
        call = signature.chosen(self._offered(signature, task, attempts)), len(attempts)
        limit_s = self._config.reward.timeout_s
        try:
            if signature.is_async:
                return await Clock(limit_s).run(self._here.call_async(*call))
            return await self._in_fork(limit_s, RewardFunction.call, *call)
        except Overdue as error:
            problem = f"{self._label} {error} (reward.timeout_s)"
        except Died as error:
            problem = f"{self._label} did not return: {error}"
        except RewardError as error:
            problem = str(error)
        except Cancelled as error:
            problem = f"{self._label} {error}"
        others = f" and {len(attempts) - 1} more" if len(attempts) > 1 else ""
        raise RewardError(f"{problem}\n  on {task.where} with the completion {attempts[0].completion!r:.200}{others}")

    def _offered(self, signature: Signature, task: Task, attempts: Sequence[Attempt]) -> dict[str, Any]:
        if signature.is_trl:
            return arguments_for_group(task, attempts, self._config, self._as_messages)
        return arguments_for_one(signature, task, attempts[0])

    async def _described(self) -> tuple[Signature, bool]:
        self._description = self._description or await self._untimed(RewardFunction.describe)
        return self._description

    async def _untimed(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Importing a file may download a model, and there may be millions of answers to check."""
        try:
            return await self._in_fork(None, method, *arguments)
        except Died as error:
            raise RewardError(f"{self._label} could not be loaded: {error}") from None

    @functools.cached_property
    def _here(self) -> RewardFunction:
        return RewardFunction(self._source, self._config)


def load_rewards(config: Config, given: Sequence[Source] = ()) -> list[Reward]:
    """Those of `reward.functions`, then those `given`. Nothing is imported until a reward is checked or called."""
    if odd := [source for source in given if not (isinstance(source, str) or callable(source))]:
        raise RewardError(f"a reward is a function or the name of one, not {odd[0]!r:.60}")
    sources = [*config.reward.functions, *given]
    if repeated := [source for source in sources if sources.count(source) > 1]:
        raise RewardError(f"{label_of(repeated[0])} is listed twice; to count it more, set reward.weights")
    names = _distinct(list(map(name_of, sources)), taken=[ENVIRONMENT] if config.environment.function else [])
    if len(weights := config.reward.weights or [1.0] * len(sources)) != len(sources):
        raise RewardError(
            f"reward.weights has {len(weights)} for {len(sources)} rewards ({', '.join(names)}); give one for each"
        )
    if not sources:
        return []
    loaded = functools.cache(lambda index: RewardFunction(sources[index], config))
    fork = Forks(lambda index, method, *arguments: method(loaded(index), *arguments), size=1)

    def in_fork(index: int, limit_s: float | None, *call: Any) -> Any:
        return fork.call(limit_s, index, *call)

    return [
        Reward(name, weight, source, config, functools.partial(in_fork, index))
        for index, (name, weight, source) in enumerate(zip(names, weights, sources, strict=True))
    ]


async def parameters_of(rewards: Sequence[Reward]) -> set[str]:
    """Returns every name that the rewards take. It imports their files."""
    signatures = [await reward.signature() for reward in rewards]
    return {name for signature in signatures for name in signature.takes}


def _distinct(names: list[str], taken: list[str]) -> list[str]:
    chosen = list(taken)
    for name in names:
        candidates = [name, *(f"{name}_{number}" for number in range(2, len(chosen) + 2))]
        chosen.append(next(candidate for candidate in candidates if candidate not in chosen))
    return chosen[len(taken) :]
