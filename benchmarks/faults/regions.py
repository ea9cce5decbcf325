"""The transports that keep versions in memory, made to say where, so that the harness can flip a byte there."""

import os
import weakref
from pathlib import Path

from pitstop.refit.transports import collective, nixl, shm


class _Exposed:
    """Leaves a file that names each region's process, address and size, for as long as the region lives."""

    def allocate(self, nbytes, device):
        region = super().allocate(nbytes, device)
        note = Path(os.environ["CHAOS_SCRATCH"], "regions", f"{os.getpid()}-{region.data.data_ptr()}-{nbytes}")
        note.touch()
        weakref.finalize(region, note.unlink, missing_ok=True)
        return region


class Shm(_Exposed, shm.Shm):
    """Is the shm transport, with its regions exposed."""


class Nixl(_Exposed, nixl.Nixl):
    """Is the nixl transport, with its regions exposed."""


class Collective(_Exposed, collective.Collective):
    """Is the collective transport, with its regions exposed."""
