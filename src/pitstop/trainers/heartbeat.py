"""Shows that a trainer's ranks still reach each other.

A collective over a broken link waits until `trainer.timeout_s`, while every rank may still hear the controller.
"""

import asyncio
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist

_BEATS_IN_PATIENCE = 20


class Heartbeat:
    """Runs a small all-reduce at short intervals, in a group of its own. Creating it is a collective."""

    def __init__(self, patience_s: float, timeout_s: float) -> None:
        self._interval_s, self._beats = min(1.0, patience_s / _BEATS_IN_PATIENCE), 0
        self._group = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout_s))
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    async def next_beat(self) -> None:
        """Waits for the next all-reduce to finish. If none does, the caller times out."""
        beats = self._beats
        while self._beats == beats:
            await asyncio.sleep(self._interval_s / 2)

    def _beat(self) -> None:
        while True:
            dist.all_reduce(torch.zeros(1), group=self._group)
            self._beats += 1
            time.sleep(self._interval_s)
