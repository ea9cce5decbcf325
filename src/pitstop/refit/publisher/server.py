"""Answers the requests that reach a publisher rank: receivers' requests for weights, and a controller's orders.

A controller calls `stage_replica` or `verify_replica`, and publisher rank 0 passes the order to all ranks of that
replica over their connections to it. An engine's own control routes block its scheduler, so they cannot be used while
it generates.
"""

import asyncio
import functools
import itertools
from collections import Counter
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from pitstop.refit.errors import RefitError, TornError, listing
from pitstop.refit.net import messages
from pitstop.refit.net.channel import Address, Channel, Deadline
from pitstop.refit.publisher.ranks import Inbox
from pitstop.refit.publisher.relay_router import RelayRouter
from pitstop.refit.publisher.store import SnapshotStore


class PublisherServer:
    """Hands each request to the snapshot store, the relay router or the stage coordinator."""

    def __init__(self, offer: messages.Offer, store: SnapshotStore, spare: Collection[str]) -> None:
        self._offer, self._store, self.inbox = offer, store, Inbox()
        self.coordinator, self._router = StageCoordinator(spare), RelayRouter()

    def answer(self, channel: Channel, request: messages.ControlMessage) -> messages.ControlMessage | None:
        match request:
            case messages.Describe():
                return self._offer
            case messages.Subscribe(parts):
                self._store.subscribe(channel, parts)
            case messages.Lease():
                grant = self._store.lease(channel, request)
                self._router.forget(channel)  # it is about to overwrite what it has
                return grant
            case messages.Renew(seconds):
                self._store.renew(channel, seconds)
            case messages.GetPatches():
                return self._store.patches(channel, request)
            case messages.RouteRequest():
                return self._router.route(channel, request)
            case messages.Copied(as_base):
                self._store.copied(channel, as_base)
            case messages.FillWindow():
                return self._store.fill(channel, request)
            case messages.FillAhead(bucket):
                self._store.fill_ahead(channel, bucket)
                return None
            case messages.TransportRequest(handle, payload):
                self._store.region(channel, handle).answer(payload, channel.session)
            case messages.ReleaseWindow():
                self._store.release_window(channel)
                return None
            case messages.DoneReading():
                self._store.release(channel)
                return None
            case messages.RegisterWorker():
                self.coordinator.register(request, channel)
                return None
            case messages.OrderReplica():
                return self.coordinator.dispatch(request)
            case messages.GetPeaks(version, wait_s):
                return messages.Peaks(self._store.peaks(version, wait_s))
            case messages.Note():
                self.inbox.put(request)
            case _:
                raise RefitError(f"{type(request).__name__} is not a request")
        return messages.Done()

    def forget(self, channel: Channel) -> None:
        self._store.forget(channel)
        self._router.forget(channel)

    def close(self) -> None:
        self._store.close()
        self.coordinator.close()


class StageCoordinator:
    """Sends an order to the `RefitWorker` in every rank of a replica, and combines their results.

    `spare` names the tensors that a replica need not take.
    """

    def __init__(self, spare: Collection[str]) -> None:
        self._spare = frozenset(spare)
        self._workers: dict[tuple[str, int], Channel] = {}
        self._orders = itertools.count(1)

    def register(self, worker: messages.RegisterWorker, channel: Channel) -> None:
        """Takes over an engine rank's connection, in place of any earlier one of that rank."""
        channel.peer = f"{worker.replica} rank {worker.rank}"
        if earlier := self._workers.get((worker.replica, worker.rank)):
            earlier.close()
        self._workers[worker.replica, worker.rank] = channel
        channel.send(messages.Done(), Deadline(5))

    def replicas(self) -> Counter[str]:
        """Counts the ranks of each replica that has attached."""
        return Counter(replica for replica, _ in list(self._workers))

    def dispatch(self, request: messages.OrderReplica) -> messages.OrderResult:
        """Waits for all ranks to carry out the order. A failure is returned in the result, not raised."""
        order = messages.Order(next(self._orders), request.version, request.action)
        try:
            results = self._collect(request, order)
        except RefitError as error:
            return messages.OrderResult(order.id, str(error), torn=isinstance(error, TornError))
        # One rank may skip another's experts, but a tensor that every rank skips is being left out.
        if unused := set.intersection(*(set(result.unused) for result in results)) - self._spare:
            return messages.OrderResult(
                order.id, f"{request.replica} has no place for the trainer's {listing(sorted(unused))}"
            )
        mode = "streamed" if any(result.mode == "streamed" for result in results) else "staged"
        sent, relayed = sum(result.bytes for result in results), sum(result.relayed for result in results)
        return messages.OrderResult(order.id, None, results[0].transport, mode, sent, relayed)

    def close(self) -> None:
        for channel in list(self._workers.values()):
            channel.close()

    def _collect(self, request: messages.OrderReplica, order: messages.Order) -> list[messages.OrderResult]:
        deadline = Deadline(request.wait_s)
        channels = []
        for rank in range(max(1, request.ranks)):
            if (request.replica, rank) not in self._workers:
                raise RefitError(f"{request.replica} rank {rank} is not attached")
            channels.append(self._workers[request.replica, rank])
        for channel in channels:
            channel.send(order, deadline)
        results = []
        for channel in channels:
            while (result := channel.receive(messages.OrderResult, deadline)).order != order.id:
                pass  # the answer to an order that timed out
            if result.error and not result.torn:
                raise RefitError(f"{channel.peer} could not {order.action} version {order.version}: {result.error}")
            results.append(result)
        if torn := [f"{each.peer}: {r.error}" for each, r in zip(channels, results, strict=True) if r.torn]:
            raise TornError(torn[0] + (f"; other ranks that differ too: {len(torn) - 1}" if torn[1:] else ""))
        return results


async def stage_replica(address: str, replica: str, ranks: int, version: int, timeout_s: float) -> messages.OrderResult:
    """Returns when every rank of the replica has staged `version`, with the bytes they took between them."""
    return await _order(address, messages.OrderReplica(replica, ranks, version, timeout_s + 2, "stage"))


async def verify_replica(address: str, replica: str, ranks: int, version: int, timeout_s: float) -> None:
    """Has every rank read its live weights back after a commit. Raises TornError if any are not those of `version`."""
    await _order(address, messages.OrderReplica(replica, ranks, version, timeout_s, "verify"))


async def _order(address: str, request: messages.OrderReplica) -> messages.OrderResult:
    # Each deadline is a little longer than the one it waits for, so that the error nearest the cause comes first.
    deadline = Deadline(request.wait_s + 2)
    thread = ThreadPoolExecutor(1)  # not the loop's own pool, which would queue the replicas of a large fleet
    try:
        run = functools.partial(asyncio.get_running_loop().run_in_executor, thread)
        with closing(await run(Address.decode(address).dial, 0, deadline)) as channel:
            staged = await run(channel.call, request, messages.OrderResult, deadline)
    finally:
        thread.shutdown(wait=False)
    if staged.error:
        raise (TornError if staged.torn else RefitError)(staged.error)
    return staged
