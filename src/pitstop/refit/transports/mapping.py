"""The reader of transports that map a region instead of copying it."""

from collections.abc import Callable, Sequence, Set

import torch

from pitstop.refit.errors import RefitError
from pitstop.refit.transports import Deadline, Read, Reader


class MappingReader(Reader):
    """`open_region` gives a region's bytes, which stay mapped for as long as any view of them lives."""

    shared = True

    def __init__(self, open_region: Callable[[bytes], torch.Tensor]) -> None:
        self._open_region = open_region
        self._mapped: dict[bytes, torch.Tensor] = {}

    def fetch(self, reads: Sequence[Read], live: Set[bytes], deadline: Deadline) -> list[list[torch.Tensor]]:
        self._mapped = {handle: data for handle, data in self._mapped.items() if handle in live}
        return [self._spans(read) for read in reads]

    def _spans(self, read: Read) -> list[torch.Tensor]:
        try:
            if read.handle not in self._mapped:
                self._mapped[read.handle] = self._open_region(read.handle)
            return [self._mapped[read.handle].narrow(0, *span) for span in read.spans]
        except (OSError, RuntimeError, IndexError, RefitError) as error:
            raise RefitError(f"cannot map the snapshot of {read.peer}: {error}") from error

    def close(self) -> None:
        self._mapped.clear()
