"""Watches a trainer's ranks, which live and die together, and counts their restarts."""

import asyncio
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import NoReturn, TypeVar

from pitstop.concurrency import cancel, first
from pitstop.errors import UnreachableError, WorkerError
from pitstop.fleet.monitor import HEALTHY_STEPS, watch_pings
from pitstop.fleet.pool import FAULTS, GRACE_S
from pitstop.protocols import Process, Trainer

T = TypeVar("T")


class TrainerLostError(WorkerError):
    """A rank died or was stuck, and all have been stopped."""


@dataclass
class Restarts:
    """Counts the trainer's restarts, and starts again from 0 after HEALTHY_STEPS steps without one.

    Steps that are taken again do not count, or a fault that returns at the same step would be retried for ever.
    """

    most: int
    used: int = 0
    _furthest: int = 0

    def take(self, step: int) -> bool:
        """Tells whether a trainer that was lost after `step` may start again."""
        if step >= self._furthest + HEALTHY_STEPS:
            self.used = 0
        self.used, self._furthest = self.used + 1, max(self._furthest, step)
        return self.used <= self.most


@dataclass(frozen=True)
class TrainerGroup:
    """Pairs a trainer's client with its ranks' processes."""

    trainer: Trainer
    process: Process  # all ranks
    patience_s: float

    async def watching(self, work: Awaitable[T]) -> T:
        """Awaits `work`. If a rank dies or is stuck meanwhile, it stops all ranks and raises TrainerLostError.

        An UnreachableError of `work` must be about the trainer.
        """
        death = asyncio.create_task(self.process.failure())
        silence = asyncio.create_task(watch_pings("the trainer", self.trainer.ping, self.patience_s))
        try:
            return await first([work, asyncio.shield(death), asyncio.shield(silence)])
        except FAULTS as error:
            await asyncio.wait([death], timeout=2 * GRACE_S)
            cause = death.exception() if death.done() else await self._loss_behind(error, silence)
            if cause is None:
                raise
            death.cancel()
            await self.process.stop()
            raise TrainerLostError(str(cause)) from None
        finally:
            await cancel(death, silence)

    async def _loss_behind(self, error: Exception, silence: Awaitable[NoReturn]) -> Exception | None:
        """Finds out whether an error comes of a stuck rank, for which another may give up waiting before we do."""
        if isinstance(error, UnreachableError):
            return error
        try:
            await first([silence, self.trainer.ping()])
        except FAULTS as answer:
            return answer if isinstance(answer, UnreachableError) else None
        return None
