"""Manages the memory into which a receiver's transport copies."""

import logging

import torch

from pitstop.refit.errors import RefitError
from pitstop.refit.ops import driver
from pitstop.refit.transports import Region, Transport

log = logging.getLogger("pitstop.refit")


class RecvBuffer:
    """Holds a region that grows on demand. It belongs to the transport, so other receivers can read it in turn.

    If its bytes are bound for a GPU, as `destination` says, it pins a region that is in host memory.
    """

    def __init__(self, transport: Transport, destination: torch.device) -> None:
        self._transport, self.destination = transport, destination
        self._region: Region | None = None
        self.device = torch.device("cpu")

    @property
    def region(self) -> Region:
        if self._region is None:
            raise RefitError("its buffer has been freed")
        return self._region

    @property
    def nbytes(self) -> int:
        return len(self._region.data) if self._region else 0

    def reserve(self, nbytes: int, device: torch.device) -> None:
        """Makes room for `nbytes` on `device`. The contents are lost if the buffer has to grow or change device."""
        if self._region is None or self.nbytes < nbytes or device != self.device:
            self.close()
            self._region, self.device = self._allocate(max(nbytes, 16), device), device

    def move(self) -> None:
        """Moves the contents to new memory, because a read that has failed may still write to the old."""
        old, new = self.region, self._allocate(self.nbytes, self.device)
        new.data.copy_(old.data)
        if new.data.is_cuda:
            torch.cuda.current_stream(new.data.device).synchronize()
        self._region = new
        old.close()

    def close(self) -> None:
        region, self._region = self._region, None
        if region:
            region.close()

    def _allocate(self, nbytes: int, device: torch.device) -> Region:
        try:
            region = self._transport.allocate(nbytes, device)
        except (torch.OutOfMemoryError, OSError) as error:
            raise RefitError(f"no room for a copy of {nbytes / 1e9:.2f} GB on {device}: {error}") from error
        if region.data.is_cpu and self.destination.type == "cuda" and not region.data.is_pinned():  # UCX pins its own
            try:
                driver.pin(region.data, self.destination.index)
            except RefitError as error:
                log.warning("commits will be slower, because %.2f GB could not be pinned: %s", nbytes / 1e9, error)
        return region
