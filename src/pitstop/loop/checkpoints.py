"""A run's checkpoints: written in the background, named only once they are whole, and verified before use."""

import asyncio
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Self

from pitstop.errors import UnreachableError
from pitstop.loop.manifest import DAMAGE, Position, checkpoints_of, describe, folder_of, position_of, sync, verify
from pitstop.protocols import Trainer
from pitstop.report.folder import RunFolder
from pitstop.rpc import cancel


def newest_whole(run: Path, say: Callable[[str], None]) -> Position:
    """Damaged checkpoints are set aside, and never deleted."""
    for partial in run.glob("checkpoints/*.partial"):
        shutil.rmtree(partial, ignore_errors=True)
    for folder in reversed(checkpoints_of(run)):
        try:
            verify(folder)
            return position_of(folder)
        except DAMAGE as error:
            aside = folder.with_suffix(f".damaged-{len(list(folder.parent.glob('*.damaged-*'))) + 1}")
            folder.rename(aside)
            before = checkpoints_of(run)[-1].name if checkpoints_of(run) else "the start"
            say(f"checkpoint {folder.name} is damaged ({error}); it is now {aside.name}. Falling back to {before}.")
    return Position()


class Checkpoints:
    """One is written at a time. Failing to write one does not end the run."""

    def __init__(self, folder: RunFolder, trainer: Trainer, keep: int, say: Callable[[str], None]) -> None:
        self._folder, self._trainer, self._keep, self._say = folder, trainer, keep, say
        self._taken: Position | None = None
        self._writing: asyncio.Task[None] | None = None
        self._needs_trainer = False  # the one that is being written

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._writing:
            await cancel(self._writing)

    async def restore(self, position: Position) -> None:
        if position.step:
            await self._trainer.restore(folder_of(self._folder.path, position.step))

    async def take(self, position: Position) -> None:
        """Returns once the trainer has a copy of its state, and may go on."""
        await self.written()
        if not self.has(position):
            await self._trainer.checkpoint(self._partial(position))
            self._taken = position

    def seal(self) -> None:
        """Call it once the step's rows are in the run's files. The checkpoint gets its name when it is whole."""
        if self._taken:
            self._writing, self._taken = asyncio.create_task(self._write(self._taken)), None
            self._needs_trainer = True

    async def written(self) -> None:
        if self._writing:
            await asyncio.shield(self._writing)  # a step that is cut short must not take the write with it

    async def salvage(self) -> None:
        """For a trainer that is lost: finishes a write if it had done its part. A call to it might never end."""
        if not self._needs_trainer:
            await self.written()

    def has(self, position: Position) -> bool:
        return folder_of(self._folder.path, position.step).exists()

    def _partial(self, position: Position) -> Path:
        return folder_of(self._folder.path, position.step).with_suffix(".partial")

    async def _write(self, position: Position) -> None:
        partial = self._partial(position)
        try:
            await self._trainer.checkpointed()
            self._needs_trainer = False
            self._folder.tokenizer.save_pretrained(partial / "model")
            await asyncio.to_thread(describe, partial, position)
            self._folder.flush()
        except UnreachableError:
            raise
        except Exception as error:  # the tokenizer's are of no particular type
            self._say(f"the checkpoint of step {position.step} could not be written, and the run goes on: {error}")
            await asyncio.to_thread(shutil.rmtree, partial, ignore_errors=True)
            return
        partial.rename(partial.with_suffix(""))
        sync(partial.parent)
        for old in checkpoints_of(self._folder.path)[: -self._keep]:
            # Renamed first, so that half of one is never a checkpoint.
            await asyncio.to_thread(shutil.rmtree, old.rename(old.with_suffix(".old.partial")), ignore_errors=True)
