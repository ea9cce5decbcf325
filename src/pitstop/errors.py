"""Errors that are shown to the user as a message, without a traceback."""

from signal import Signals
from typing import Any


class PitstopError(Exception):
    """Says what happened, where, and what to try."""


class InputError(PitstopError):
    """The config, the data or the model is wrong."""


class RewardError(PitstopError):
    """A reward function could not be loaded, raised, or did not return a number."""


class WorkerError(PitstopError):
    """A trainer rank or an engine replica failed, or did not answer in time."""


class UnreachableError(WorkerError):
    """A worker has died, cannot be reached, or is stuck. Any other WorkerError is its own answer."""


class NoRouteError(WorkerError):
    """A server answered, but lacks the route: it is another engine, or another version."""


class ServersError(WorkerError):
    """Some servers could not be refitted. `failures` says why and `refitted` describes the others, both by URL."""

    def __init__(self, summary: str, failures: dict[str, str], refitted: dict[str, Any]) -> None:
        super().__init__(summary, failures, refitted)
        self.failures, self.refitted = failures, refitted

    def __str__(self) -> str:
        return "\n".join([f"{self.args[0]}:", *self.failures.values()])


class TerminatedError(PitstopError):
    """The run was asked to stop, and has saved what it could."""

    def __init__(self, signal: Signals) -> None:
        super().__init__(signal)
        self.signal = signal

    def __str__(self) -> str:
        return f"stopped by {self.signal.name}"


class LogprobGapError(PitstopError):
    """The engine samples from other weights than the trainer's."""
