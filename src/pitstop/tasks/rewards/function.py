"""Calls a reward function in the process that has loaded it. Whatever it does wrong becomes a RewardError."""

import asyncio
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from pitstop.config.schema import Config, names_a_model
from pitstop.errors import InputError, RewardError
from pitstop.tasks.clock import Cancelled, Clock, Overdue
from pitstop.tasks.forks import awaited
from pitstop.tasks.rewards.built_in import NAMES, built_in, is_built_in
from pitstop.tasks.rewards.conventions import RewardValue, Signature, TrlLog, reward_value_of, reward_values_of
from pitstop.tasks.rewards.judge import Judge
from pitstop.tasks.saved_instance import SavedInstance
from pitstop.user_code import defer_packages, described, load_function, with_traceback

Source = str | Callable[..., Any]  # as `reward.functions` names it, or the function itself


def is_model(source: Source) -> bool:
    return isinstance(source, str) and names_a_model(source)


def name_of(source: Source) -> str:
    if is_model(source):
        return Path(str(source)).name
    if isinstance(source, str):
        return source.partition(":")[0] if is_built_in(source) else source.rpartition(":")[2]
    if isinstance(source, functools.partial):
        return name_of(source.func)
    return getattr(source, "__name__", type(source).__name__).strip("<>")


def label_of(source: Source) -> str:
    return f"the reward {Path(source).name if isinstance(source, str) and not is_built_in(source) else name_of(source)}"


class RewardFunction:
    """Loads one reward function, calls it, and reads its result."""

    def __init__(self, source: Source, name: str, config: Config) -> None:
        self._label, self._args = label_of(source), config.reward.args.get(name, {})
        if isinstance(source, str) and is_built_in(source):
            self._function, self._check_answer = built_in(source, config)
        else:
            self._function, self._check_answer = _load(source) if isinstance(source, str) else source, None
        try:
            signature = self._function.signature if isinstance(self._function, Judge) else Signature.of(self._function)
        except ValueError:
            raise RewardError(f"{self._label} has no signature; wrap it in a function with named arguments") from None
        if not signature.takes_all and (unknown := sorted(self._args.keys() - signature.takes)):
            takes = ", ".join(sorted(signature.takes))
            raise RewardError(f"reward.args.{name} has {unknown[0]}, but {self._label} takes only {takes}")
        self.signature = replace(signature, needs=signature.needs.difference(self._args))

    def check_answers(self, answers: Sequence[tuple[str, Any]]) -> None:
        if not self._check_answer:
            return
        for where, answer in answers:
            try:
                self._check_answer(answer)
            except ValueError as error:
                raise RewardError(f"{where}: {error} (checked for {self._label})") from None

    def call(self, arguments: dict[str, Any], size: int) -> list[RewardValue | None]:
        log = TrlLog(size)
        with self._blamed():
            result = awaited(self._start(arguments, log))
        return self._values(result, log)

    async def call_async(self, arguments: dict[str, Any], size: int, limit_s: float) -> list[RewardValue | None]:
        log = TrlLog(size)

        async def call() -> Any:
            with self._blamed():
                return await self._start(arguments, log)

        try:
            return self._values(await Clock(limit_s).run(call()), log)
        except Overdue as error:
            raise RewardError(f"{self._label} {error} (reward.timeout_s)") from None
        except Cancelled as error:
            raise RewardError(f"{self._label} {error}") from None

    def _start(self, arguments: dict[str, Any], log: TrlLog) -> Any:
        if self.signature.is_trl:
            arguments = arguments | self.signature.chosen(log.arguments)
            if "completion_ids" in arguments:  # they travel as arrays
                arguments["completion_ids"] = [ids.tolist() for ids in arguments["completion_ids"]]
            if any(isinstance(each, SavedInstance) for each in arguments.get("environments", ())):
                arguments["environments"] = [each.restored() for each in arguments["environments"]]
        return self._function(**arguments | self._args)

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except (asyncio.CancelledError, GeneratorExit, KeyboardInterrupt):
            raise
        except BaseException as error:  # some libraries' timeouts are not Exceptions
            blame = RewardError(f"{self._label} raised {described(error, self._function)}")
            raise with_traceback(blame, error) from None

    def _values(self, result: Any, log: TrlLog) -> list[RewardValue | None]:
        try:
            return reward_values_of(result, log) if self.signature.takes_lists else [reward_value_of(result, {})]
        except ValueError as error:
            raise RewardError(f"{self._label} returned {result!r:.60}, which {error}") from None


class RewardFunctions:
    """Answers the calls to a reward's process. It loads a function, given by its place, when it is first asked for."""

    def __init__(self, sources: Sequence[Source], names: Sequence[str], config: Config) -> None:
        # verl's scorers need none of what those two import, such as Ray, and its pins exclude Pitstop's transformers.
        defer_packages("verl", "verl.utils")
        self._loaded = functools.cache(lambda index: RewardFunction(sources[index], names[index], config))

    def signature(self, index: int) -> Signature:
        return self._loaded(index).signature

    def check_answers(self, index: int, answers: Sequence[tuple[str, Any]]) -> None:
        self._loaded(index).check_answers(answers)

    def call(self, index: int, *call: Any) -> list[RewardValue | None]:
        return self._loaded(index).call(*call)

    async def call_async(self, index: int, *call: Any) -> list[RewardValue | None]:
        return await self._loaded(index).call_async(*call)


def _load(spec: str) -> Callable[..., Any]:
    if ":" not in spec:
        raise RewardError(
            f"unknown reward {spec!r}; use {', '.join(NAMES)}, or file.py:function for your own, or owner/name or "
            "./folder for a reward model"
        )
    try:
        return load_function(spec, "reward")
    except InputError as error:
        raise RewardError(str(error)) from None
