"""Runs the user's code in other processes, since only a process can be stopped whatever it is doing.

Rollout workers, rewards and plain tools all run this way. The processes are forks, so they cost no imports and a
closure needs no pickling. A `Nursery` makes and ends them, a `Link` carries the calls, and a `ForkPool` decides how
many there are.
"""

from pitstop.tasks.forks.imports import PinnedImports
from pitstop.tasks.forks.link import Died, Link, Method
from pitstop.tasks.forks.nursery import UNLIMITED_S, Fork, Nursery, awaited
from pitstop.tasks.forks.pool import ForkPool, SharedFork, loaded_model, started

__all__ = [
    "UNLIMITED_S",
    "Died",
    "Fork",
    "ForkPool",
    "Link",
    "Method",
    "Nursery",
    "PinnedImports",
    "SharedFork",
    "awaited",
    "loaded_model",
    "started",
]
