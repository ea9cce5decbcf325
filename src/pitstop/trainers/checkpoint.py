"""Does one rank's part in writing a checkpoint in the background, and in restoring one."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Protocol, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from pitstop.errors import WorkerError
from pitstop.messages import Role
from pitstop.refit.errors import listing
from pitstop.refit.layout.boxes import Box
from pitstop.refit.layout.shards import Shard
from pitstop.refit.model.inventory import Inventory
from pitstop.trainers.store import read_state, stored_shapes, write_state

log = logging.getLogger(__name__)
T = TypeVar("T")
Export = Callable[[Path, dist.ProcessGroup], None]
_RANDOM = "random/"


class Stateful(Protocol):
    """Defines what checkpoints need of a learner. The learner is not offloaded during these calls."""

    def state(self) -> Inventory:
        """Returns views of the master weights that train, and of their optimizer state, which starts at zero.

        Names and whole shapes are the same for every layout. Ranks that hold the same elements list the same boxes.
        """

    def restored(self) -> None:
        """Recomputes whatever follows from those views, once they have been filled. It is a collective."""

    def export(self) -> Export:
        """Copies the policy to host memory, as a collective, and returns what writes that copy as `save` would.

        All ranks call the result while training goes on, with a gloo group that nothing else is using.
        """


class Checkpointer:
    """Copies the learners' state to host memory and writes it on a thread, or restores it.

    Creating it, `start` and `restore` are collectives.
    """

    def __init__(
        self,
        learners: Mapping[Role, Stateful],
        device: torch.device,
        timeout_s: float,
        patience_s: float | None = None,
    ) -> None:
        """`patience_s` limits how long `start` waits for the other ranks to call it."""
        self._patience = timedelta(seconds=patience_s or timeout_s)
        self._learners = {role: learner for role, learner in learners.items() if role != "reference"}
        self._device = device
        self._group = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout_s))
        self._thread = ThreadPoolExecutor(1)
        self.writing: Future[str | None] = self._thread.submit(lambda: None)  # gives what went wrong, on any rank

    def start(self, folder: Path) -> None:
        """Starts a checkpoint, and returns once the state has been copied. `writing` then gives the outcome."""
        self.writing.exception()  # waits, so that there is never more than one copy
        try:  # or the collectives below would pair with those that such a rank waits in
            dist.barrier(self._group, async_op=True).wait(self._patience)
        except RuntimeError:
            raise WorkerError("a rank is still inside an earlier call, as after another rank's failure") from None
        state = functools.partial(write_state, copied_to_host(self._state(self._random())), folder / "trainer")
        model = functools.partial(self._learners["policy"].export(), folder / "model")
        self.writing = self._thread.submit(self._write, [state, model])

    def restore(self, folder: Path) -> None:
        self.writing.exception()
        try:
            self._read(folder / "trainer")
        except WorkerError as error:
            raise WorkerError(f"cannot restore {folder}: {error}") from None
        for learner in self._learners.values():
            learner.restored()

    def _write(self, parts: Sequence[Callable[[dist.ProcessGroup], None]]) -> str | None:
        try:
            for part in parts:
                self._on_every_rank(functools.partial(part, self._group))
        except (WorkerError, RuntimeError) as error:  # gloo's, for a peer that has gone
            return str(error)  # the error itself would keep the copy alive
        return None

    def _read(self, folder: Path) -> None:
        stored = self._on_every_rank(lambda: stored_shapes(folder))
        # A rank that the writers did not have, or on another kind of device, keeps the state that the seed gave it.
        random = {name: state for name, state in self._random().items() if stored.get(name) == state.shape}
        state = self._state(random)
        wanted = {name: shape for shapes in self._gathered(state.shapes) for name, shape in shapes.items()}
        spare = getattr(self._learners["policy"], "spare", ())
        stored = {name: shape for name, shape in stored.items() if name.rpartition("/")[2] not in spare}
        if differing := sorted({name for name, _ in wanted.items() ^ stored.items() if not name.startswith(_RANDOM)}):
            raise WorkerError(
                f"it was written for another model, algorithm, LoRA or trainer.backend; {listing(differing)} differ"
            )
        self._on_every_rank(lambda: read_state(state, folder, self._group))
        for name, generator in self._generators().items():
            if name in random:
                generator.set_state(random[name])

    def _state(self, random: Mapping[str, torch.Tensor]) -> Inventory:
        found = Inventory()
        for role, learner in self._learners.items():
            state = learner.state()
            found.shards += [shard._replace(name=f"{role}/{shard.name}") for shard in state.shards]
            found.shapes |= {f"{role}/{name}": shape for name, shape in state.shapes.items()}
        found.shards += [Shard(name, Box.whole(data.shape), data) for name, data in random.items()]
        found.shapes |= {name: tuple(data.shape) for name, data in random.items()}
        return found

    def _random(self) -> dict[str, torch.Tensor]:
        return {name: generator.get_state() for name, generator in self._generators().items()}

    def _generators(self) -> dict[str, torch.Generator]:
        generators = [torch.default_generator]
        if self._device.type == "cuda":
            generators.append(torch.cuda.default_generators[self._device.index])
        return {f"{_RANDOM}{generator.device.type}/{self._group.rank()}": generator for generator in generators}

    def _on_every_rank(self, action: Callable[[], T]) -> T:
        """Runs `action`. If it fails on one rank it raises on all, so that none goes on to wait for the others."""
        problem = None
        try:
            result = action()
        except CheckpointException as error:  # it is not an Exception
            rank, (cause, _) = min(error.failures.items())
            problem = f"rank {rank}: {cause}"
            log.error("%s", error)
        except Exception as error:
            problem = f"rank {self._group.rank()}: {error}"
            log.exception("a checkpoint failed")
        if problem := next(filter(None, self._gathered(problem)), None):
            raise WorkerError(problem)
        return result

    def _gathered(self, mine: T) -> list[T]:
        everyone = [mine] * self._group.size()
        dist.all_gather_object(everyone, mine, self._group)
        return everyone


def copied_to_host(inventory: Inventory) -> Inventory:
    shards = [shard._replace(data=shard.data.detach().to("cpu", copy=True)) for shard in inventory.shards]
    return dataclasses.replace(inventory, shards=shards)
