"""Has the first rank of someone else's trainer call the servers, and gives all its ranks the same outcome."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from pitstop.errors import InputError, WorkerError
from pitstop.models.tensors import check_finite
from pitstop.refit import Publisher, RefitError, TornError
from pitstop.refit.publisher.ranks import await_note, published_peaks, tell_ranks

T = TypeVar("T")
_ERRORS = {kind.__name__: kind for kind in (InputError, WorkerError, TornError, RefitError)}
_MOST_WAITS = 16  # the first rank's work is no more waits than this, each with its own deadline


def on_first_rank(publisher: Publisher, subject: str, work: Callable[[], T], result: Any, timeout_s: float) -> T:
    """Runs `work` on the first rank. Any other that calls this waits, and then returns or raises as the first did.

    `result` is the type of what `work` returns.
    """
    if publisher.rank:
        note = await_note(publisher.address, publisher.server.inbox, subject, _MOST_WAITS * timeout_s)
        kind, value = msgspec.msgpack.decode(note)
        if kind:
            raise _ERRORS[kind](value)
        return msgspec.convert(value, result)

    def tell(kind: str | None, value: Any) -> None:
        with suppress(RefitError):  # a rank that does not wait for the outcome may have closed its publisher
            tell_ranks(publisher.address, subject, msgspec.msgpack.encode([kind, value]), timeout_s)

    try:
        outcome = work()
    except BaseException as error:
        kind = next((name for name, known in _ERRORS.items() if isinstance(error, known)), None)
        tell(kind or WorkerError.__name__, str(error) if kind else f"rank 0 failed with {error!r}")
        raise
    tell(None, outcome)
    return outcome


def checked_peaks(publisher: Publisher, version: int, timeout_s: float) -> dict[str, float]:
    """Returns the largest magnitude in each published tensor. Raises InputError for a NaN or an infinity."""
    peaks = published_peaks(publisher.address, version, timeout_s)
    check_finite(peaks)
    return peaks
