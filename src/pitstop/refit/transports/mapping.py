"""Reads regions that can be mapped into the receiver's memory, which spares a copy."""

from collections.abc import Callable, Iterable, Sequence, Set

import torch

from pitstop.refit.errors import RefitError
from pitstop.refit.transports import Deadline, Read, Reader, Region


class MappingReader(Reader):
    """Maps regions with `open_region`. Their bytes stay mapped for as long as any view of them lives."""

    def __init__(self, open_region: Callable[[bytes], torch.Tensor]) -> None:
        self._open_region = open_region
        self._mapped: dict[bytes, torch.Tensor] = {}

    def map(self, peer: str, handle: bytes, spans: Iterable[tuple[int, int]], live: Set[bytes]) -> list[torch.Tensor]:
        """Returns views of the region itself, one for each offset and length."""
        self._mapped = {known: data for known, data in self._mapped.items() if known in live}
        try:
            if handle not in self._mapped:
                self._mapped[handle] = self._open_region(handle)
            return [self._mapped[handle].narrow(0, *span) for span in spans]
        except (OSError, RuntimeError, IndexError, RefitError) as error:
            raise RefitError(f"cannot map the snapshot of {peer}: {error}") from error

    def copy(self, reads: Sequence[Read], into: Region, live: Set[bytes], deadline: Deadline) -> None:
        for read in reads:
            views = self.map(read.peer, read.handle, [(span.source, span.nbytes) for span in read.spans], live)
            for span, view in zip(read.spans, views, strict=True):
                into.data.narrow(0, span.target, span.nbytes).copy_(view)

    def close(self) -> None:
        self._mapped.clear()
