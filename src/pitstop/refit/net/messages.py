"""Defines the control messages between a publisher and its peers. No weights travel in them."""

from __future__ import annotations

from typing import Literal

import msgspec

from pitstop.refit.layout.boxes import Held, Part
from pitstop.refit.layout.buckets import Bucket
from pitstop.refit.ops.digest import Method

PROTOCOL = 2
Endpoint = tuple[str, int]
Action = Literal["stage", "verify"]  # what a controller can order an engine rank to do while it generates


class Message(msgspec.Struct, tag=True): ...


class Hello(Message):
    protocol: int
    token: str


class Done(Message): ...


class Refused(Message):
    reason: str


class Describe(Message): ...


class Offer(Message):
    rank: int
    ranks: int
    transport: str
    may_stream: bool
    delta: Literal["auto", "on", "off"]
    relay: bool
    bucket_bytes: int
    held: list[Held]
    aliases: dict[str, str]


class Subscribe(Message):
    parts: list[Part]


class Lease(Message):
    """Asks for the newest snapshot, once its version is `at_least`."""

    at_least: int
    wait_s: float
    lease_s: float
    known_layout: int


class Filled(Message):
    """A region that has been written, and the digests of the receiver's buckets in it."""

    region: bytes
    stamp: int
    live_regions: list[bytes]
    method: Method
    digests: list[int]

    @property
    def on_gpu(self) -> bool:
        return self.method != "xxh3"


class SnapshotView(Filled):
    layout: int
    buckets: list[Bucket] | None  # None when the receiver knows this layout


class Grant(Message):
    version: int
    snapshot: SnapshotView | None  # None when the version can only be streamed


class Diff(Message):
    """Asks for a patch to each of the receiver's buckets of the leased version."""

    link_rate: float | None  # bytes a second, if patches are wanted only where they save time


class Patch(msgspec.Struct, array_like=True):
    base: int  # the digest of the bucket that it applies to
    offset: int
    nbytes: int
    digest: int  # its own, when padded with zeros


class Patches(Message):
    region: bytes
    patches: list[Patch | None]


class Copied(Message):
    """Ends a lease, and says whether the snapshot should be kept for the next delta to start from."""

    as_base: bool


class Route(Message):
    """Asks where to fetch these from, and offers to pass them on."""

    relay: Endpoint
    digests: list[int]
    avoid: list[Endpoint]


class Routes(Message):
    parents: list[Endpoint | None]  # None is the publisher


class Locate(Message):
    """To a relay, which answers when it has any of these, or after `wait_s`."""

    digests: list[int]
    wait_s: float


class Located(Message):
    places: list[tuple[bytes, int] | None]  # a region and an offset


class Fill(Message):
    """Asks for a bucket of the leased version, in a window."""

    bucket: Bucket
    wait_s: float


class Vacate(Message):
    """Gives the window back. Has no reply."""


class Ask(Message):
    """A transport's own request to the region that is being read."""

    handle: bytes
    payload: bytes


class Renew(Message):
    lease_s: float


class Release(Message):
    """Has no reply, so that a commit does not wait for the publisher."""


class Follow(Message):
    """Turns the connection round: from here on the publisher sends `Order`s and the engine rank answers."""

    replica: str
    rank: int


class Order(Message):
    id: int
    version: int
    action: Action


class Staged(Message):
    order: int
    error: str | None = None
    transport: str = ""
    mode: str = ""
    bytes: int = 0
    relayed: int = 0
    unused: list[str] = []
    torn: bool = False  # the error is that the live weights are not the version's


class OrderReplica(Message):
    replica: str
    ranks: int
    version: int
    wait_s: float
    action: Action


DECODER: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(
    Hello | Done | Refused | Describe | Offer | Subscribe | Lease | Grant | Renew | Release
    | Diff | Patches | Copied | Route | Routes | Locate | Located
    | Fill | Filled | Vacate | Ask | Follow | Order | Staged | OrderReplica
)  # fmt: skip
