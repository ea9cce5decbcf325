"""Records a replica's time in service, and which requests were in flight when it ended."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from pitstop.errors import UnreachableError
from pitstop.fleet.left_out import TaskHealth
from pitstop.fleet.replica import Replica


@dataclass(eq=False)
class Attempts:
    """Holds what has happened to one request so far."""

    health: TaskHealth  # of its task
    losses: list["ServicePeriod"] = field(default_factory=list)  # that ended while it was in flight
    refused_by: list[Replica] = field(default_factory=list)
    passed_shortened: bool = False  # its shortened form has been answered alone on a replica
    alone: bool = False  # it now has a replica to itself, which has just shown that it works

    @property
    def unexplained(self) -> int:
        """Counts its own losses or, if they are more, its task's: several groups of a task may be in flight."""
        return max(sum(not period.explained for period in self.losses), self.health.unexplained)


class ServicePeriod:
    """Counts a replica's requests from when it joins the fleet until it is dropped, and notes the suspects then."""

    def __init__(self, connections: int = 1) -> None:
        self.answers = self.steps = 0
        self.requests = 0  # in flight, probes among them
        self.in_flight: set[Attempts] = set()  # of those that a route has sent
        self.refused: set[Attempts] = set()  # since its last answer; a server may outlive its model for a while
        self.idle, self.ended = asyncio.Event(), asyncio.Event()
        self.idle.set()
        self.error: Exception | None = None
        self.suspicious = False  # a task in flight at its end had also been in flight at an earlier loss
        self._suspects: list[TaskHealth] = []
        self.connections = asyncio.Semaphore(connections)

    @property
    def explained(self) -> bool:
        """Says whether a task that was in flight at its end has been found to crash engines."""
        return any(health.crashes for health in self._suspects)

    @contextmanager
    def counting_a_request(self) -> Iterator[None]:
        self.requests += 1
        self.idle.clear()
        try:
            yield
            self.answers += 1
            self.refused.clear()
        finally:
            self.requests -= 1
            if not self.requests:
                self.idle.set()

    def end(self, error: Exception) -> None:
        """Holds a crash or a hang against the requests in flight. A failed refit is none of their doing."""
        self.error = error
        self.ended.set()
        if not isinstance(error, UnreachableError):
            return
        lost = self.in_flight | self.refused
        self._suspects = list({attempts.health for attempts in lost})
        for health in self._suspects:
            health.losses.append(self._suspects)
        for attempts in lost:
            attempts.losses.append(self)
            self.suspicious |= attempts.unexplained > 1
            if attempts.alone and attempts in self.in_flight:
                attempts.health.crashed(error)
