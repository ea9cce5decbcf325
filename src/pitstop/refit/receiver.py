"""The engine's side of a refit."""

import time
from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

import torch
from torch import nn

from pitstop.refit import transports, wire
from pitstop.refit.digest import digests
from pitstop.refit.errors import RefitError, TornError, listing
from pitstop.refit.links import Links, catalog_of
from pitstop.refit.plan import plan
from pitstop.refit.replay import Replay
from pitstop.refit.shards import Shard, unpack
from pitstop.refit.snapshots import STAMP_BYTES
from pitstop.refit.trace import Loader, Traced
from pitstop.refit.weights import Weights
from pitstop.refit.wire import Deadline
from pitstop.refit.wiring import Destination, SameNames


@dataclass(frozen=True)
class Report:
    version: int
    bytes: int  # as sent
    transport: str
    stage_s: float
    commit_s: float


@dataclass
class _Prepared:
    """The views of one place where versions get staged, and the replay from it."""

    shards: list[Shard]
    replay: Replay


@dataclass(frozen=True)
class Staging:
    version: int
    bytes: int
    seconds: float
    prepared: _Prepared
    stamps: list[tuple[torch.Tensor, int]]  # in the publisher's own memory, where that is what was staged
    renew_after: Deadline


class Receiver:
    """Brings a publisher's weights into a model, in place. Use it from one thread at a time.

    Creating it attaches: it fails, naming the tensors, unless the two sides fit each other.

    Args:
        model: A module, or a mapping from names to tensors.
        address: The publisher's `address`.
        timeout_s: The longest that attaching or staging may take, and the length of a lease.
        loader: For a module laid out unlike the checkpoint, its function that takes (name, tensor) pairs.
        partial: Allows published tensors that have no place here, as on one stage of a pipeline.
    """

    def __init__(
        self,
        model: Weights,
        address: str,
        timeout_s: float = 120,
        *,
        loader: Loader | None = None,
        partial: bool = False,
    ) -> None:
        if not 0 < timeout_s <= 1e6:
            raise RefitError(f"timeout_s must be a positive number of seconds up to 1e6, not {timeout_s}")
        if loader and not isinstance(model, nn.Module):
            raise RefitError("a loader needs the module that it fills, not a mapping")
        self._destination: Destination = SameNames(model)
        if loader and isinstance(model, nn.Module):
            self._destination = Traced(model, loader)
        self._timeout_s = timeout_s
        self._links = Links(wire.Address.decode(address), timeout_s)
        self._prepared: dict[Hashable, _Prepared] = {}
        self._live: object = None
        self._closed = False
        self.staging: Staging | None = None
        self.version: int | None = None  # None before the first commit, and after a torn one

        with ExitStack() as stack:
            stack.callback(self._links.close)
            offers, host = self._links.describe()
            self.transport = offers[0].transport
            self._catalog = catalog_of(offers)
            self._wiring = self._destination.wire(self._catalog)
            self._addresses = self._destination.addresses()
            self.unused = self._wiring.unused(self._catalog)
            if self.unused and not partial:
                raise RefitError(f"this model has no place for the publisher's {listing(self.unused)}")
            self._links.subscribe(plan([offer.held for offer in offers], self._wiring.needs(self._catalog)))
            devices = (shard.data.device for shard in self._wiring.copies if shard.data.is_cuda)
            self.device = next(devices, torch.device("cpu"))
            self._reader = transports.load(self.transport, host).reader(self.device)
            stack.pop_all()

    def stage(self, version: int | None = None) -> int:
        """Fetches and verifies the newest version, or waits for `version`, and returns it. Changes no weight."""
        if self._closed:
            raise RefitError("the receiver is closed")
        self.staging = None
        try:
            self.staging = self._stage(version)
        except BaseException:
            self._links.close()
            raise
        return self.staging.version

    def check(self) -> Staging:
        """Everything that a commit can verify before it writes."""
        if (staging := self.staging) is None:
            raise RefitError("nothing is staged; call stage() before each commit()")
        if staging.stamps and not staging.renew_after.left:
            self._links.renew()
        if not _intact(staging):
            self.staging = None
            raise RefitError(f"the lease on version {staging.version} ran out and it was overwritten; stage again")
        if self._destination.addresses() != self._addresses:
            self._rewire(staging.prepared)
        return staging

    def commit(self) -> Report:
        """Writes the staged version into the model. Nothing else may use the model meanwhile."""
        return self.write(self.check())

    def write(self, staging: Staging) -> Report:
        """The second half of `commit`, for ranks that must all pass `check` before any of them writes."""
        began = time.perf_counter()
        self.staging = self.version = None
        try:
            staging.prepared.replay.run()
            if not _intact(staging):
                raise RefitError("its lease ran out and the publisher overwrote it")
        except Exception as error:
            raise TornError(f"version {staging.version} was only partly written: {error}") from error
        finally:
            if staging.stamps:
                self._links.release()
        self.version = staging.version
        return Report(staging.version, staging.bytes, self.transport, staging.seconds, time.perf_counter() - began)

    def close(self) -> None:
        self._closed, self.staging = True, None
        self._prepared.clear()
        self._links.close()
        self._reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stage(self, version: int | None) -> Staging:
        began, deadline = time.perf_counter(), Deadline(self._timeout_s)
        renew_after = Deadline(self._timeout_s / 2)
        links, grants = self._links.each, self._links.lease(version or 0, deadline)
        if version is not None and grants[0].version != version:
            raise RefitError(f"version {version} is gone: the publisher is at {grants[0].version}")

        regions = frozenset(region for grant in grants for region in grant.live_regions)
        if self._live != (live := (regions, [(link.channel, link.layout) for link in links])):
            self._live, self._prepared = live, {}
        reads = [
            transports.Read(
                self._links.peer(link), grant.region, [(0, STAMP_BYTES), *((b.offset, b.nbytes) for b in link.buckets)]
            )
            for link, grant in zip(links, grants, strict=True)
        ]
        fetched = self._reader.fetch(reads, regions, deadline)
        for link, grant, (_, *contents) in zip(links, grants, fetched, strict=True):
            for bucket, got, sent in zip(link.buckets, digests(contents, grant.method), grant.digests, strict=True):
                if got != sent:
                    names = listing(piece.name for piece in bucket.pieces)
                    raise RefitError(f"wrong digest: {self._links.peer(link)} sent damaged bytes among {names}")

        place = tuple(stamp.data_ptr() for stamp, *_ in fetched)
        if place not in self._prepared:
            shards = [s for link, data in zip(links, fetched, strict=True) for s in unpack(link.buckets, data[1:])]
            self._prepared[place] = _Prepared(shards, Replay(self._destination, self._wiring, self._catalog, shards))
        stamps = []
        if self._reader.shared:
            stamps = [(data[0].view(torch.int64), grant.stamp) for data, grant in zip(fetched, grants, strict=True)]
        else:
            self._links.release()
        nbytes = sum(bucket.nbytes for link in links for bucket in link.buckets)
        seconds = time.perf_counter() - began
        return Staging(grants[0].version, nbytes, seconds, self._prepared[place], stamps, renew_after)

    def _rewire(self, prepared: _Prepared) -> None:
        """The model's tensors have been replaced since the attach: point the copies at the new ones."""
        wiring = self._destination.wire(self._catalog)
        if wiring.needs(self._catalog) != self._wiring.needs(self._catalog):
            raise RefitError("the model's tensors have changed shape since the attach; attach again")
        self._wiring, self._addresses = wiring, self._destination.addresses()
        prepared.replay = Replay(self._destination, wiring, self._catalog, prepared.shards)
        self._prepared = {place: other for place, other in self._prepared.items() if other is prepared}


def _intact(staging: Staging) -> bool:
    return all(stamp.item() == expected for stamp, expected in staging.stamps)
