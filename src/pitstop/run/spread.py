"""Decides where each process runs on a cluster. A rank has a GPU to itself or, without GPUs, a CPU."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from pitstop.config import Config
from pitstop.errors import InputError
from pitstop.protocols import Claim, Node
from pitstop.run.placement import Placement, Seat, servers_to_start


class _NoRoomError(Exception):
    pass


@dataclass
class _Room:
    on_gpus: bool
    taken: Counter[Node] = field(default_factory=Counter)

    def size(self, node: Node) -> int:
        return node.gpus if self.on_gpus else node.cpus

    def take(self, ranks: int, nodes: Sequence[Node]) -> Seat:
        """On the first of the nodes that has room."""
        for node in nodes:
            if (first := self.taken[node]) + ranks <= self.size(node):
                self.taken[node] += ranks
                return Seat(node, [*range(first, first + ranks)] * self.on_gpus, ranks)
        raise _NoRoomError

    def servers(self, count: int, tp: int, nodes: Sequence[Node]) -> list[list[Seat]]:
        """A replica spans nodes only if none could hold it, and then in as few equal parts as it can."""
        largest = max(map(self.size, nodes))
        part = max(ranks for ranks in range(1, tp + 1) if tp % ranks == 0 and ranks <= max(1, largest))
        return [[self.take(part, nodes) for _ in range(tp // part)] for _ in range(count)]


def spread(config: Config, nodes: Sequence[Node]) -> Placement:
    """Of the layouts that fit, one with the trainer on the fewest nodes, and then on the earliest in `nodes`."""
    layouts = []
    for first in nodes:
        try:
            layouts.append(_layout(config, [first, *(node for node in nodes if node != first)], nodes[0]))
        except _NoRoomError:
            continue
    if not layouts:
        raise InputError(_shortage(config, nodes))
    on_gpus = config.device == "cuda"
    return min(layouts, key=lambda each: (len({seat.node for seat in each.ranks}), on_gpus and len(each.claims)))


def _layout(config: Config, nodes: Sequence[Node], home: Node) -> Placement:
    on_gpus, colocate, (replicas, teachers) = config.device == "cuda", config.cluster.colocate, servers_to_start(config)
    room = _Room(on_gpus)
    # Tensor-parallel ranks talk the most, so they stay together as a replica's do.
    groups = room.servers(config.trainer.ranks // config.trainer.tp, config.trainer.tp, nodes)
    ranks = [Seat(s.node, s.gpus[i : i + 1]) for s in itertools.chain(*groups) for i in range(s.ranks)]
    trainers = room.taken.copy()
    if colocate:
        room.taken.clear()
    # GPUs are packed, so that weights cross fewer links. Processes on CPUs are kept apart, as each can fill a node.
    nodes = sorted(nodes, key=lambda node: (node in trainers) != (on_gpus or colocate))
    engines = room.servers(replicas, config.engine.tp, nodes)
    room.taken |= trainers
    scorers = room.servers(teachers, config.teacher.tp, nodes)
    claims = tuple(Claim(node.address, min(n, node.cpus), n * on_gpus) for node, n in room.taken.items())
    remote = any(node != home for node in room.taken)
    return Placement(ranks, engines, scorers, on_gpus and colocate and config.trainer.offload, claims, remote)


def _shortage(config: Config, nodes: Sequence[Node]) -> str:
    room, (replicas, teachers) = _Room(config.device == "cuda"), servers_to_start(config)
    unit = "GPU" if room.on_gpus else "CPU"
    trainer, engines, scorers = config.trainer.ranks, replicas * config.engine.tp, teachers * config.teacher.tp
    colocated, free = max(trainer, engines) + scorers, sum(map(room.size, nodes))
    needed = colocated if config.cluster.colocate else trainer + engines + scorers
    uses = {"the trainer": trainer, "the engines" + ", on the same" * config.cluster.colocate: engines}
    uses["the teacher"] = scorers
    lack = f"{needed - free} missing" if needed > free else "enough, but the ranks of one tp group need theirs together"
    each = (
        f"{node.address} has {room.size(node)}" + f" and {node.busy_gpus} in use" * (room.on_gpus * node.busy_gpus > 0)
        for node in nodes
    )
    return (
        f"the run needs {needed} {unit}{'s' * (needed != 1)} "
        f"({'; '.join(f'{count} for {use}' for use, count in uses.items() if count)}), "
        f"and the cluster has {free} free: {lack}. {', '.join(each)}. Add nodes, or lower the ranks, replicas or tp"
        + ", or set cluster.colocate = true"
        * (colocated <= free < needed)
    )
