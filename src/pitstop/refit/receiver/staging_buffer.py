"""Keeps a receiver's own copy of the buckets that it needs, and brings it from one version to the next.

Buckets are known by their digests, not by a version number. One that has the digest which a patch starts from is
patched, and must then have the new digest. Any other is fetched whole. So the buffer always holds absolute, verified
values, and a commit from it can be repeated.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch

from pitstop.refit.errors import RefitError
from pitstop.refit.layout.buckets import Bucket, aligned
from pitstop.refit.net import messages
from pitstop.refit.net.channel import Deadline
from pitstop.refit.ops import delta, memory, threads
from pitstop.refit.ops.digest import digest
from pitstop.refit.receiver.connections import PublisherClient, Sender
from pitstop.refit.receiver.download import Download, DownloadItem, Traffic
from pitstop.refit.receiver.recv_buffer import RecvBuffer
from pitstop.refit.receiver.relay import Relay, RelayClient
from pitstop.refit.transports import Span, Transport, reads_into_host

log = logging.getLogger("pitstop.refit")
# With `auto`, deltas are not considered on a link that is faster than they can be found, or for a transfer so short.
_FAST_LINK = 2e9  # bytes a second
_SHORT_S = 0.1
_HOST = torch.device("cpu")


@dataclass(eq=False)
class _Slot:
    """Records where one bucket lies in the staging buffer."""

    sender: Sender
    bucket: Bucket
    offset: int
    digest: int | None = None  # of the bytes that it holds, once they are verified


class StagingBuffer:
    """Holds one version's buckets. `begin` patches those that it can, and `finish` fetches the rest whole."""

    def __init__(
        self,
        client: PublisherClient,
        transport: Transport,
        relay: Relay | None,
        offer: messages.Offer,
        destination: torch.device,
    ) -> None:
        self._client, self._relay, self._offer = client, relay, offer
        self._data, self._patch_buffer = RecvBuffer(transport, destination), RecvBuffer(transport, _HOST)
        self._reads_into_host = reads_into_host(type(transport))
        self._slots: dict[Sender, list[_Slot]] = {}
        self._wanted: dict[_Slot, DownloadItem] = {}
        self._live: set[bytes] = set()
        self._relay_client = RelayClient(client.address)
        self._traffic = Traffic()
        self._link_rate: float | None = None  # bytes a second

    @property
    def bytes(self) -> int:
        """Counts the bytes that have come and those that are still to come."""
        return self._traffic.bytes + sum(item.span.nbytes for item in self._stale().values())

    @property
    def relayed(self) -> int:
        return self._traffic.relayed

    def room_for(self, views: Sequence[messages.SnapshotView]) -> torch.device | None:
        """Returns where to keep these snapshots' buckets: on the GPU if they fit, or else on the host, or nowhere."""
        if self._data.nbytes:
            return self._data.device
        nbytes = sum(bucket.nbytes for sender in self._client.senders for bucket in sender.buckets)
        destination = self._data.destination
        if destination.type != "cuda" or not all(view.on_gpu for view in views):
            places = [_HOST]
        elif not self._reads_into_host:
            places = [destination]
        else:
            places = [_HOST] if self._offer.stage_on_host else [destination, _HOST]
        for place in places:
            ranks = 1 if place == destination else torch.cuda.device_count()  # each GPU's rank may want as much
            if memory.fits(ranks * nbytes, place):
                return place
        return None if self._offer.may_stream else places[-1]

    def begin(self, views: Sequence[messages.SnapshotView], device: torch.device, deadline: Deadline) -> None:
        """Takes whatever it can of a leased version as deltas, which travel through host memory."""
        if self._relay:
            self._relay.withdraw()
        self._place(device)
        self._traffic, self._wanted = Traffic(), {}
        self._live = {region for view in views for region in view.live_regions}
        for (sender, slots), view in zip(self._slots.items(), views, strict=True):
            for slot, wanted in zip(slots, view.digests, strict=True):
                span = Span(slot.bucket.offset, slot.offset, slot.bucket.nbytes)
                self._wanted[slot] = DownloadItem(sender, view.region, span, wanted, view.method, slot.bucket)
        if self._takes_deltas() and any(slot.digest is not None for slot in self._wanted):
            self._patch(deadline)
        else:
            for slot in self._wanted:
                slot.digest = None

    def finish(self, deadline: Deadline) -> list[list[torch.Tensor]]:
        """Fetches the rest whole, and gives up the lease. Returns each sender's buckets."""
        stale = self._stale()
        traffic = self._download(list(stale.values()), self._data, deadline)
        for slot, item in stale.items():
            slot.digest = item.digest
        if 2 * traffic.bytes > self._data.nbytes:
            self._link_rate = traffic.rate
        self._report_copied({slot: item for slot, item in self._wanted.items() if slot not in stale})
        return [[self._content(slot) for slot in slots] for slots in self._slots.values()]

    def close(self) -> None:
        if self._relay:
            self._relay.withdraw()
        self._slots, self._wanted = {}, {}
        self._relay_client.close()
        self._data.close()
        self._patch_buffer.close()

    def _place(self, device: torch.device) -> None:
        """Gives each bucket a slot. A sender's buckets are a new list whenever its layout changes."""
        if self._slots and all(
            len(slots) == len(sender.buckets) and all(s.bucket is b for s, b in zip(slots, sender.buckets, strict=True))
            for sender, slots in self._slots.items()
        ):
            return
        self._slots, nbytes = {sender: [] for sender in self._client.senders}, 0
        for sender, slots in self._slots.items():
            for bucket in sender.buckets:
                slots.append(_Slot(sender, bucket, nbytes))
                nbytes += bucket.nbytes
        self._data.reserve(nbytes, device)

    def _takes_deltas(self) -> bool:
        if self._offer.delta != "auto" or self._link_rate is None:
            return self._offer.delta == "on"
        return self._link_rate < min(_FAST_LINK, self._data.nbytes / _SHORT_S)

    def _stale(self) -> dict[_Slot, DownloadItem]:
        return {slot: item for slot, item in self._wanted.items() if slot.digest != item.digest}

    def _content(self, slot: _Slot) -> torch.Tensor:
        return self._data.region.data.narrow(0, slot.offset, slot.bucket.nbytes)

    def _patch(self, deadline: Deadline) -> None:
        request = messages.GetPatches(self._link_rate if self._offer.delta == "auto" else None)
        replies = self._client.call(dict.fromkeys(self._slots, request), messages.Patches, deadline)
        patches: dict[_Slot, tuple[DownloadItem, int]] = {}
        nbytes = 0
        for (sender, slots), reply in zip(self._slots.items(), replies, strict=True):
            self._live.add(reply.region)
            for slot, patch in zip(slots, reply.patches, strict=True):
                if patch and patch.base == slot.digest:
                    span = Span(patch.offset, nbytes, aligned(patch.nbytes))
                    patches[slot] = (
                        DownloadItem(sender, reply.region, span, patch.digest, "xxh3", slot.bucket),
                        patch.nbytes,
                    )
                    nbytes += span.nbytes
        try:
            if nbytes > self._patch_buffer.nbytes:
                self._patch_buffer.reserve(aligned(nbytes * 5 // 4), _HOST)
            traffic = self._download([item for item, _ in patches.values()], self._patch_buffer, deadline)
        except RefitError as error:  # such as patches that a later version's have replaced
            if not deadline.left:
                raise
            log.warning("fetching whole buckets in place of a delta: %s", error)
            self._patch_buffer.close()
            self._client.forget_sessions()
            if self._relay:
                self._relay.withdraw()
            patches, traffic = {}, Traffic()
        if traffic.bytes and self._link_rate:  # so small a transfer can show only that the link has become faster
            self._link_rate = max(self._link_rate, traffic.rate)
        held = [slot for slot in self._wanted if slot in patches or slot.digest == self._wanted[slot].digest]
        threads.spread(lambda slot: self._resolve(slot, patches.get(slot)), held, self._data.destination)

    def _resolve(self, slot: _Slot, patch: tuple[DownloadItem, int] | None) -> None:
        content, wanted, slot.digest = self._content(slot), self._wanted[slot], None
        if patch:
            coded = self._patch_buffer.region.data.narrow(0, patch[0].span.target, patch[1]).cpu()
            with suppress(RefitError):  # the digest will tell
                delta.apply(coded.numpy().data, content)
        if digest(content, wanted.method) == wanted.digest:
            slot.digest = wanted.digest
            if self._relay:
                self._relay.offer(wanted.digest, self._data, slot.offset)

    def _download(self, items: Sequence[DownloadItem], buffer: RecvBuffer, deadline: Deadline) -> Traffic:
        traffic = Download(self._client, self._relay_client, self._relay, buffer, deadline).run(items, self._live)
        self._traffic.rounds += traffic.rounds
        self._traffic.relayed += traffic.relayed
        return traffic

    def _report_copied(self, patched: dict[_Slot, DownloadItem]) -> None:
        deadline = Deadline(5)
        try:
            if self._relay and patched:  # joins their lines, so that a newcomer need not go to the publisher
                has = {
                    sender: [patched[s].digest for s in slots if s in patched] for sender, slots in self._slots.items()
                }
                asks = {
                    sender: messages.RouteRequest(self._relay.endpoint, digests, []) for sender, digests in has.items()
                }
                self._client.call(asks, messages.RouteReply, deadline)
            self._client.call(
                dict.fromkeys(self._slots, messages.Copied(self._takes_deltas())), messages.Done, deadline
            )
        except RefitError:  # the version is here, whatever has become of the publisher
            self._client.disconnect()
