"""Lets a controller tell all ranks of a replica to stage, over the connections they opened to publisher rank 0.

An engine's own control routes block its scheduler, so they cannot be used while it generates.
"""

import asyncio
import functools
import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from pitstop.refit import wire
from pitstop.refit.errors import RefitError, listing
from pitstop.refit.wire import Address, Channel, Deadline


async def stage_replica(address: str, replica: str, ranks: int, version: int, timeout_s: float) -> wire.Staged:
    """Returns when every rank of the replica has staged `version`, with the bytes they took between them."""
    # Each deadline is a little longer than the one it waits for, so that the error nearest the cause comes first.
    request, deadline = wire.StageReplica(replica, ranks, version, timeout_s + 2), Deadline(timeout_s + 4)
    thread = ThreadPoolExecutor(1)  # not the loop's own pool, which would queue the replicas of a large fleet
    try:
        run = functools.partial(asyncio.get_running_loop().run_in_executor, thread)
        with closing(await run(Address.decode(address).dial, 0, deadline)) as channel:
            staged = await run(channel.call, request, wire.Staged, deadline)
    finally:
        thread.shutdown(wait=False)
    if staged.error:
        raise RefitError(staged.error)
    return staged


class Switchboard:
    def __init__(self) -> None:
        self._followers: dict[tuple[str, int], Channel] = {}
        self._orders = itertools.count(1)

    def join(self, follower: wire.Follow, channel: Channel) -> None:
        channel.peer = f"{follower.replica} rank {follower.rank}"
        if earlier := self._followers.get((follower.replica, follower.rank)):
            earlier.close()
        self._followers[follower.replica, follower.rank] = channel
        channel.send(wire.Done(), Deadline(5))

    def stage(self, request: wire.StageReplica) -> wire.Staged:
        order = wire.Order(next(self._orders), request.version)
        try:
            reports = self._collect(request, order)
        except RefitError as error:
            return wire.Staged(order.id, str(error))
        # One rank may skip another's experts, but a tensor that every rank skips is being left out.
        if unused := set.intersection(*(set(report.unused) for report in reports)):
            return wire.Staged(order.id, f"{request.replica} has no place for the trainer's {listing(sorted(unused))}")
        mode = "streamed" if any(report.mode == "streamed" for report in reports) else "staged"
        sent, relayed = sum(report.bytes for report in reports), sum(report.relayed for report in reports)
        return wire.Staged(order.id, None, reports[0].transport, mode, sent, relayed)

    def close(self) -> None:
        for channel in list(self._followers.values()):
            channel.close()

    def _collect(self, request: wire.StageReplica, order: wire.Order) -> list[wire.Staged]:
        deadline = Deadline(request.wait_s)
        channels = []
        for rank in range(max(1, request.ranks)):
            if (request.replica, rank) not in self._followers:
                raise RefitError(f"{request.replica} rank {rank} is not attached")
            channels.append(self._followers[request.replica, rank])
        for channel in channels:
            channel.send(order, deadline)
        reports = []
        for channel in channels:
            while (report := channel.receive(wire.Staged, deadline)).order != order.id:
                pass  # the answer to an order that timed out
            if report.error:
                raise RefitError(f"{channel.peer} could not stage version {order.version}: {report.error}")
            reports.append(report)
        return reports
