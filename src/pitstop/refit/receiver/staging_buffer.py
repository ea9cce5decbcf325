"""A receiver's own copy of the buckets that it needs, brought from one version to the next.

Buckets are known by their digests, not by a version number. One that has the digest which a patch starts from is
patched, and must then have the new digest. Any other is fetched whole. So the copy always holds absolute, verified
values, and a commit from it can be repeated. Buckets of tensors that never change stay as they are.
"""

import logging
from collections.abc import Sequence, Set
from contextlib import suppress
from dataclasses import dataclass

import torch

from pitstop.refit.errors import RefitError
from pitstop.refit.layout.buckets import Bucket, aligned
from pitstop.refit.net import messages
from pitstop.refit.net.channel import Deadline
from pitstop.refit.ops import delta, threads
from pitstop.refit.ops.digest import digest
from pitstop.refit.receiver.connections import Link, PublisherClient
from pitstop.refit.receiver.download import Download, Item, Traffic
from pitstop.refit.receiver.recv_buffer import RecvBuffer
from pitstop.refit.receiver.relay import Relay, RelayClient
from pitstop.refit.transports import Span, Transport

log = logging.getLogger("pitstop.refit")
# With `auto`, deltas are not considered on a link that is faster than they can be found, or for a transfer so short.
_FAST_LINK = 2e9  # bytes a second
_SHORT_S = 0.1


@dataclass(eq=False)
class _Slot:
    link: Link
    bucket: Bucket
    offset: int
    fixed: bool
    digest: int | None = None  # of what it holds


class StagingBuffer:
    def __init__(
        self, links: PublisherClient, transport: Transport, relay: Relay | None, offer: messages.Offer, fixed: Set[str]
    ) -> None:
        self._links, self._relay, self._delta, self._fixed = links, relay, offer.delta, fixed
        self._changing_bytes = 0
        self._landing, self._patches = RecvBuffer(transport), RecvBuffer(transport)
        self._slots: dict[Link, list[_Slot]] = {}
        self._wanted: dict[_Slot, Item] = {}
        self._live: set[bytes] = set()
        self._parents = RelayClient(links.address)
        self._traffic = Traffic()
        self._link_rate: float | None = None  # bytes a second

    @property
    def allocated(self) -> bool:
        return bool(self._landing.nbytes)

    @property
    def bytes(self) -> int:
        """Those that have come, and those that are still to come."""
        return self._traffic.bytes + sum(item.span.nbytes for item in self._stale().values())

    @property
    def relayed(self) -> int:
        return self._traffic.relayed

    def begin(self, views: Sequence[messages.SnapshotView], device: torch.device, deadline: Deadline) -> None:
        """Takes whatever it can of a leased version as deltas. They travel between hosts' memories."""
        if self._relay:
            self._relay.withdraw()
        self._place(device if all(view.on_gpu for view in views) else torch.device("cpu"))
        self._traffic, self._wanted = Traffic(), {}
        self._live = {region for view in views for region in view.live_regions}
        for (link, slots), view in zip(self._slots.items(), views, strict=True):
            for slot, wanted in zip(slots, view.digests, strict=True):
                span = Span(slot.bucket.offset, slot.offset, slot.bucket.nbytes)
                self._wanted[slot] = Item(link, view.region, span, wanted, view.method, slot.bucket)
        changing = [slot for slot in self._wanted if not slot.fixed]
        if self._takes_deltas() and any(slot.digest is not None for slot in changing):
            self._patch(changing, deadline)
        else:
            for slot in changing:
                slot.digest = None
        for slot, item in self._wanted.items():
            if self._relay and slot.fixed and slot.digest == item.digest:
                self._relay.offer(item.digest, self._landing, slot.offset)

    def finish(self, deadline: Deadline) -> list[list[torch.Tensor]]:
        """Fetches the rest whole, and gives up the lease. Returns each link's buckets."""
        stale = self._stale()
        traffic = self._download(list(stale.values()), self._landing, deadline)
        for slot, item in stale.items():
            slot.digest = item.digest
        if 2 * traffic.bytes > self._changing_bytes:
            self._link_rate = traffic.rate
        self._say_copied({slot: item for slot, item in self._wanted.items() if slot not in stale})
        return [[self._content(slot) for slot in slots] for slots in self._slots.values()]

    def close(self) -> None:
        if self._relay:
            self._relay.withdraw()
        self._slots, self._wanted = {}, {}
        self._parents.close()
        self._landing.close()
        self._patches.close()

    def _place(self, device: torch.device) -> None:
        """Gives each bucket a slot. A link's buckets are a new list whenever its layout changes."""
        if self._slots and all(
            len(slots) == len(link.buckets) and all(s.bucket is b for s, b in zip(slots, link.buckets, strict=True))
            for link, slots in self._slots.items()
        ):
            return
        self._slots, nbytes = {link: [] for link in self._links.each}, 0
        for link, slots in self._slots.items():
            for bucket in link.buckets:
                slots.append(_Slot(link, bucket, nbytes, bucket.only_of(self._fixed)))
                nbytes += bucket.nbytes
        self._changing_bytes = sum(s.bucket.nbytes for slots in self._slots.values() for s in slots if not s.fixed)
        self._landing.reserve(nbytes, device)

    def _takes_deltas(self) -> bool:
        if self._delta != "auto" or self._link_rate is None:
            return self._delta == "on"
        return self._link_rate < min(_FAST_LINK, self._changing_bytes / _SHORT_S)

    def _stale(self) -> dict[_Slot, Item]:
        return {slot: item for slot, item in self._wanted.items() if slot.digest != item.digest}

    def _content(self, slot: _Slot) -> torch.Tensor:
        return self._landing.region.data.narrow(0, slot.offset, slot.bucket.nbytes)

    def _patch(self, changing: Sequence[_Slot], deadline: Deadline) -> None:
        request = messages.Diff(self._link_rate if self._delta == "auto" else None)
        replies = self._links.call(dict.fromkeys(self._slots, request), messages.Patches, deadline)
        patches: dict[_Slot, tuple[Item, int]] = {}
        nbytes = 0
        for (link, slots), reply in zip(self._slots.items(), replies, strict=True):
            self._live.add(reply.region)
            for slot, patch in zip(slots, reply.patches, strict=True):
                if patch and patch.base == slot.digest:
                    span = Span(patch.offset, nbytes, aligned(patch.nbytes))
                    patches[slot] = Item(link, reply.region, span, patch.digest, "xxh3", slot.bucket), patch.nbytes
                    nbytes += span.nbytes
        try:
            if nbytes > self._patches.nbytes:
                self._patches.reserve(aligned(nbytes * 5 // 4), torch.device("cpu"))
            traffic = self._download([item for item, _ in patches.values()], self._patches, deadline)
        except RefitError as error:  # such as patches that a later version's have replaced
            if not deadline.left:
                raise
            log.warning("fetching whole buckets in place of a delta: %s", error)
            self._patches.close()
            self._links.forget_sessions()
            if self._relay:
                self._relay.withdraw()
            patches, traffic = {}, Traffic()
        if traffic.bytes and self._link_rate:  # so small a transfer can show only that the link has become faster
            self._link_rate = max(self._link_rate, traffic.rate)
        held = [slot for slot in changing if slot in patches or slot.digest == self._wanted[slot].digest]
        threads.spread(lambda slot: self._resolve(slot, patches.get(slot)), held, self._landing.region.data.device)

    def _resolve(self, slot: _Slot, patch: tuple[Item, int] | None) -> None:
        content, wanted, slot.digest = self._content(slot), self._wanted[slot], None
        if patch:
            coded = self._patches.region.data.narrow(0, patch[0].span.target, patch[1]).cpu()
            with suppress(RefitError):  # the digest will tell
                delta.apply(coded.numpy().data, content)
        if digest(content, wanted.method) == wanted.digest:
            slot.digest = wanted.digest
            if self._relay:
                self._relay.offer(wanted.digest, self._landing, slot.offset)

    def _download(self, items: Sequence[Item], landing: RecvBuffer, deadline: Deadline) -> Traffic:
        traffic = Download(self._links, self._parents, self._relay, landing, deadline).run(items, self._live)
        self._traffic.rounds += traffic.rounds
        self._traffic.relayed += traffic.relayed
        return traffic

    def _say_copied(self, patched: dict[_Slot, Item]) -> None:
        deadline = Deadline(5)
        try:
            if self._relay and patched:  # joins their lines, so that a newcomer need not go to the publisher
                has = {link: [patched[s].digest for s in slots if s in patched] for link, slots in self._slots.items()}
                asks = {link: messages.Route(self._relay.endpoint, digests, []) for link, digests in has.items()}
                self._links.call(asks, messages.Routes, deadline)
            self._links.call(dict.fromkeys(self._slots, messages.Copied(self._takes_deltas())), messages.Done, deadline)
        except RefitError:  # the version is here, whatever has become of the publisher
            self._links.disconnect()
