"""Runs a rollout worker's agents in a fork of it, under their time limit.

The gateway is on the worker's own event loop, so an agent that blocked that loop could never get its reply. Agents
share one fork and its loop, so that they may share a client. If that fork is lost, each of its episodes gets its own.
"""

import asyncio
import functools
import math
import mmap
import os
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import numpy as np

from pitstop.config.schema import Config
from pitstop.rollout.agent import Access, Agent, FunctionAgent
from pitstop.rollout.failures import EpisodeError
from pitstop.rollout.programs.command import CommandAgent
from pitstop.rollout.programs.verifiers import VerifiersAgent
from pitstop.tasks.clock import Cancelled, Clock, Overdue
from pitstop.tasks.forks import Died, Fork, ForkPool, Nursery, SharedFork
from pitstop.tasks.task import Task

T = TypeVar("T")
_MOST_EPISODES = 1 << 20  # at once; only the cells that are used take memory
_SPARES = 64


class Waits:
    """Notes when an agent last waited for the model, in a cell of memory that its fork can read even while blocked."""

    def __init__(self, times: np.ndarray, cell: int) -> None:
        self.cell, self._times, self._calls = cell, times, 0
        times[cell] = -math.inf

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._calls += 1
        self._times[self.cell] = math.inf
        try:
            yield
        finally:
            self._calls -= 1
            if not self._calls:
                self._times[self.cell] = time.monotonic()


def load_agent(config: Config) -> Agent:
    """Returns the config's agent. Raises InputError for any mistake that shows before it runs."""
    if config.environment.agent:
        return FunctionAgent(config.environment.agent)
    return CommandAgent(config) if config.environment.command else VerifiersAgent(config)


class AgentProcesses:
    """Imports the agent, and runs it in forks. Make it before the gateway, whose sockets they then lack."""

    def __init__(self, config: Config) -> None:
        _exempt_loopback_from_proxies()
        self._limit_s, self._patience_s = config.environment.tool_timeout_s, config.cluster.patience_s
        self._times = np.frombuffer(mmap.mmap(-1, 8 * _MOST_EPISODES), np.float64)
        self._cells, self._free_cells = iter(range(_MOST_EPISODES)), list[int]()
        host = _Host(load_agent(config), self._limit_s, self._times)
        self._nursery = Nursery(lambda _: host)
        self._shared = SharedFork(functools.partial(self._nursery.fork, "agents"))
        self._spares = ForkPool(self._nursery, "agent-alone", _SPARES)
        # An episode's time starts once it has a place.
        settings = config.environment
        self._places = asyncio.Semaphore(settings.max_programs if settings.runs_programs else _MOST_EPISODES)
        self._killers: set[tuple[str, int]] = set()  # tasks

    def close(self) -> None:
        self._shared.close()
        self._spares.close()
        self._nursery.close()

    async def in_a_fork(self, task: Task, play: Callable[[Fork], Awaitable[T]]) -> T:
        """Plays an episode in the shared fork, and again alone if that is lost. Only then is a loss its own failure."""
        async with self._places:
            return await self._in_a_fork(task, play)

    async def _in_a_fork(self, task: Task, play: Callable[[Fork], Awaitable[T]]) -> T:
        if (task.where, task.id) not in self._killers:
            with suppress(Died, Overdue):
                return await play(await self._shared.get())
        try:
            async with self._spares.lent() as fork:
                return await play(fork)
        except (Died, Overdue) as error:
            self._killers.add((task.where, task.id))
            raise EpisodeError(f"the agent's process {error}\n  on {task.where}") from None

    @contextmanager
    def waits(self) -> Iterator[Waits]:
        cell = self._free_cells.pop() if self._free_cells else next(self._cells)
        try:
            yield Waits(self._times, cell)
        finally:
            self._free_cells.append(cell)

    async def run(self, fork: Fork, task: Task, access: Access, waits: Waits) -> float | None:
        """Returns the agent's reward. Raises EpisodeError if it fails, and Died or Overdue if the fork is lost."""
        return await fork.call("run", task, access, waits.cell, patience_s=self._patience_s, busy_s=self._limit_s)


class _Host:
    """Answers the worker in a fork."""

    def __init__(self, agent: Agent, limit_s: float, times: np.ndarray) -> None:
        self._agent, self._limit_s, self._times = agent, limit_s, times

    async def run(self, task: Task, access: Access, cell: int) -> float | None:
        async def play() -> float | None:
            return await self._agent(task, access)

        try:
            return await Clock(self._limit_s, waited_at=lambda: self._times[cell]).run(play())
        except Overdue:
            problem = f"went {self._limit_s:g} s without a call of the model (environment.tool_timeout_s)"
        except Cancelled as error:
            problem = str(error)
        raise EpisodeError(f"the agent {problem}\n  on {task.where}")


def _exempt_loopback_from_proxies() -> None:
    """Clients would otherwise send their calls, with their keys, to the proxy that the environment names."""
    given = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if not {"*", "127.0.0.1"} & set(given.split(",")):
        os.environ.update(dict.fromkeys(("no_proxy", "NO_PROXY"), f"{given},127.0.0.1".lstrip(",")))
