"""Chooses the factor on the loss that keeps gradients inside float16's narrow range.

The controller holds it and sends it with each call, so all ranks use the same.
"""

import math
from collections.abc import Mapping
from pathlib import Path

import msgspec

from pitstop.errors import WorkerError
from pitstop.messages import Role

FIRST, LOWEST, HIGHEST = 2.0**16, 2.0**-8, 2.0**24  # powers of two, by which multiplying and dividing are exact
BACKOFF = 4  # each overflow costs a pass over the update's samples, so the scale falls quickly
GROWTH_UPDATES = 200  # without an overflow, after which the scale doubles
_FILE = "trainer/loss_scales.json"


class LossScale(msgspec.Struct, frozen=True):
    """Holds one model's scale, and counts its updates since that changed."""

    value: float = FIRST
    updates: int = 0

    def lowered(self) -> "LossScale | None":
        """Returns the scale to try after an overflow, if there is a lower one."""
        return LossScale(max(self.value / BACKOFF, LOWEST)) if self.value > LOWEST else None

    def after(self, norm: float) -> "LossScale":
        """Returns the scale that follows an update. One without a gradient says nothing about the range."""
        if not 0 < norm < math.inf:
            return self
        if self.updates + 1 < GROWTH_UPDATES:
            return LossScale(self.value, self.updates + 1)
        return LossScale(min(2 * self.value, HIGHEST))


def write_scales(scales: Mapping[Role, LossScale], checkpoint: Path) -> None:
    (checkpoint / _FILE).write_bytes(msgspec.json.encode(scales))


def read_scales(checkpoint: Path) -> dict[Role, LossScale]:
    try:
        return msgspec.json.decode((checkpoint / _FILE).read_bytes(), type=dict[Role, LossScale])
    except (OSError, msgspec.DecodeError) as error:
        raise WorkerError(f"cannot restore {checkpoint}: {error}") from None
