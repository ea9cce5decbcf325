"""Gives a run's processes the same code, though they start at different times and its files may be edited between."""

import fcntl
import io
import marshal
import os
import sysconfig
import tempfile
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from types import CodeType


class PinnedImports:
    """Keeps each module's code as the first fork imported it, in a file with no name that all later forks inherit.

    Make it before the nursery. It leaves out the standard library and installed packages.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        # Forks append, and so need no lock, which a stopped one would keep.
        fcntl.fcntl(self._file, fcntl.F_SETFL, os.O_APPEND)
        self._installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
        self._code: dict[str, CodeType] = {}  # by path, as far as this process has read the file
        self._read = 0

    def install(self) -> None:
        """Makes this process import through it. A nursery calls this, and its forks inherit it."""
        from_disk = SourceFileLoader.get_code

        def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            path = str(loader.path)
            if path.startswith(self._installed):
                return from_disk(loader, name)
            if path not in self._pinned():
                self._file.write(marshal.dumps((path, from_disk(loader, name))))
            return self._pinned()[path]

        SourceFileLoader.get_code = get_code  # type: ignore[assignment, method-assign]

    def _pinned(self) -> dict[str, CodeType]:
        """Reads what forks have added since. Where two imported a module at once, the first entry counts."""
        start, descriptor = self._read, self._file.fileno()
        added = io.BytesIO(os.pread(descriptor, os.fstat(descriptor).st_size - start, start))
        with suppress(EOFError):  # at the end, or in an entry that is still being written
            while True:
                self._code.setdefault(*marshal.load(added))
                self._read = start + added.tell()
        return self._code
