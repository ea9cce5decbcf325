"""Where each process runs, and how that is decided on one machine."""

import itertools
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pitstop.config import Config
from pitstop.errors import InputError
from pitstop.protocols import Claim, Node
from pitstop.refit.hosts import LOOPBACK

_OFFLOADED_TRAINER = 0.2  # of a replica's share, for its CUDA context and its snapshot
_OF_AN_EVEN_SHARE = 0.7  # what a replica takes where it shares a GPU; a trainer needs more than a replica does


@dataclass(frozen=True)
class Seat:
    """Where one command runs."""

    node: Node
    gpus: list[int]  # none on a CPU
    ranks: int = 1


@dataclass(frozen=True)
class Placement:
    ranks: list[Seat]  # of the trainer
    replicas: list[list[Seat]]  # for each that Pitstop starts, a seat on every node that it spans
    teachers: list[list[Seat]]  # likewise
    take_turns: bool = False  # the trainer is off the GPUs whenever the engines are on them
    claims: tuple[Claim, ...] = ()  # on a cluster
    remote: bool = False  # some of them are not on the controller's node

    @property
    def servers(self) -> list[Seat]:
        return list(itertools.chain(*self.replicas, *self.teachers))

    @property
    def overlaps(self) -> bool:
        """Whether an engine is on one of the trainer's GPUs."""
        return bool(set(_gpus(self.ranks)) & set(_gpus(itertools.chain(*self.replicas))))

    def share(self, seat: Seat) -> float:
        """Returns the part of each GPU's memory that a replica may use, which is 1 if it has them to itself."""
        servers, trainers = Counter(_gpus(self.servers)), Counter(_gpus(self.ranks))
        weight = _OFFLOADED_TRAINER if self.take_turns else 1
        users = max((servers[gpu] + weight * trainers[gpu] for gpu in _gpus([seat])), default=1)
        return _OF_AN_EVEN_SHARE / users if users > 1 else 1


def this_machine(gpus: int = 0) -> Node:
    return Node(LOOPBACK, len(os.sched_getaffinity(0)), gpus)


def servers_to_start(config: Config) -> tuple[int, int]:
    """Replicas of the engine, and of the teacher."""
    teachers = 0 if config.teacher.urls or not config.teacher.model else config.teacher.replicas
    return 0 if config.engine.urls else config.engine.replicas, teachers


def place(config: Config, gpus: int) -> Placement:
    """Gives each process its own GPUs while there are enough. After that, or if colocated, replicas share."""
    ranks, tp, (replicas, teachers) = config.trainer.ranks, config.engine.tp, servers_to_start(config)
    node, on_gpus = this_machine(gpus), config.device == "cuda"
    wants = {"trainer.ranks": ranks, "engine.tp": replicas and tp, "teacher.tp": teachers and config.teacher.tp}
    for key, wanted in wants.items():
        if on_gpus and wanted > gpus:
            raise InputError(
                f"{key} = {wanted} needs {wanted} GPUs, and {gpus} can be seen; lower it or set device=cpu"
            )

    def seats(count: int, size: int, start: int) -> list[Seat]:
        return [Seat(node, each, size) for each in (_runs(count, size, start, gpus) if on_gpus else [[]] * count)]

    engines = seats(replicas, tp, 0 if config.cluster.colocate else ranks)
    scorers = seats(teachers, config.teacher.tp, max([ranks - 1, *(gpu for _, gpu in _gpus(engines))]) + 1)
    take_turns = on_gpus and config.cluster.colocate and config.trainer.offload
    return Placement(seats(ranks, 1, 0), [[seat] for seat in engines], [[seat] for seat in scorers], take_turns)


def threads_for(seat: Seat, working: Sequence[Seat]) -> str:
    """For each of its ranks, while all those seats work at the same time."""
    ranks = sum(other.ranks for other in working if other.node == seat.node)
    return os.environ.get("OMP_NUM_THREADS") or str(max(1, seat.node.cpus // ranks))


def _gpus(seats: Iterable[Seat]) -> list[tuple[Node, int]]:
    return [(seat.node, gpu) for seat in seats for gpu in seat.gpus]


def _runs(count: int, size: int, start: int, gpus: int) -> list[list[int]]:
    """Runs of `size` GPUs from `start` on, and then from the first again."""
    firsts = [*range(start, gpus - size + 1, size), *range(0, min(start, gpus - size + 1), size)]
    return [[*range(first, first + size)] for first in itertools.islice(itertools.cycle(firsts), count)]
