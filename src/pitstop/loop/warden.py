"""Keeps a fleet's replicas in service: watches each, refits one that has fallen behind, restarts one that is lost."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NoReturn, Self

from pitstop.config import ClusterConfig
from pitstop.errors import InputError, WorkerError
from pitstop.loop.fleet import FAULTS, GRACE_S, Fleet
from pitstop.loop.health import stuck
from pitstop.loop.replica import Replica
from pitstop.rpc import cancel, first

Start = Callable[[], Awaitable[Replica]]  # starts the replica again, or waits for whoever owns it to


@dataclass(eq=False)
class Member:
    replica: Replica
    start: Start
    restarts: int = 0
    proven: bool = False  # it has served; one that never could has a cause that no restart would mend


class Warden:
    def __init__(self, fleet: Fleet, config: ClusterConfig, say: Callable[[str], None]) -> None:
        self.fleet, self._config, self._say = fleet, config, say
        self.members: dict[Member, asyncio.Task[None]] = {}
        self.ending = False  # set once the run is ending; a replica that is lost is then not started again
        self._failure: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await cancel(*self.members.values())

    def keep(self, member: Member) -> None:
        member.proven = self.fleet.has_weights
        self.members[member] = asyncio.create_task(self._keep(member))

    async def admit(self, member: Member) -> None:
        """Returns once it serves. If it cannot, the error is the caller's, and the run goes on."""
        await self.fleet.join(member.replica)
        self.keep(member)
        self._say(f"{member.replica.name} ({member.replica.url}) has joined")

    async def remove(self, name: str) -> None:
        """By its name or its URL. Its requests go on elsewhere."""
        found = [member for member in self.members if name.rstrip("/") in (member.replica.name, member.replica.url)]
        if not found:
            raise InputError(f"no replica is {name}; there are {', '.join(each.replica.name for each in self.members)}")
        if len(self.members) == 1:
            raise InputError(f"{name} is the last replica; let another join first")
        task = self.members.pop(found[0])
        task.cancel()
        await asyncio.wait([task])
        self._say(f"{found[0].replica.name} has left")

    async def failure(self) -> NoReturn:
        """Raises when the fleet is beyond repair."""
        error = await asyncio.shield(self._failure)
        raise WorkerError(str(error)) if isinstance(error, FAULTS) else error

    async def _keep(self, member: Member) -> None:
        try:
            await self._restart_until_spent(member)
        except Exception as error:
            del self.members[member]
            if self.members and member.proven and isinstance(error, FAULTS):
                self._say(f"giving up on {member.replica.name}: {error}")
            elif not self._failure.done():
                self._failure.set_result(error)

    async def _restart_until_spent(self, member: Member) -> None:
        while True:
            try:
                if member.restarts:
                    member.replica = await member.start()
                await self._watch(member)
            except FAULTS as error:
                if self.ending or not member.proven or member.restarts == self._config.restarts:
                    raise
                member.restarts += 1
                doing = "restarting it" if member.replica.process else "waiting for it"
                self._say(
                    f"{error}\n{member.replica.name} is lost; {doing} ({member.restarts} of {self._config.restarts})"
                )

    async def _watch(self, member: Member) -> NoReturn:
        replica, error = member.replica, WorkerError("it has left")

        async def unresponsive() -> NoReturn:
            try:
                await stuck(replica.name, replica.engine.info, self._config.patience_s, lambda: replica.excused)
            except WorkerError as error:
                self.fleet.drop(replica, error)
                await asyncio.sleep(GRACE_S)
                raise

        try:
            await first(
                [*([replica.process.failure()] if replica.process else []), unresponsive(), self._serve(member)]
            )
        finally:
            member.proven |= replica.latest is not None
            self.fleet.forget(replica, error)
            if replica.process:
                await replica.process.stop()
        raise error

    async def _serve(self, member: Member) -> NoReturn:
        """A replica that is dropped joins again, unless it has not managed one refit since it last did."""
        replica, joined_with = member.replica, None
        while True:
            if not self.fleet.knows(replica):
                await self.fleet.join(replica)
                joined_with = replica.latest
                self._say(f"{replica.name} is in service")
            error = await self.fleet.dropped(replica)
            await asyncio.sleep(2 * GRACE_S)
            if replica.latest is joined_with:
                raise error
            self.fleet.forget(replica, error)
            self._say(f"{error}\n{replica.name} is out of service until it has been refitted")
