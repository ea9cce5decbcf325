"""Where a reader that copies puts the spans of its reads."""

from collections.abc import Sequence

from pitstop.refit.buckets import aligned
from pitstop.refit.transports import Read


def landing_spans(reads: Sequence[Read]) -> tuple[list[list[tuple[int, int]]], int]:
    """For each span of each read, its offset and length in one buffer; and that buffer's size."""
    size = 0
    landing: list[list[tuple[int, int]]] = [[] for _ in reads]
    for read, spans in zip(reads, landing, strict=True):
        for _, nbytes in read.spans:
            spans.append((size, nbytes))
            size += aligned(nbytes)
    return landing, size
