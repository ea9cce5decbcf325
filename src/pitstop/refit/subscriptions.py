"""What a rank's receivers want, and the layout of snapshots that serves them all."""

from collections.abc import Hashable, Sequence

from pitstop.refit.boxes import Held, Part
from pitstop.refit.buckets import Layout, lay_out
from pitstop.refit.errors import RefitError
from pitstop.refit.stamps import HEADER_BYTES

Wants = tuple[Part, ...]


class Subscriptions:
    def __init__(self, held: Sequence[Held], bucket_bytes: int) -> None:
        self._held, self._bucket_bytes = held, bucket_bytes
        self._wants: dict[Hashable, Wants] = {}
        self._kinds: list[Wants] = []  # the distinct wants that the layout serves
        self._kind_of: dict[Hashable, int] = {}
        self._layout: Layout | None = None
        self.layout_id = 0

    def add(self, holder: Hashable, parts: Sequence[Part]) -> None:
        dimensions = {entry.name: len(entry.shape) for entry in self._held}
        if any(not len(part.box.start) == len(part.box.stop) == dimensions.get(part.name) for part in parts):
            raise RefitError("the receiver asked for a box that this rank does not hold")
        self.remove(holder)
        self._wants[holder] = tuple(parts)

    def remove(self, holder: Hashable) -> None:
        self._wants.pop(holder, None)
        self._kind_of.pop(holder, None)

    def layout(self) -> Layout:
        """It changes only when a receiver wants something that no earlier one did."""
        newcomers = {holder: wants for holder, wants in self._wants.items() if holder not in self._kind_of}
        if self._layout is None or any(wants not in self._kinds for wants in newcomers.values()):
            self._kinds, newcomers = list(dict.fromkeys(self._wants.values())), self._wants
            earlier, self._layout = self._layout, lay_out(self._held, self._kinds, self._bucket_bytes, HEADER_BYTES)
            if earlier is None or earlier.buckets != self._layout.buckets:
                self.layout_id += 1
        self._kind_of |= {holder: self._kinds.index(wants) for holder, wants in newcomers.items()}
        return self._layout

    def buckets_of(self, holder: Hashable) -> list[int]:
        if holder not in self._wants:
            raise RefitError("a receiver must subscribe before it takes a lease")
        return [index for index, audience in enumerate(self.layout().audiences) if self._kind_of[holder] in audience]
