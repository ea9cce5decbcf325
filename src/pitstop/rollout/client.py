"""Calls the rollout workers from the controller: it routes their requests, and replaces those that are lost."""

import asyncio
import functools
import itertools
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from pitstop.concurrency import cancel, together
from pitstop.config.schema import Config
from pitstop.errors import InputError, WorkerError
from pitstop.fleet.replica import Replica
from pitstop.fleet.router import Route
from pitstop.models.huggingface import ModelInfo
from pitstop.rollout.episode_tools import listed_servers
from pitstop.rollout.worker import RolloutWorker
from pitstop.tasks.clock import Overdue
from pitstop.tasks.forks import (
    UNLIMITED_S,
    Died,
    Fork,
    ForkPool,
    Nursery,
    PinnedImports,
    SharedFork,
    loaded_model,
    started,
)
from pitstop.tasks.task import Task

_CORES_PER_WORKER, _MOST_BY_DEFAULT = 4, 8
_SHARED_LOSSES = 2  # of workers that had a call among others, after which that call runs alone
_STARTS = 3  # tries, for a worker that dies while it starts


class WorkerLostError(WorkerError):
    """A call has killed a rollout worker that had no other, or kept it from answering."""


@dataclass(frozen=True)
class WorkerPlan:
    """Holds the nursery that forks a run's rollout workers, and what a first one has shown about them."""

    nursery: Nursery
    count: int
    tool_schemas: list[dict[str, Any]]
    large: str = ""  # what the environment's import does that keeps it to one worker, such as "starts CUDA"

    @classmethod
    async def of(cls, config: Config, model: ModelInfo) -> Self:
        """Imports the environment and the tools in a process of their own, and raises for any mistake in them."""
        servers = await listed_servers(config.environment)
        served, schemas, large = functools.partial(RolloutWorker, config, model, servers=servers), [], ""
        imports = PinnedImports()
        if config.environment.multi_turn:
            trial = Nursery(served, imports)
            try:
                fork = await trial.fork("rollout-trial")
                schemas, large = await fork.request("load"), await fork.request(loaded_model)
            except Died as error:
                raise InputError(f"the process that imports the environment and the tools {error}") from None
            finally:
                trial.close()
        if config.rollout.workers:
            return cls(Nursery(served, imports), config.rollout.workers, schemas)
        return cls(Nursery(served, imports), 1 if large else workers_by_cores(), schemas, large)

    def __str__(self) -> str:
        text = "1 worker" if self.count == 1 else f"{self.count} workers"
        return f"{text}, since the environment {self.large}" if self.large else text


def workers_by_cores() -> int:
    """Returns the default of `rollout.workers`."""
    return min(max(1, len(os.sched_getaffinity(0)) // _CORES_PER_WORKER), _MOST_BY_DEFAULT)


class RolloutClient:
    """Makes calls to `RolloutWorker`s, and starts a worker again at the first call after it was lost."""

    def __init__(self, config: Config, plan: WorkerPlan, say: Callable[[str], None]) -> None:
        self._nursery, self._say, self._patience_s = plan.nursery, say, config.cluster.patience_s
        # An environment may block its worker for as long as its own limit allows.
        self._busy_s = config.environment.tool_timeout_s if config.environment.multi_turn else 0
        self._workers = [SharedFork(functools.partial(self._start, f"rollout-{n}")) for n in range(plan.count)]
        self._spares = ForkPool(plan.nursery, "rollout-alone", plan.count, self._load, served=self)
        self._forks: dict[str, Fork] = {}  # the latest of each name
        self._killers: set[tuple[str, int]] = set()  # tasks
        self._ignored: set[str] = set()  # the names of agents' sampling settings
        self._numbers = itertools.count()
        self._jobs: dict[int, tuple[Route, Fork, set[asyncio.Future[Any]]]] = {}

    async def start(self) -> None:
        await together(worker.get() for worker in self._workers)

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
        self._spares.close()
        self._nursery.close()

    async def call(self, task: Task, route: Route, method: str, *arguments: Any) -> Any:
        """Returns the answer of the task's worker, however often that is lost through the fault of others.

        A call that was in flight at two losses goes to a worker that has no other. If it kills that too, it raises
        WorkerLostError, and the task's later calls all run alone. Otherwise a task always has the same worker, so what
        an environment keeps about it does not depend on their number.
        """
        for _ in range(0 if (task.where, task.id) in self._killers else _SHARED_LOSSES):
            fork = await self._workers[task.id % len(self._workers)].get()
            with suppress(Died, Overdue):
                return await self._call(fork, route, method, *arguments)
        try:
            async with self._spares.lent() as fork:
                return await self._call(fork, route, method, *arguments)
        except (Died, Overdue) as error:
            self._killers.add((task.where, task.id))
            raise WorkerLostError(f"a rollout worker with nothing else to do {error}\n  on {task.where}") from None

    async def route(self, job: int, request: int, can_shorten: bool) -> None:
        """Answers a worker that has a request: it has the worker send that until some replica has answered."""
        route, fork, asking = self._jobs[job]

        async def send(replica: Replica, shortened: bool = False) -> None:
            await fork.request("send", request, replica.endpoint, shortened)

        ask = asyncio.create_task(route.ask(send, functools.partial(send, shortened=True) if can_shorten else None))
        asking.add(ask)
        ask.add_done_callback(asking.discard)
        await ask

    async def ignored(self, settings: dict[str, str]) -> None:
        """Hears from a worker of sampling settings that an agent has asked for in vain, and tells of each once."""
        if new := [f"{name} = {value}" for name, value in settings.items() if name not in self._ignored]:
            self._say(f"the agent asks for {', '.join(new)}, which is ignored: the run's own sampling settings win")
        self._ignored.update(settings)

    async def _call(self, fork: Fork, route: Route, method: str, *arguments: Any) -> Any:
        job, asking = next(self._numbers), set[asyncio.Future[Any]]()
        self._jobs[job] = route, fork, asking
        try:
            return await fork.call(method, job, *arguments, patience_s=self._patience_s, busy_s=self._busy_s)
        finally:
            del self._jobs[job]
            await cancel(*asking)

    async def _start(self, name: str) -> Fork:
        if lost := self._forks.get(name):
            self._say(f"{name} {lost.ended}; starting it again, and playing its groups again")
        for _ in range(_STARTS):
            try:
                self._forks[name] = await started(self._nursery, name, self._load, served=self)
                return self._forks[name]
            except (Died, Overdue) as error:
                how = str(error)
        raise WorkerError(f"{name} cannot start: {_STARTS} times, it {how} while it imported the environment")

    def _load(self, fork: Fork) -> Awaitable[Any]:
        return fork.call("load", patience_s=self._patience_s, busy_s=UNLIMITED_S)
