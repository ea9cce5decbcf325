"""Decides in which processes a reward function runs, and makes single calls to it there.

Only those processes import the function's file. A plain function has a process for each call in flight, and an async
one has one process for all of them. A function that loads a model is kept to one process.
"""

import asyncio
import functools
import types
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from pitstop.config.schema import Config
from pitstop.errors import RewardError
from pitstop.tasks.clock import Overdue
from pitstop.tasks.forks import UNLIMITED_S, Died, Fork, ForkPool, Method, Nursery, SharedFork, loaded_model
from pitstop.tasks.rewards.built_in import is_built_in
from pitstop.tasks.rewards.conventions import RewardValue, Signature
from pitstop.tasks.rewards.function import RewardFunction, Source, is_model, label_of
from pitstop.tasks.rewards.model import RewardModel


class ProcessLostError(RewardError):
    """The process of a call died, or was killed for taking too long."""


class _Processes:
    """Holds the processes that have imported one file."""

    def __init__(self, pool: ForkPool) -> None:
        self.pool = pool
        self.shared = SharedFork(pool.detach)  # for async calls
        self.large = ""  # why there is to be no second copy, such as "starts CUDA"
        self._turns: dict[asyncio.Event, bool] = {}  # the end of each call to `shared`, and whether it runs alone

    @asynccontextmanager
    async def turn(self, alone: bool) -> AsyncIterator[None]:
        """Admits calls to the shared process in order. One that is to be `alone` overlaps with no other."""
        earlier = [ended for ended, other_alone in self._turns.items() if alone or other_alone]
        ended = asyncio.Event()
        self._turns[ended] = alone
        try:
            for each in earlier:
                await each.wait()
            yield
        finally:
            del self._turns[ended]
            ended.set()


class RewardRunner:
    """Runs one reward function, at most `reward.concurrency` times at once."""

    def __init__(
        self, source: Source, name: str, config: Config, nursery: Nursery, earlier: Sequence["RewardRunner"]
    ) -> None:
        """The nursery's forks serve `RewardFunctions`, in which this function follows the `earlier` ones."""
        self.label, self.is_model, self._name = label_of(source), is_model(source), name
        self.batched = self.is_model or name in config.reward.batched
        self.source, self._config, self._nursery, self._index = source, config, nursery, len(earlier)
        self._file = _file_of(source)
        self._neighbours = [other for other in earlier if self._file and other._file == self._file]
        size = 1 if self.batched else config.reward.concurrency
        self._processes = _Processes(ForkPool(nursery, f"reward-{self._index}", size, self._load))
        self._async_turns = asyncio.Semaphore(config.reward.concurrency)
        self._signature: Signature | None = None

    @property
    def large(self) -> str:
        """Says what its file has done that keeps it to one process, if anything."""
        return self._processes.large

    async def signature(self) -> Signature:
        """Returns what the function takes. The first call imports its file, but loads no reward model."""
        if self.is_model:
            return Signature.of(types.MethodType(RewardModel.__call__, RewardModel))
        if not self._signature and callable(self.source):
            self._signature = self._here.signature
        if not self._signature:
            self.join_a_large_neighbour()
            self._signature = await self._untimed("signature", self._index)
            self._keep_to_one_process_if(await self._untimed(loaded_model))
        return self._signature

    async def check_answers(self, answers: Sequence[tuple[str, Any]]) -> None:
        """Raises RewardError for an answer that a built-in reward could never match."""
        if isinstance(self.source, str) and is_built_in(self.source):
            await self._untimed("check_answers", self._index, answers)

    def join_a_large_neighbour(self) -> None:
        """Moves to the process of an earlier function of the same file, if that has a model, which both may use."""
        for other in self._neighbours:
            if other.large:
                self._processes = other._processes

    async def look_for_a_model(self) -> None:
        """Keeps the function to one process if its calls so far have loaded something large."""
        if not (await self.signature()).is_async:
            self._keep_to_one_process_if(await self._untimed(loaded_model))
        elif not callable(self.source):
            self._keep_to_one_process_if(await (await self._processes.shared.get()).request(loaded_model))

    async def call(self, arguments: dict[str, Any], size: int, limit_s: float, alone: bool) -> list[RewardValue | None]:
        """Returns the values of `size` episodes, or raises RewardError.

        With `alone`, an async call gets a process to itself. If the function is to have only one, it waits for that.
        """
        call, pool = (self._index, arguments, size), self._processes.pool
        try:
            if not (await self.signature()).is_async:
                return await pool.call("call", *call, patience_s=limit_s)
            async with self._async_turns:
                if callable(self.source):  # it stays in the program that passed it, with its state and its clients
                    return await self._here.call_async(arguments, size, limit_s)
                if alone and not (self.large or self.batched):
                    return await pool.call("call", *call, patience_s=limit_s)
                async with self._processes.turn(alone):
                    fork = await self._processes.shared.get()
                    # The process stops a call itself. It is killed only if that has not worked.
                    return await fork.call("call_async", *call, limit_s, patience_s=limit_s + 1, busy_s=limit_s)
        except Overdue:
            raise ProcessLostError(f"{self.label} did not finish within {limit_s:g} s (reward.timeout_s)") from None
        except Died as error:
            raise ProcessLostError(f"{self.label} did not return: its process {error}") from None

    def kill_calls(self) -> None:
        self._processes.shared.close()
        self._processes.pool.close()

    def close(self) -> None:
        """Ends the processes of all functions that share its nursery."""
        self._nursery.close()

    @functools.cached_property
    def _here(self) -> RewardFunction:
        return RewardFunction(self.source, self._name, self._config)

    def _keep_to_one_process_if(self, large: str) -> None:
        if large:
            self._processes.large, self._processes.pool.size = large, 1

    async def _load(self, fork: Fork) -> None:
        try:
            await fork.call("signature", self._index, patience_s=self._config.cluster.patience_s, busy_s=UNLIMITED_S)
        except (Died, Overdue) as error:
            raise RewardError(f"{self.label} could not be loaded: its process {error}") from None

    async def _untimed(self, method: Method, *arguments: Any) -> Any:
        patience_s = self._config.cluster.patience_s
        try:
            return await self._processes.pool.call(method, *arguments, patience_s=patience_s, busy_s=UNLIMITED_S)
        except (Died, Overdue) as error:
            raise RewardError(f"{self.label} could not be checked: its process {error}") from None


def _file_of(source: Source) -> str | None:
    if callable(source):
        return getattr(source, "__module__", None)
    return None if is_built_in(source) else source.rpartition(":")[0]
