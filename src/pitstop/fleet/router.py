"""Sends one group's requests to a replica, repeats those that fail, and finds the one that is at fault."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Self, TypeVar

import numpy as np

from pitstop.errors import UnreachableError, WorkerError
from pitstop.fleet.left_out import RequestError, TaskHealth
from pitstop.fleet.pool import GRACE_S, Fleet
from pitstop.fleet.replica import Replica
from pitstop.fleet.service_period import Attempts
from pitstop.messages import GenerateRequest, SamplingParams

T = TypeVar("T")
Request = Callable[[Replica], Coroutine[Any, Any, T]]
_REFUSALS = 3  # of one request, the last of them alone on a replica, after which the request is at fault
_TRIVIAL = GenerateRequest(np.array([1]), seeds=[0], params=SamplingParams(max_tokens=2), last_turn=True)


class Route:
    """Sends one group's requests. It keeps to the replica that was least busy, where its prefixes are then cached.

    Entering it waits, in turn with other routes, until a replica has room for the group (`engine.max_sequences`).
    """

    def __init__(self, fleet: Fleet, samples: int, health: TaskHealth | None = None) -> None:
        self._fleet, self._samples, self._health = fleet, samples, health or TaskHealth()
        self._replica: Replica | None = None

    @property
    def name(self) -> str:
        """Returns the name of the replica that answered last."""
        return self._replica.name if self._replica else ""

    async def __aenter__(self) -> Self:
        self._health.check()
        async with self._fleet.admission:
            await self._fleet.until(self._choices)
            self._move(min(self._choices(), key=lambda replica: replica.load))
        return self

    async def __aexit__(self, *_: object) -> None:
        self._move(None)

    async def ask(self, request: Request[T], shortened: Request[Any] | None = None) -> T:
        """Returns the answer, however many replicas are lost meanwhile. Raises RequestError if the request is at fault.

        Only what happens to a request alone on a replica can show that. Most losses are no request's doing, so after
        its first loss only its quick form, `shortened`, is tried alone. After a second, the whole request is.
        """
        answer = await self._answer(request, shortened, Attempts(self._health))
        self._health.losses.clear()
        return answer

    async def _answer(self, request: Request[T], shortened: Request[Any] | None, attempts: Attempts) -> T:
        while True:
            with suppress(_Failed):
                if attempts.unexplained > 1 or len(attempts.refused_by) >= _REFUSALS - 1:
                    return await self._alone(request, attempts)
                if not attempts.losses or attempts.passed_shortened:
                    return await self._among_others(request, attempts)
                if not shortened:
                    return await self._alone(request, attempts)
                await self._alone(shortened, attempts)
                attempts.passed_shortened = True

    def _choices(self) -> list[Replica]:
        """Returns the replicas that have this group, or room for it. An empty one takes a group of any size."""
        return [
            replica
            for replica in self._fleet.open_replicas()
            if replica is self._replica or not replica.load or replica.load + self._samples <= replica.max_sequences
        ]

    async def _among_others(self, request: Request[T], attempts: Attempts) -> T:
        await self._fleet.until(self._choices)
        if attempts.unexplained > 1:  # another group of its task has been lost meanwhile
            raise _Failed
        replica, choices = self._replica, self._choices()
        if replica is None or replica not in choices or replica in attempts.refused_by:
            replica = min(choices, key=lambda replica: (replica in attempts.refused_by, replica.load))
        return await self._attempt(replica, request, attempts)

    async def _alone(self, request: Request[T], attempts: Attempts) -> T:
        async with self._fleet.isolated() as replica:
            self._health.check()
            if not await self._works(replica):
                raise _Failed
            period, attempts.alone = self._fleet.period_of(replica), True
            try:
                return await self._attempt(replica, request, attempts)
            except _Failed as failure:
                if self._health.crashes:
                    await self._await_cause(replica)
                    self._health.crashed(period.error)
                elif len(attempts.refused_by) >= _REFUSALS and not period.error:
                    self._health.error = RequestError(f"its request was refused {_REFUSALS} times: {failure}")
                self._health.check()
                raise
            finally:
                attempts.alone = False

    async def _attempt(self, replica: Replica, request: Request[T], attempts: Attempts) -> T:
        self._health.check()
        self._move(replica)
        period = self._fleet.period_of(replica)
        period.in_flight.add(attempts)
        try:
            return await self._fleet.call(replica, request(replica))
        except UnreachableError:
            raise _Failed from None
        except WorkerError as error:
            await asyncio.sleep(GRACE_S)  # a server whose model has crashed answers with errors until it exits
            if not period.error and (not attempts.alone or await self._works(replica)):
                attempts.refused_by.append(replica)
                period.refused.add(attempts)
            raise _Failed(error) from None
        finally:
            period.in_flight.remove(attempts)

    async def _works(self, replica: Replica) -> bool:
        """Drops a replica that cannot answer even a trivial request, so that no task is blamed for its state."""
        try:
            await self._fleet.call(replica, replica.engine.generate(_TRIVIAL))
        except WorkerError as error:
            self._fleet.drop(replica, UnreachableError(f"{replica.name} fails on a trivial request: {error}"))
        return replica in self._fleet.replicas

    async def _await_cause(self, replica: Replica) -> None:
        """Gives the monitor a moment to learn why the replica's process ended, which a broken connection cannot say."""
        with suppress(TimeoutError):
            async with asyncio.timeout(3 * GRACE_S):
                await self._fleet.until(lambda: not self._fleet.knows(replica))

    def _move(self, replica: Replica | None) -> None:
        if replica is self._replica:
            return
        for each, change in ((self._replica, -self._samples), (replica, self._samples)):
            if each:
                each.load += change
        self._replica = replica
        self._fleet.changed()


class _Failed(Exception):
    """An attempt has failed, and the request gets another."""
