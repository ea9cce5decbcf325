"""Lets a publisher's first rank speak to its other ranks, when a trainer refits servers without a controller.

It uses the publisher's own connections and no collective. A rank that waited in one of NCCL's would hold up its GPU,
from which receivers are still reading.
"""

import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from pitstop.refit.errors import RefitError
from pitstop.refit.net import messages
from pitstop.refit.net.channel import Address, Deadline, M
from pitstop.refit.ops.peaks import highest

_LOOK_EVERY_S = 1.0
_MOST_NOTES = 16  # a rank need not take its notes


class Inbox:
    """Holds the notes that the first rank has sent to this one."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._notes: deque[messages.Note] = deque(maxlen=_MOST_NOTES)

    def put(self, note: messages.Note) -> None:
        with self._changed:
            self._notes.append(note)
            self._changed.notify_all()

    def take(self, subject: str, wait_s: float) -> bytes | None:
        """Returns the oldest note on that subject, or None if none comes in time."""

        def oldest() -> messages.Note | None:
            return next((note for note in self._notes if note.subject == subject), None)

        with self._changed:
            if (note := self._changed.wait_for(oldest, wait_s)) is None:
                return None
            self._notes.remove(note)
            return note.body


def tell_ranks(address: str, subject: str, body: bytes, timeout_s: float) -> None:
    """Leaves a note in the inbox of every rank but the first. One that has gone keeps it from no other."""
    _ask_ranks(address, 1, messages.Note(subject, body), messages.Done, Deadline(timeout_s))


def await_note(address: str, inbox: Inbox, subject: str, timeout_s: float) -> bytes:
    """Waits for the first rank's note, and gives up at once if that rank has gone."""
    deadline = Deadline(timeout_s)
    while (body := inbox.take(subject, _LOOK_EVERY_S)) is None:
        try:
            if not deadline.left:
                raise RefitError(f"rank 0 did not finish its part of {subject} within {timeout_s:g} s")
            Address.decode(address).dial(0, deadline).close()
        except RefitError:
            if (body := inbox.take(subject, 0)) is None:  # it may have left just after its note
                raise
            break
    return body


def published_peaks(address: str, version: int, timeout_s: float) -> dict[str, float]:
    """Waits until every rank has published `version`, and returns the largest magnitude in each of its tensors."""
    request = messages.GetPeaks(version, timeout_s)
    replies = _ask_ranks(address, 0, request, messages.Peaks, Deadline(timeout_s + 2))
    return highest(entry for reply in replies for entry in reply.peaks.items())


def _ask_ranks(
    address: str, first: int, request: messages.ControlMessage, expected: type[M], deadline: Deadline
) -> list[M]:
    publisher = Address.decode(address)

    def ask(rank: int) -> M:
        with closing(publisher.dial(rank, deadline)) as channel:
            return channel.call(request, expected, deadline)

    with ThreadPoolExecutor(64) as pool:
        replies = [pool.submit(ask, rank) for rank in range(first, len(publisher.endpoints))]
    return [reply.result() for reply in replies]
