"""Proves that a commit took effect, by reading the model's live weights back.

Each slice of a version gets a digest of its own, from the bytes that pass their bucket's. After the commit the
same slices of the model must give the same digests. None of this goes through `ops/copies.py`, and it only reads, so
the engine may generate meanwhile.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from pitstop.refit.layout.boxes import Box
from pitstop.refit.layout.buckets import Bucket
from pitstop.refit.layout.shards import Shard
from pitstop.refit.ops.digest import Method, method_for, tensor_digester
from pitstop.refit.receiver.target import Target


class ViewSlice(NamedTuple):
    """Names the part of one of the model's views that one published piece fills."""

    name: str
    view: int  # among those that this tensor is copied into
    box: Box
    method: Method
    origin: int  # where the piece begins in its bucket


Digests = dict[ViewSlice, int]


class Readback:
    """Keeps the digests of the version that was last staged, and compares the model with them."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self.expected: Digests = {}
        self._valid_for: tuple[list[ViewSlice], list[int]] | None = None
        self._read: Callable[[], Digests] = dict
        self._uncovered: list[str] = []

    def begin(self) -> None:
        """Forgets the last version."""
        self.expected = {}

    def digester(self, buckets: Iterable[Bucket], sources: Iterable[Shard]) -> Callable[[], Digests]:
        """Returns a function that gives the digests which the model must have once it holds these buckets' pieces."""
        pieces, found = (piece for bucket in buckets for piece in bucket.pieces), []
        for piece, source in zip(pieces, sources, strict=True):
            for index, view in enumerate(self._target.views.get(source.name, ())):
                if box := source.box & view.box:
                    method = method_for((view if source.data.is_pinned() else source).data.device)
                    found.append((ViewSlice(source.name, index, box, method, piece.offset), source))
        return self._digester(found)

    def adds_up_to(self, buckets: Iterable[Bucket], digests: Sequence[int]) -> bool:
        """Says whether the slices' digests prove these `mix` digests of whole buckets, which spares reading them again.

        They cannot if the model casts a piece, cuts it, or takes it through its loader.
        """
        known = {(each.name, each.box): value for each, value in self.expected.items()}
        sums = (sum(known.get((piece.name, piece.box), 0) for piece in bucket.pieces) for bucket in buckets)
        return [total % 2**64 for total in sums] == digests

    def differences(self) -> list[str]:
        """Returns the names of the tensors that the model does not hold as they were staged."""
        target, slices = self._target, list(self.expected)
        if orphans := target.orphans():
            return orphans
        places = [view.data.data_ptr() for views in target.views.values() for view in views]
        if (slices, places) != self._valid_for:
            self._read = self._digester([(each, target.views[each.name][each.view]) for each in slices])
            self._valid_for, self._uncovered = (slices, places), self._not_covered_by(slices)
        wrong = [each.name for each, value in self._read().items() if value != self.expected[each]]
        return list(dict.fromkeys([*wrong, *self._uncovered, *target.unloaded]))

    def _digester(self, holders: Sequence[tuple[ViewSlice, Shard]]) -> Callable[[], Digests]:
        slices = [each for each, _ in holders]
        digests = tensor_digester(
            [holder.cut(each.box) for each, holder in holders],
            [self._target.views[each.name][each.view].data.dtype for each in slices],
            [each.method for each in slices],
            [each.origin for each in slices],
        )
        return lambda: dict(zip(slices, digests(), strict=True))

    def _not_covered_by(self, slices: Iterable[ViewSlice]) -> list[str]:
        elements: Counter[tuple[str, int]] = Counter()
        for each in slices:
            elements[each.name, each.view] += each.box.numel
        views = self._target.views.items()
        return [name for name, some in views if any(elements[name, n] < view.box.numel for n, view in enumerate(some))]
