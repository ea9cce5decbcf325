"""A worker tells its launcher where it listens, and why it fails.

It appends lines of JSON to a file that the launcher names in its environment. Nothing else writes there, as its
libraries and its other processes do to its log.
"""

import logging
import os
import re
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec

FILE_VARIABLE = "PITSTOP_ANNOUNCEMENTS"
LISTENING = "pitstop worker listening at "


class Announced(msgspec.Struct, frozen=True, omit_defaults=True):
    """Holds one line of the file, or the first URL and the first failure of all its lines."""

    url: str | None = None
    failure: str | None = None


def announce(host: str, port: int) -> None:
    """Tells the launcher which port the OS gave this worker."""
    url = f"http://{host}:{port}"
    print(LISTENING + url, flush=True)  # for people who read the log
    _append(Announced(url=url))


def announce_when_listening(host: str, port: int) -> None:
    """Announces a server that is not ours, and that opens its port only when it is ready. Returns at once."""

    def watch() -> None:
        while True:  # the launcher holds the deadline
            with socket.socket() as probe:
                if probe.connect_ex((host, port)) == 0:
                    return announce(host, port)
            time.sleep(0.1)

    threading.Thread(target=watch, daemon=True).start()


def announce_failure(cause: BaseException | str) -> None:
    """Tells the launcher that this worker cannot go on. Any of its processes may, and the first one is believed."""
    with suppress(OSError):  # the launcher then learns of it from the worker's exit
        if isinstance(cause, BaseException):
            traceback.print_exception(cause)  # now, because the launcher may end this process before it can log it
            cause = _summary(cause)
        _append(Announced(failure=cause))


@contextmanager
def announcing_failure() -> Iterator[None]:
    """Announces an exception as it passes, so that the launcher need not wait for an exit that may hang."""
    try:
        yield
    except Exception as error:
        announce_failure(error)
        sys.exit(1)


def announce_logged_failures(logger: str, pattern: str) -> None:
    """Announces the errors that a library catches and logs, if their text and traceback begin with `pattern`."""

    def notice(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR:
            with suppress(TypeError, ValueError):  # its arguments do not fit its format, which logging reports itself
                text = logging.Formatter().format(record)
                if re.match(pattern, text, re.DOTALL):
                    announce_failure(sys.exception() or text)
        return True

    if FILE_VARIABLE in os.environ:
        logging.getLogger(logger).addFilter(notice)  # a handler would be removed when the library sets up its logging


def read_announcements(content: bytes) -> Announced:
    """Returns the first URL and the first failure in the file's whole lines."""
    lines = []
    for line in content.split(b"\n")[:-1]:
        with suppress(msgspec.DecodeError):  # a full disk cut it short
            lines.append(msgspec.json.decode(line, type=Announced))
    return Announced(
        url=next((line.url for line in lines if line.url), None),
        failure=next((line.failure for line in lines if line.failure), None),
    )


def _append(announced: Announced) -> None:
    if path := os.environ.get(FILE_VARIABLE):
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
        with os.fdopen(descriptor, "ab", buffering=0) as file:  # one write, which another process's cannot split
            file.write(msgspec.json.encode(announced) + b"\n")


def _summary(error: BaseException) -> str:
    """Gives the exception and those that it was raised from, the earliest first, each with where it was raised."""
    parts = []
    link: traceback.TracebackException | None = traceback.TracebackException.from_exception(error)
    while link:
        link.__notes__ = []  # vLLM puts the whole traceback there
        place = [f"  in {frame.name} ({frame.filename}:{frame.lineno})" for frame in link.stack[-1:]]
        parts.append("\n".join(["".join(link.format_exception_only()).strip()[:2000], *place]))
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    return "\nwhich led to ".join(reversed(parts)).encode(errors="replace").decode()
