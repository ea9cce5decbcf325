"""Defines the control messages between a publisher and its peers. No weights travel in them.

A receiver says `Hello`, sends `Describe` and `Subscribe`, and then takes a `Lease` for each version. It fetches the
version from a snapshot (`GetPatches`, `RouteRequest`, `Locate`, `Copied`) or streams it (`FillWindow`,
`ReleaseWindow`), and ends with `DoneReading`. The messages from `RegisterWorker` on carry a controller's orders to
engine ranks, and those from `GetPeaks` on go between a publisher's own ranks.
"""

from __future__ import annotations

from typing import Literal

import msgspec

from pitstop.refit.layout.boxes import Held, Part
from pitstop.refit.layout.buckets import Bucket
from pitstop.refit.ops.digest import Method

PROTOCOL = 3  # `Hello` and `Refused` must keep their names and fields, so that other versions can be told apart
Endpoint = tuple[str, int]
Action = Literal["stage", "verify"]  # what a controller can order an engine rank to do while it generates


class ControlMessage(msgspec.Struct, tag=True):
    """Is the base of all messages. A message's class name is its tag on the wire."""


class Hello(ControlMessage):
    """Opens a connection, with the sender's protocol version and the publisher's token."""

    protocol: int
    token: str


class Done(ControlMessage):
    """Answers a request that succeeded and has no result."""


class Refused(ControlMessage):
    """Answers a request that failed."""

    reason: str


class Describe(ControlMessage):
    """Asks a publisher rank for its `Offer`."""


class Offer(ControlMessage):
    """Lists the boxes that a publisher rank holds, and says how it sends them."""

    rank: int
    ranks: int
    transport: str
    may_stream: bool
    delta: Literal["auto", "on", "off"]
    relay: bool
    bucket_bytes: int
    held: list[Held]
    aliases: dict[str, str]
    stage_on_host: bool = False
    nixl_plugin: str = "UCX"


class Subscribe(ControlMessage):
    """Tells a publisher rank which parts this receiver takes from it."""

    parts: list[Part]


class Lease(ControlMessage):
    """Asks for the newest snapshot, once its version is `at_least`."""

    at_least: int
    wait_s: float
    lease_s: float
    known_layout: int


class Filled(ControlMessage):
    """Names a region that has been written, with the digests of the receiver's buckets in it."""

    region: bytes
    stamp: int
    live_regions: list[bytes]
    method: Method
    digests: list[int]

    @property
    def on_gpu(self) -> bool:
        return self.method != "xxh3"


class SnapshotView(Filled):
    """Describes the part of a snapshot that one receiver takes."""

    layout: int
    buckets: list[Bucket] | None  # None when the receiver knows this layout


class Grant(ControlMessage):
    """Answers `Lease` with the version that is now leased."""

    version: int
    snapshot: SnapshotView | None  # None when the version can only be streamed


class GetPatches(ControlMessage):
    """Asks for a patch to each of the receiver's buckets of the leased version."""

    link_rate: float | None  # bytes a second, if patches are wanted only where they save time


class Patch(msgspec.Struct, array_like=True):
    """Locates one bucket's patch in the region of `Patches`."""

    base: int  # the digest of the bucket that it applies to
    offset: int
    nbytes: int
    digest: int  # its own, when padded with zeros


class Patches(ControlMessage):
    """Answers `GetPatches` with an entry for each of the receiver's buckets, None where there is no patch."""

    region: bytes
    patches: list[Patch | None]


class Copied(ControlMessage):
    """Ends a lease, and says whether the snapshot should be kept for the next delta to start from."""

    as_base: bool


class RouteRequest(ControlMessage):
    """Asks where to fetch the buckets or patches with these digests, and offers to pass them on at `relay`."""

    relay: Endpoint
    digests: list[int]
    avoid: list[Endpoint]


class RouteReply(ControlMessage):
    """Answers `RouteRequest` with the relay to read each digest from."""

    upstream: list[Endpoint | None]  # None is the publisher


class Locate(ControlMessage):
    """Asks a relay where these digests lie. It answers when it has any of them, or after `wait_s`."""

    digests: list[int]
    wait_s: float


class Located(ControlMessage):
    """Answers `Locate` with a place for each digest, None for those that the relay is still fetching."""

    places: list[tuple[bytes, int] | None]  # a region and an offset


class FillWindow(ControlMessage):
    """Asks a publisher rank to copy one bucket of the leased version into a window. The reply is `Filled`."""

    bucket: Bucket
    wait_s: float


class FillAhead(ControlMessage):
    """Names the bucket of the next `FillWindow`, so that it can be copied while this one is read. It has no reply."""

    bucket: Bucket


class ReleaseWindow(ControlMessage):
    """Gives the window back. It has no reply."""


class TransportRequest(ControlMessage):
    """Carries a transport's own request to the region that is being read."""

    handle: bytes
    payload: bytes


class Renew(ControlMessage):
    """Extends the lease to `lease_s` from now."""

    lease_s: float


class DoneReading(ControlMessage):
    """Ends a lease, or tells a relay that it may close. It has no reply, so a commit does not wait for the peer."""


class RegisterWorker(ControlMessage):
    """Turns the connection round: from here on the publisher sends `Order`s and the engine rank answers."""

    replica: str
    rank: int


class Order(ControlMessage):
    """Tells one engine rank to stage or verify a version."""

    id: int
    version: int
    action: Action


class OrderResult(ControlMessage):
    """Answers an `Order` for one rank, or an `OrderReplica` for all of a replica's ranks."""

    order: int
    error: str | None = None
    transport: str = ""
    mode: str = ""
    bytes: int = 0
    relayed: int = 0
    unused: list[str] = []
    torn: bool = False  # the error is that the live weights are not the version's


class OrderReplica(ControlMessage):
    """Asks publisher rank 0 to send an `Order` to every rank of a replica and to wait for their results."""

    replica: str
    ranks: int
    version: int
    wait_s: float
    action: Action


class GetPeaks(ControlMessage):
    """Asks a publisher rank for the largest magnitude in each tensor of a version, once it has published that."""

    version: int
    wait_s: float


class Peaks(ControlMessage):
    """Answers `GetPeaks` for the pieces that this rank holds."""

    peaks: dict[str, float]


class Note(ControlMessage):
    """Tells a publisher rank what its first rank has done on behalf of all."""

    subject: str
    body: bytes


DECODER: msgspec.msgpack.Decoder[ControlMessage] = msgspec.msgpack.Decoder(
    Hello | Done | Refused | Describe | Offer | Subscribe | Lease | Grant | Renew | DoneReading
    | GetPatches | Patches | Copied | RouteRequest | RouteReply | Locate | Located
    | FillWindow | FillAhead | Filled
    | ReleaseWindow | TransportRequest | RegisterWorker | Order | OrderResult | OrderReplica
    | GetPeaks | Peaks | Note
)  # fmt: skip
