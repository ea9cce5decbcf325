"""Moves weights from a trainer's ranks into an engine's ranks, which others call weight sync.

This package is the checkpoint engine. It can be used without the rest of Pitstop.
"""

from pitstop.refit.archive import load_published
from pitstop.refit.errors import RefitError, TornError
from pitstop.refit.publisher import Publisher
from pitstop.refit.receiver import Receiver, Report

__all__ = ["Publisher", "Receiver", "RefitError", "Report", "TornError", "load_published"]
