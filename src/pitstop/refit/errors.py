"""Defines the ways in which a refit fails."""

from collections.abc import Iterable


class RefitError(Exception):
    """A refit failed. Unless it is a `TornError`, the receiver's weights are as they were."""


class TornError(RefitError):
    """A commit failed after it began to write. The weights must not be used until a later commit succeeds."""


class RefusedError(RefitError):
    """The peer answered, and said no."""


def listing(names: Iterable[str], most: int = 8) -> str:
    """Joins tensor names for an error message, and cuts the list short when there are many."""
    unique = list(dict.fromkeys(names))
    rest = f" and {len(unique) - most} more" if len(unique) > most else ""
    return ", ".join(unique[:most]) + rest
