"""One reward function, in the process that has loaded it. Whatever it does wrong becomes a RewardError."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pitstop.config.schema import Config
from pitstop.errors import InputError, RewardError
from pitstop.tasks.forks import awaited
from pitstop.tasks.rewards.built_in import NAMES, built_in, is_built_in
from pitstop.tasks.rewards.conventions import RewardValue, Signature, TrlLog, reward_value_of, reward_values_of
from pitstop.user_code import described, load_function

Source = str | Callable[..., Any]  # as `reward.functions` names it, or the function itself


def name_of(source: Source) -> str:
    if isinstance(source, str):
        return source.partition(":")[0] if is_built_in(source) else source.rpartition(":")[2]
    if isinstance(source, functools.partial):
        return name_of(source.func)
    return getattr(source, "__name__", type(source).__name__).strip("<>")


def label_of(source: Source) -> str:
    return f"the reward {Path(source).name if isinstance(source, str) and not is_built_in(source) else name_of(source)}"


class RewardFunction:
    def __init__(self, source: Source, config: Config) -> None:
        self._label = label_of(source)
        if isinstance(source, str) and is_built_in(source):
            self._function, self._check_answer = built_in(source, config)
        else:
            self._function, self._check_answer = _load(source) if isinstance(source, str) else source, None
        try:
            self._signature = Signature.of(self._function)
        except ValueError:
            raise RewardError(f"{self._label} has no signature; wrap it in a function with named arguments") from None

    def describe(self) -> tuple[Signature, bool]:
        """Its signature, and whether it checks answers."""
        return self._signature, self._check_answer is not None

    def check_answers(self, answers: Sequence[tuple[str, Any]]) -> None:
        assert self._check_answer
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

    async def call_async(self, arguments: dict[str, Any], size: int) -> list[RewardValue | None]:
        log = TrlLog(size)
        with self._blamed():
            result = await self._start(arguments, log)
        return self._values(result, log)

    def _start(self, arguments: dict[str, Any], log: TrlLog) -> Any:
        logging = self._signature.chosen(log.arguments) if self._signature.is_trl else {}
        return self._function(**arguments | logging)

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            raise RewardError(f"{self._label} raised {described(error, self._function)}") from None

    def _values(self, result: Any, log: TrlLog) -> list[RewardValue | None]:
        try:
            return reward_values_of(result, log) if self._signature.is_trl else [reward_value_of(result, {})]
        except ValueError as error:
            raise RewardError(f"{self._label} returned {result!r:.60}, which {error}") from None


def _load(spec: str) -> Callable[..., Any]:
    if ":" not in spec:
        raise RewardError(f"unknown reward {spec!r}; use {', '.join(NAMES)}, or file.py:function for your own")
    try:
        return load_function(spec, "reward")
    except InputError as error:
        raise RewardError(str(error)) from None
