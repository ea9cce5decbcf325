"""Decides where each process runs."""

import itertools
import os
import socket
from collections import Counter
from dataclasses import dataclass
from urllib.parse import urlsplit

from pitstop.config import Config
from pitstop.errors import InputError
from pitstop.refit.hosts import LOOPBACK, is_loopback

_OFFLOADED_TRAINER = 0.2  # of a replica's share, for its CUDA context and its snapshot


@dataclass(frozen=True)
class Placement:
    """Without GPUs the inner lists are empty."""

    ranks: list[list[int]]  # each trainer rank's GPU
    replicas: list[list[int]]  # the GPUs of each replica that Pitstop starts
    take_turns: bool = False  # the trainer is off the GPUs whenever the engines are on them

    @property
    def overlaps(self) -> bool:
        """Whether an engine is on one of the trainer's GPUs."""
        return bool(set(itertools.chain(*self.ranks)) & set(itertools.chain(*self.replicas)))

    def share(self, gpus: list[int]) -> float:
        """The part of those GPUs that one replica may use."""
        users: dict[int, float] = dict(Counter(itertools.chain(*self.replicas)))
        for gpu in itertools.chain(*self.ranks):
            users[gpu] = users.get(gpu, 0) + (_OFFLOADED_TRAINER if self.take_turns else 1)
        return 1 / max((users[gpu] for gpu in gpus), default=1)


def place(config: Config, gpus: int) -> Placement:
    """Gives each process its own GPUs while there are enough. After that, or if colocated, replicas share."""
    ranks, tp = config.trainer.ranks, config.engine.tp
    replicas = 0 if config.engine.urls else config.engine.replicas
    if config.device == "cpu":
        return Placement([[] for _ in range(ranks)], [[] for _ in range(replicas)])
    for key, wanted in (("trainer.ranks", ranks), ("engine.tp", tp if replicas else 0)):
        if wanted > gpus:
            raise InputError(
                f"{key} = {wanted} needs {wanted} GPUs, and {gpus} can be seen; lower it or set device=cpu"
            )
    firsts = [*range(ranks, gpus - tp + 1, tp), *range(0, min(ranks, gpus - tp + 1), tp)]
    if config.cluster.colocate:
        firsts = [*range(0, gpus - tp + 1, tp)]
    starts = [firsts[replica % len(firsts)] for replica in range(replicas)]
    take_turns = config.cluster.colocate and config.trainer.offload
    return Placement([[rank] for rank in range(ranks)], [[*range(start, start + tp)] for start in starts], take_turns)


def threads_for(processes: int) -> str:
    """Trainer and engines take turns, so each side divides all the cores among its own processes."""
    return os.environ.get("OMP_NUM_THREADS") or str(max(1, len(os.sched_getaffinity(0)) // processes))


def host_for(urls: list[str], key: str = "engine.urls") -> str:
    """The address at which the engines at `urls` reach this machine: loopback, unless one is on another host."""
    ours = LOOPBACK
    for url in urls:
        try:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError("write it as http://host:port")
            port = parts.port or 80
            if not is_loopback(parts.hostname):
                with socket.socket(type=socket.SOCK_DGRAM) as probe:  # only looks up the route; nothing is sent
                    probe.connect((parts.hostname, port))
                    if (local := probe.getsockname()[0]) != probe.getpeername()[0]:
                        ours = local
        except (ValueError, OSError) as error:
            raise InputError(f"{key} has {url!r}: {error}") from None
    return ours
