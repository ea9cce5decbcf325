"""Errors that are shown to the user as a message, without a traceback."""

from signal import Signals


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


class TerminatedError(PitstopError):
    """The run was asked to stop, and has saved what it could."""

    def __init__(self, signal: Signals) -> None:
        super().__init__(signal)
        self.signal = signal

    def __str__(self) -> str:
        return f"stopped by {self.signal.name}"


class LogprobGapError(PitstopError):
    """The engine samples from other weights than the trainer's."""
