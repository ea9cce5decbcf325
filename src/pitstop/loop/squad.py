"""A trainer with its ranks' processes, which live and die together."""

import asyncio
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import TypeVar

from pitstop.errors import UnreachableError, WorkerError
from pitstop.loop.fleet import FAULTS, GRACE_S
from pitstop.loop.health import stuck
from pitstop.protocols import Process, Trainer
from pitstop.rpc import cancel, first

T = TypeVar("T")


class TrainerLostError(WorkerError):
    """A rank died or was stuck, and all have been stopped."""


@dataclass(frozen=True)
class Squad:
    trainer: Trainer
    process: Process  # all ranks
    patience_s: float

    async def watching(self, work: Awaitable[T]) -> T:
        """An UnreachableError of `work` must be about the trainer."""
        death = asyncio.create_task(self.process.failure())
        try:
            return await first([work, asyncio.shield(death), stuck("the trainer", self.trainer.ping, self.patience_s)])
        except FAULTS as error:
            await asyncio.wait([death], timeout=2 * GRACE_S)
            if not (death.done() or isinstance(error, UnreachableError)):
                raise
            cause = death.exception() if death.done() else error
            death.cancel()
            await self.process.stop()
            raise TrainerLostError(str(cause)) from None
        finally:
            await cancel(death)
