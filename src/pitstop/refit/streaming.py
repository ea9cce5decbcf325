"""The streamed mode: a version moves bucket by bucket during the commit, where there is no room to stage it."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence

from pitstop.refit import wire
from pitstop.refit.boxes import Held
from pitstop.refit.buckets import Bucket, lay_out
from pitstop.refit.copies import Copies
from pitstop.refit.errors import RefitError
from pitstop.refit.links import Link, Links, Want
from pitstop.refit.shards import Shard, by_name, dtype_name, unpack
from pitstop.refit.stamps import HEADER_BYTES, stamp_in
from pitstop.refit.target import Target
from pitstop.refit.wire import Deadline

Route = list[tuple[Link, Bucket]]


class Streaming:
    mode = "streamed"

    def __init__(self, links: Links, target: Target, bucket_bytes: Sequence[int]) -> None:
        self._links, self._target, self._bucket_bytes = links, target, bucket_bytes
        self._live: dict[int, list[bytes]] = {}  # each rank's windows

    @functools.cached_property
    def _routes(self) -> dict[str | None, Route]:
        """The buckets of each tensor that the engine's loader takes whole and, under None, those of all the others."""
        catalog, native = self._target.catalog, set(self._target.wiring.native)
        routes: dict[str | None, Route] = defaultdict(list)
        for link in self._links.each:
            groups: dict[str | None, list[Held]] = defaultdict(list)
            for part in link.parts:
                dtype = catalog.dtypes[part.name]
                entry = Held(part.name, part.box, catalog.shapes[part.name], dtype_name(dtype), dtype.itemsize)
                groups[part.name if part.name in native else None].append(entry)
            for key, entries in groups.items():
                for bucket in lay_out(entries, [], self._bucket_bytes[link.rank]).buckets:
                    routes[key].append((link, Bucket(HEADER_BYTES, bucket.nbytes, bucket.pieces)))
        for route in routes.values():  # the largest first, so that a reader allocates its buffer once
            route.sort(key=lambda step: -step[1].nbytes)
        return routes

    @property
    def bytes(self) -> int:
        return sum(bucket.nbytes for route in self._routes.values() for _, bucket in route)

    def check(self) -> None:
        """A publisher that is already gone must not cost the weights that are being served."""
        self._links.renew(Deadline(self._links.timeout_s))

    def write(self) -> None:
        deadline = Deadline(self._links.timeout_s)
        self._target.write(
            lambda: self._stream(self._routes[None], self._target.views_for, deadline),
            lambda whole: self._stream(self._routes[whole.name], lambda _: [whole], deadline),
        )

    def _stream(self, route: Route, destinations: Callable[[list[Shard]], list[Shard]], deadline: Deadline) -> None:
        for link, bucket in route:
            channel = self._links.channel(link, deadline)
            filled = channel.call(wire.Fill(bucket, 0.95 * deadline.left), wire.Filled, deadline)
            self._live[link.rank] = filled.live_regions
            live = {window for windows in self._live.values() for window in windows}
            [[stamp, data]] = self._links.read([Want(link, filled, [bucket])], live, deadline)
            sources = unpack([bucket], [data])
            Copies(destinations(sources), by_name(sources)).run()
            if stamp_in(stamp) != filled.stamp:
                raise RefitError("the lease ran out and the publisher gave its window to another receiver")
            channel.send(wire.Vacate(), deadline)
