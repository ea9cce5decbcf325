"""Implements the streamed mode, in which a version moves bucket by bucket during the commit.

It is for when there is no room to stage a version.
"""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from pitstop.refit.errors import RefitError
from pitstop.refit.layout.boxes import Held
from pitstop.refit.layout.buckets import HEADER_BYTES, Bucket, lay_out, stamp_in
from pitstop.refit.layout.shards import Shard, by_name, dtype_name, unpack
from pitstop.refit.net import messages
from pitstop.refit.net.channel import Deadline
from pitstop.refit.ops import threads
from pitstop.refit.ops.copies import Copies
from pitstop.refit.ops.digest import digester
from pitstop.refit.receiver.connections import PublisherClient, Sender, read_over
from pitstop.refit.receiver.readback import Digests, Readback
from pitstop.refit.receiver.recv_buffer import RecvBuffer
from pitstop.refit.receiver.target import Target
from pitstop.refit.transports import Span
from pitstop.refit.transports.mapping import MappingReader

Schedule = list[tuple[Sender, Bucket]]  # the buckets to stream, in order, and whom to ask for each


class _Arrival(NamedTuple):
    """Holds what is worked out once for a bucket in a window."""

    sources: list[Shard]
    whole: Callable[[], list[int]]
    slices: Callable[[], Digests]
    dtypes: list[torch.dtype]  # the target's, which the slices' digests depend on


class StreamedRefit:
    """Has the publisher put each bucket in a window, and verifies and copies it while the publisher fills the next."""

    mode = "streamed"

    def __init__(
        self,
        client: PublisherClient,
        target: Target,
        readback: Readback,
        recv_buffer: RecvBuffer,
        bucket_bytes: Sequence[int],
    ) -> None:
        self._readback = readback
        self._client, self._target, self._recv_buffer, self._bucket_bytes = client, target, recv_buffer, bucket_bytes
        self._arrivals: dict[tuple[int, int], _Arrival] = {}
        self._live: dict[int, list[bytes]] = {}  # each rank's windows

    @functools.cached_property
    def _schedules(self) -> dict[str | None, Schedule]:
        """Schedules the buckets of each tensor that the engine's loader takes whole and, under None, all the others."""
        catalog, native = self._target.catalog, set(self._target.load_plan.native)
        schedules: dict[str | None, Schedule] = defaultdict(list)
        for sender in self._client.senders:
            groups: dict[str | None, list[Held]] = defaultdict(list)
            for part in sender.parts:
                dtype = catalog.dtypes[part.name]
                entry = Held(part.name, part.box, catalog.shapes[part.name], dtype_name(dtype), dtype.itemsize)
                groups[part.name if part.name in native else None].append(entry)
            for key, entries in groups.items():
                for bucket in lay_out(entries, [], self._bucket_bytes[sender.rank]).buckets:
                    schedules[key].append((sender, Bucket(HEADER_BYTES, bucket.nbytes, bucket.pieces)))
        for schedule in schedules.values():  # the largest first, so that the receive buffer is allocated once
            schedule.sort(key=lambda step: -step[1].nbytes)
        return schedules

    @property
    def traffic(self) -> tuple[int, int]:
        return sum(bucket.nbytes for schedule in self._schedules.values() for _, bucket in schedule), 0

    def check(self) -> None:
        """Renews the lease, so that a publisher that has gone does not cost the weights that are being served."""
        self._client.renew(Deadline(self._client.timeout_s))

    def write(self) -> None:
        deadline = Deadline(self._client.timeout_s)
        self._target.write(
            lambda: self._stream(self._schedules[None], self._target.views_for, deadline),
            lambda whole: self._stream(self._schedules[whole.name], lambda _: [whole], deadline),
        )

    def close(self) -> None:
        self._arrivals = {}
        self._recv_buffer.close()

    def _stream(
        self, schedule: Schedule, destinations: Callable[[list[Shard]], list[Shard]], deadline: Deadline
    ) -> None:
        for (sender, bucket), following in itertools.zip_longest(schedule, schedule[1:]):
            channel = self._client.channel(sender, deadline)
            filled = channel.call(messages.FillWindow(bucket, 0.95 * deadline.left), messages.Filled, deadline)
            if following:
                self._client.channel(following[0], deadline).send(messages.FillAhead(following[1]), deadline)
            window = self._window(sender, filled, HEADER_BYTES + bucket.nbytes, deadline)
            sources = self._verified(sender, bucket, window[HEADER_BYTES:], filled)
            Copies(destinations(sources), by_name(sources)).run()
            if stamp_in(window) != filled.stamp:
                raise RefitError("the lease ran out and the publisher gave its window to another receiver")
            channel.send(messages.ReleaseWindow(), deadline)

    def _verified(self, sender: Sender, bucket: Bucket, data: torch.Tensor, filled: messages.Filled) -> list[Shard]:
        """Checks a bucket's digest, notes those of its slices for the readback, and returns its pieces."""
        key, dtypes = (id(bucket), data.data_ptr()), self._target.dtypes
        if key not in self._arrivals or self._arrivals[key].dtypes is not dtypes:
            sources = unpack([bucket], [data])
            digests = digester([data], filled.method), self._readback.digester([bucket], sources)
            self._arrivals[key] = _Arrival(sources, *digests, dtypes)
        arrival = self._arrivals[key]
        if data.is_cuda:
            whole, slices = arrival.whole(), arrival.slices()
        else:  # side by side, so that the second pass does not lengthen the pause
            hashing = threads.start(operator.call, arrival.whole, data.device, lane="bucket")
            slices, whole = arrival.slices(), hashing.result()
        self._client.verify(sender, [bucket], filled.digests, whole)
        self._readback.expected |= slices
        return arrival.sources

    def _window(self, sender: Sender, filled: messages.Filled, nbytes: int, deadline: Deadline) -> torch.Tensor:
        self._live[sender.rank] = filled.live_regions
        live = {window for windows in self._live.values() for window in windows}
        reader, channel = self._client.reader, self._client.channel(sender, deadline)
        if isinstance(reader, MappingReader):
            return reader.map(channel.peer, filled.region, [(0, nbytes)], live)[0]
        if nbytes > self._recv_buffer.nbytes:  # they would keep the smaller buffer alive
            self._arrivals = {}
        self._recv_buffer.reserve(nbytes, self._target.device if filled.on_gpu else torch.device("cpu"))
        reader.copy(
            [read_over(channel, filled.region, [Span(0, 0, nbytes)], deadline)],
            self._recv_buffer.region,
            live,
            deadline,
        )
        return self._recv_buffer.region.data[:nbytes]
