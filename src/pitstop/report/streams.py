"""Keeps a run going when nobody reads its output any more, as after `| head` or a lost terminal."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast


@contextmanager
def forgiving_streams() -> Iterator[None]:
    """Drops what cannot be written to stdout and stderr, whether Pitstop prints it or the user's functions do."""
    with open(os.devnull, "w") as nowhere:  # noqa: PTH123
        out, err = (cast(TextIO, _Forgiving(stream or nowhere, nowhere)) for stream in (sys.stdout, sys.stderr))
        with redirect_stdout(out), redirect_stderr(err):
            try:
                yield
            finally:
                out.flush()
                err.flush()


class _Forgiving:
    """Wraps a stream, and ignores its failures to write."""

    def __init__(self, stream: TextIO, nowhere: TextIO) -> None:
        self._stream, self._nowhere = stream, nowhere

    def write(self, text: str) -> int:
        with self._forgiven():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._forgiven():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextmanager
    def _forgiven(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # The reader has gone for good. What is buffered, and what others write there, must not fail either.
            if error.errno in (errno.EPIPE, errno.EIO):
                with suppress(OSError, ValueError):
                    os.dup2(self._nowhere.fileno(), self._stream.fileno())
