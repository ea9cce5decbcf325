"""Lets a controller tell all ranks of a replica to stage or verify, over their connections to publisher rank 0.

An engine's own control routes block its scheduler, so they cannot be used while it generates.
"""

import asyncio
import functools
import itertools
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from pitstop.refit.errors import RefitError, TornError, listing
from pitstop.refit.net import messages
from pitstop.refit.net.channel import Address, Channel, Deadline
from pitstop.refit.publisher.relay_router import RelayRouter
from pitstop.refit.publisher.store import SnapshotStore


async def stage_replica(address: str, replica: str, ranks: int, version: int, timeout_s: float) -> messages.Staged:
    """Returns when every rank of the replica has staged `version`, with the bytes they took between them."""
    return await _order(address, messages.OrderReplica(replica, ranks, version, timeout_s + 2, "stage"))


async def verify_replica(address: str, replica: str, ranks: int, version: int, timeout_s: float) -> None:
    """Has every rank read its live weights back after a commit. Raises TornError if any are not those of `version`."""
    await _order(address, messages.OrderReplica(replica, ranks, version, timeout_s, "verify"))


async def _order(address: str, request: messages.OrderReplica) -> messages.Staged:
    # Each deadline is a little longer than the one it waits for, so that the error nearest the cause comes first.
    deadline = Deadline(request.wait_s + 2)
    thread = ThreadPoolExecutor(1)  # not the loop's own pool, which would queue the replicas of a large fleet
    try:
        run = functools.partial(asyncio.get_running_loop().run_in_executor, thread)
        with closing(await run(Address.decode(address).dial, 0, deadline)) as channel:
            staged = await run(channel.call, request, messages.Staged, deadline)
    finally:
        thread.shutdown(wait=False)
    if staged.error:
        raise (TornError if staged.torn else RefitError)(staged.error)
    return staged


class StageCoordinator:
    def __init__(self, spare: Collection[str]) -> None:
        self._spare = frozenset(spare)
        self._followers: dict[tuple[str, int], Channel] = {}
        self._orders = itertools.count(1)

    def join(self, follower: messages.Follow, channel: Channel) -> None:
        channel.peer = f"{follower.replica} rank {follower.rank}"
        if earlier := self._followers.get((follower.replica, follower.rank)):
            earlier.close()
        self._followers[follower.replica, follower.rank] = channel
        channel.send(messages.Done(), Deadline(5))

    def relay(self, request: messages.OrderReplica) -> messages.Staged:
        order = messages.Order(next(self._orders), request.version, request.action)
        try:
            reports = self._collect(request, order)
        except RefitError as error:
            return messages.Staged(order.id, str(error), torn=isinstance(error, TornError))
        # One rank may skip another's experts, but a tensor that every rank skips is being left out.
        if unused := set.intersection(*(set(report.unused) for report in reports)) - self._spare:
            return messages.Staged(
                order.id, f"{request.replica} has no place for the trainer's {listing(sorted(unused))}"
            )
        mode = "streamed" if any(report.mode == "streamed" for report in reports) else "staged"
        sent, relayed = sum(report.bytes for report in reports), sum(report.relayed for report in reports)
        return messages.Staged(order.id, None, reports[0].transport, mode, sent, relayed)

    def close(self) -> None:
        for channel in list(self._followers.values()):
            channel.close()

    def _collect(self, request: messages.OrderReplica, order: messages.Order) -> list[messages.Staged]:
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
            while (report := channel.receive(messages.Staged, deadline)).order != order.id:
                pass  # the answer to an order that timed out
            if report.error and not report.torn:
                raise RefitError(f"{channel.peer} could not {order.action} version {order.version}: {report.error}")
            reports.append(report)
        if torn := [f"{each.peer}: {r.error}" for each, r in zip(channels, reports, strict=True) if r.torn]:
            raise TornError(torn[0] + (f"; other ranks that differ too: {len(torn) - 1}" if torn[1:] else ""))
        return reports


class PublisherServer:
    def __init__(self, offer: messages.Offer, shelf: SnapshotStore, spare: Collection[str]) -> None:
        self._offer, self._shelf = offer, shelf
        self._switchboard, self._tracker = StageCoordinator(spare), RelayRouter()

    def answer(self, channel: Channel, request: messages.Message) -> messages.Message | None:
        match request:
            case messages.Describe():
                return self._offer
            case messages.Subscribe(parts):
                self._shelf.subscribe(channel, parts)
            case messages.Lease():
                grant = self._shelf.lease(channel, request)
                self._tracker.forget(channel)  # it is about to overwrite what it has
                return grant
            case messages.Renew(seconds):
                self._shelf.renew(channel, seconds)
            case messages.Diff():
                return self._shelf.diff(channel, request)
            case messages.Route():
                return self._tracker.route(channel, request)
            case messages.Copied(as_base):
                self._shelf.copied(channel, as_base)
            case messages.Fill():
                return self._shelf.fill(channel, request)
            case messages.Ask(handle, payload):
                self._shelf.region(channel, handle).answer(payload, channel.session)
            case messages.Vacate():
                self._shelf.vacate(channel)
                return None
            case messages.Release():
                self._shelf.release(channel)
                return None
            case messages.Follow():
                self._switchboard.join(request, channel)
                return None
            case messages.OrderReplica():
                return self._switchboard.relay(request)
            case _:
                raise RefitError(f"{type(request).__name__} is not a request")
        return messages.Done()

    def forget(self, channel: Channel) -> None:
        self._shelf.forget(channel)
        self._tracker.forget(channel)

    def close(self) -> None:
        self._shelf.close()
        self._switchboard.close()
