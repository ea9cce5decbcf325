"""Checks an image that a task, an environment or an agent gives, and loads it when the model is to see it.

A message's content is always text. It has an image's `mark` where the model sees that image, and the `ImageFile` goes
beside it, under its `name`. The name is a digest, so whatever compares or hashes messages tells their images apart.
"""

import base64
import binascii
import functools
import hashlib
import io
import math
import os
import stat
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
import PIL.ExifTags
import PIL.Image
import PIL.ImageOps

from pitstop.errors import InputError
from pitstop.images import NAME_DIGITS, Image, mark_of

MAX_BYTES = 20 << 20
MAX_PIXELS = 64_000_000
MAX_IMAGES = 256  # in one conversation
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow hands some others to outside programs
_LOSSLESS_PIXELS = 1 << 22  # a larger photograph that has to be changed stays a JPEG, which is many times smaller
_KEPT_LOADED = 16  # the episodes of a group then share an image's bytes, which pickle sends only once
# Under these keys, the formats of datasets, verl, TRL, OpenAI and Anthropic hold an image or a way to it.
SOURCE_KEYS = ("bytes", "image", "image_url", "url", "source", "path")

Size = tuple[int, int]  # width and height
ImageFiles = dict[str, "ImageFile"]  # by their names


class ImageFile:
    """Stands for an image. One from a data file holds only the place of its bytes, and reads them when asked."""

    ignored_keys: tuple[str, ...] = ()  # with which its data file asks for another size; the plan names them

    def __init__(self, data: bytes, where: str) -> None:
        """Raises InputError, which starts with `where`, unless the bytes are a whole image within the limits."""
        self.where, self.length, self.name = where, len(data), _name_of(data)
        self._source: bytes | tuple[str, int] = data  # or a path and an offset
        _check_length(len(data), where)
        with _opened(data, where) as opened:
            self.format: str = opened.format or ""
            turned = self.format in ("JPEG", "MPO", "WEBP") and _orientation(opened) > 4
            self.size: Size = (opened.height, opened.width) if turned else opened.size
            if self.format == "PNG":
                opened.verify()  # its checksums, which is much quicker than decoding it
            elif not (self.format == "JPEG" and data.endswith(b"\xff\xd9")):
                opened.load()

    @classmethod
    def of(cls, given: Any, where: str, folder: Path | None = None) -> "ImageFile":
        """Takes bytes, a data URL, an image of Pillow's, or a dict that holds one of these. Nothing is ever fetched.

        Only what a data file gives has a `folder`. It may also be a path, and its bytes do not stay in memory.
        """
        while isinstance(given, dict):
            if given.get("type") == "base64":  # Anthropic's
                given = f"data:;base64,{given.get('data')}"
            else:
                given = next(filter(None, map(given.get, SOURCE_KEYS)), None)
        if isinstance(given, ImageFile):
            return given
        if isinstance(given, PIL.Image.Image):
            given = _encoded(_upright_rgb(given), "PNG")
        if isinstance(given, str) and given.startswith("data:"):
            given = _from_data_url(given, where)
        if isinstance(given, bytes):
            file = cls(given, where)
            return file._at(*_spool(os.getpid()).keep(file.name, given)) if folder else file
        if not isinstance(given, str):
            raise InputError(f"{where} is {given!r:.60}, which is not an image's bytes, path or data URL")
        if not folder:
            raise InputError(f"{where} is {given!r:.60}, but no path or URL is opened; give a data URL in base64")
        if "://" in (path := given.removeprefix("file://")):
            raise InputError(f"{where} is {given!r:.60}, but nothing is fetched; download it, and give its path")
        path = str(folder.absolute() / path)
        where = f"{where} ({path:.300})"
        return cls(_read(path, 0, None, where), where)._at(path, 0)

    @property
    def mark(self) -> str:
        return mark_of(self.name)

    def read(self) -> bytes:
        """Returns the file's bytes."""
        if isinstance(self._source, bytes):
            return self._source
        if _name_of(data := _read(*self._source, self.length, self.where)) != self.name:
            raise InputError(f"{self.where} has changed since the run read it")
        return data

    def open(self) -> PIL.Image.Image:
        """Returns the image as a viewer shows it: upright, in RGB, and on white where it is transparent."""
        with _opened(self.read(), self.where) as opened:
            return _upright_rgb(opened)

    def data_url(self) -> str:
        """Returns the file as the APIs of OpenAI take it."""
        return f"data:image/{self.format.lower()};base64,{base64.b64encode(self.read()).decode()}"

    def thumbnail(self, edge: int) -> bytes:
        """Returns a JPEG that is at most `edge` pixels wide and high."""
        with _opened(self.read(), self.where) as opened:
            opened.draft(None, (edge, edge))  # a JPEG is then decoded at a smaller scale
            pixels = _upright_rgb(opened)
        pixels.thumbnail((edge, edge))
        return _encoded(pixels, "JPEG", quality=70)

    def for_model(self, max_pixels: int | None) -> tuple[Image, Size]:
        """Returns the image as engines and trainers get it, and its size."""
        return _loaded(self, max_pixels)

    def _at(self, path: str, offset: int) -> Self:
        self._source = path, offset
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ImageFile) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return self.mark


def scaled_size(size: Size, max_pixels: int | None) -> Size:
    """Returns the size to which an image is scaled down."""
    scale = math.sqrt((max_pixels or math.inf) / math.prod(size))
    return size if scale >= 1 else (max(1, int(size[0] * scale)), max(1, int(size[1] * scale)))


@functools.lru_cache(maxsize=_KEPT_LOADED)
def _loaded(file: ImageFile, max_pixels: int | None) -> tuple[Image, Size]:
    data = file.read()
    with _opened(data, file.where) as opened:
        opened.load()  # so that no engine gets a file that cannot be decoded
        is_plain = opened.mode == "RGB" and not opened.has_transparency_data and _orientation(opened) == 1
        if is_plain and file.format in ("PNG", "JPEG") and scaled_size(opened.size, max_pixels) == opened.size:
            return Image.of(data), opened.size
        pixels = _upright_rgb(opened)
    pixels = pixels.resize(size := scaled_size(pixels.size, max_pixels), PIL.Image.Resampling.BICUBIC)
    is_large_photo = file.format in ("JPEG", "MPO") and math.prod(size) > _LOSSLESS_PIXELS
    return Image.of(_encoded(pixels, "JPEG" if is_large_photo else "PNG")), size


@contextmanager
def _opened(data: bytes, where: str) -> Iterator[PIL.Image.Image]:
    """Reads an image's header, and refuses one with too many pixels before any is decoded."""
    limit = f"the limit is {MAX_PIXELS:,}"
    try:
        with warnings.catch_warnings(action="ignore", category=PIL.Image.DecompressionBombWarning):
            opened = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
        if opened.width * opened.height > MAX_PIXELS:
            raise InputError(f"{where} has {opened.width:,} x {opened.height:,} pixels, and {limit}; scale it down")
        yield opened
    except PIL.Image.DecompressionBombError:
        raise InputError(f"{where} has far too many pixels: {limit}; scale it down") from None
    except PIL.UnidentifiedImageError:
        raise InputError(f"{where} is not an image in one of the formats {', '.join(_FORMATS)}") from None
    except InputError:
        raise
    except Exception as error:  # each of Pillow's decoders raises what it likes
        raise InputError(f"{where} is damaged: {error!s:.200}") from None


def _orientation(opened: PIL.Image.Image) -> int:
    found = opened.getexif().get(PIL.ExifTags.Base.Orientation)
    return found if isinstance(found, int) else 1


def _upright_rgb(image: PIL.Image.Image) -> PIL.Image.Image:
    image = PIL.ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":  # it has more than 8 bits of grey, which `convert` would clip to white
        values = np.asarray(image, np.float32)
        white = 65535 if image.mode.startswith("I;16") else values.max() or 1
        image = PIL.Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info.clear()  # or its profile of colours would be saved with it
    return image


def _encoded(pixels: PIL.Image.Image, format: str, quality: int = 95) -> bytes:
    pixels.save(written := io.BytesIO(), format, quality=quality, compress_level=1)
    return written.getvalue()


def _name_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:NAME_DIGITS]


def _check_length(length: int, where: str) -> None:
    if length > MAX_BYTES:
        raise InputError(f"{where} has {length:,} bytes, and the limit is {MAX_BYTES:,}; scale it down")


def _from_data_url(url: str, where: str) -> bytes:
    header, _, text = url.partition(",")
    try:
        if header.endswith(";base64"):
            return base64.b64decode(text)
    except (binascii.Error, ValueError):
        pass
    raise InputError(f"{where} is not written as data:image/png;base64,... with valid base64")


def _read(path: str, offset: int, length: int | None, where: str) -> bytes:
    try:
        if not stat.S_ISREG((found := Path(path).stat()).st_mode):  # a pipe or a device might never end
            raise InputError(f"{where} is not a file")
        _check_length(length := length or found.st_size, where)
        with Path(path).open("rb") as file:
            file.seek(offset)
            return file.read(length)
    except (OSError, ValueError) as error:
        raise InputError(f"{where} cannot be read: {getattr(error, 'strerror', error)}") from None


class _Spool:
    """Keeps the images that are within data files in one temporary file, which goes when this process does."""

    def __init__(self) -> None:
        self._file: IO[bytes] = tempfile.TemporaryFile(prefix="pitstop-")  # noqa: SIM115
        self._offsets: dict[str, int] = {}

    def keep(self, name: str, data: bytes) -> tuple[str, int]:
        """Returns a path and an offset at which any process of the run finds these bytes."""
        if name not in self._offsets:
            try:
                offset = self._file.tell()
                self._file.write(data)
                self._file.flush()
            except OSError as error:
                where = tempfile.gettempdir()
                raise InputError(f"cannot keep the data's images in {where}: {error.strerror}; set TMPDIR") from None
            self._offsets[name] = offset
        return f"/proc/{os.getpid()}/fd/{self._file.fileno()}", self._offsets[name]


@functools.cache
def _spool(process: int) -> _Spool:
    """Returns a process's own spool. A fork must not write to its parent's."""
    return _Spool()
