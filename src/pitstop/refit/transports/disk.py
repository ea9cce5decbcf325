"""Moves bytes through a file system that both sides see.

Every version is stored whole, and the newest one's deltas beside it.
"""

import os
import secrets
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from pitstop.refit import archive
from pitstop.refit.errors import RefitError
from pitstop.refit.ops import memory
from pitstop.refit.transports import Reader, Region, Settings, Transport
from pitstop.refit.transports.mapping import MappingReader


class _DiskRegion(Region):
    """Holds host memory that is written to a file when it is sealed or flushed. Its handle is that file's path."""

    def __init__(self, nbytes: int, disk: "Disk") -> None:
        self.data = memory.zeros(nbytes, torch.device("cpu"))
        self.handle = b""
        self._disk = disk
        self._scratch: Path | None = None

    def seal(self, manifest: Callable[[], archive.Manifest]) -> None:
        self.handle = os.fsencode(self._disk.store(self, manifest()))

    def flush(self, nbytes: int) -> None:
        self.close()
        self._scratch = self._disk.folder / f"deltas-{secrets.token_hex(8)}"
        try:
            archive.write_bytes(self._scratch, self.data[:nbytes])
        except OSError as error:
            raise RefitError(f"cannot write {self._scratch}: {error}") from error
        self.handle = os.fsencode(self._scratch)

    def close(self) -> None:
        self._disk.in_use.pop(self, None)
        if self._scratch:
            self._scratch.unlink(missing_ok=True)


class Disk(Transport):
    """Stores versions in a folder, and removes old ones."""

    in_host_memory = True
    stores = True
    streams = False
    relays = False

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._folder = Path(settings.folder).absolute() if settings.folder else None
        self._stored: dict[Path, int] = {}  # this rank's files, oldest first, and their versions
        self.in_use: dict[Region, Path] = {}  # those that may be leased

    @property
    def folder(self) -> Path:
        self._folder = self._folder or Path(tempfile.mkdtemp(prefix="pitstop-"))
        return self._folder

    def allocate(self, nbytes: int, device: torch.device) -> Region:
        return _DiskRegion(nbytes, self)

    def reader(self, device: torch.device) -> Reader:
        return MappingReader(lambda handle: archive.map_file(Path(os.fsdecode(handle))))

    def store(self, region: Region, manifest: archive.Manifest) -> Path:
        folder = self.folder / f"version-{manifest.version:06}"
        if manifest.version not in self._stored.values() and archive.manifest_path(folder, manifest.rank).exists():
            raise RefitError(f"{folder} holds the weights of another publisher; choose another folder")
        try:
            path = archive.write(folder, region.data, manifest)
        except OSError as error:
            raise RefitError(f"cannot write version {manifest.version} to {folder}: {error}") from error
        self._stored[path], self.in_use[region] = manifest.version, path
        self._retire(manifest.rank)
        return path

    def close(self) -> None:
        if self._folder and not self.settings.folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _retire(self, rank: int) -> None:
        """Removes this rank's files but those of the newest versions and those in use."""
        latest = {version: path for path, version in self._stored.items()}
        kept = {*list(latest.values())[-self.settings.keep :], *self.in_use.values()}
        for path in [path for path in self._stored if path not in kept]:
            if path == latest[self._stored.pop(path)]:
                archive.manifest_path(path.parent, rank).unlink(missing_ok=True)
            path.unlink(missing_ok=True)
            with suppress(OSError):  # the last rank to leave it takes the folder away
                path.parent.rmdir()
