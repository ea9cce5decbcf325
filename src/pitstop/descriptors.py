"""Raises this process's limit on open files, and waits out a shortage so that no worker is blamed for it."""

import asyncio
import errno
import os
import resource
from collections.abc import Awaitable, Callable
from typing import TypeVar

from pitstop.errors import PitstopError

T = TypeVar("T")
_MOST = 1 << 20  # Linux's usual ceiling; a container's hard limit may be a thousand times that
_SHORTAGES = (errno.EMFILE, errno.ENFILE)
_TRIES, _PAUSE_S = 600, 0.1


def limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def raise_limit() -> None:
    """Raises the soft limit to the hard one. Processes that are started later inherit it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MOST)), hard))


def exhausted() -> bool:
    """Says whether this process is out of file descriptors right now."""
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        return error.errno in _SHORTAGES
    return False


async def retry_if_exhausted(call: Callable[[], Awaitable[T]]) -> T:
    """Repeats a call for up to a minute while it fails for lack of a descriptor."""
    for _ in range(_TRIES):
        try:
            return await call()
        except Exception as error:
            if not any(isinstance(each, OSError) and each.errno in _SHORTAGES for each in (error, error.__cause__)):
                raise
        await asyncio.sleep(_PAUSE_S)
    raise PitstopError(
        f"this process has too many open files to make a connection, with a limit of {limit():,}; raise the hard limit "
        "(ulimit -Hn), or look for a reward, tool or environment that leaves files open"
    )
