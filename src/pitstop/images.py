"""Defines an image in a context. It travels as its file's bytes, and whoever runs the model makes pixels of them."""

import hashlib
import re
from collections.abc import Sequence
from typing import Self

import msgspec
import numpy as np

NAME_DIGITS = 32
IMAGE_MARK = re.compile(rf"<image:([0-9a-f]{{{NAME_DIGITS}}})>")  # see `mark_of`


class Image(msgspec.Struct, frozen=True):
    """Holds an image, and says that the model reads it in place of the placeholders in `tokens[start:stop]`.

    The first and last of those tokens are placeholders. Others between them may be text, such as the marks between
    tiles. A placeholder outside every image is a token like any other: a policy may have sampled it.
    """

    data: bytes  # an upright RGB image as PNG or JPEG, so that any decoder gives the same pixels
    digest: str  # the SHA-256 of `data`
    start: int = 0
    stop: int = 0

    @classmethod
    def of(cls, data: bytes) -> Self:
        """Returns an image that has no place yet."""
        return cls(data, hashlib.sha256(data).hexdigest())

    def at(self, start: int, stop: int) -> Self:
        return type(self)(self.data, self.digest, start, stop)

    @property
    def key(self) -> int:
        """Returns 62 bits of the digest as a number that no token has: it is negative in 64 bits, and in its low 32."""
        return int(self.digest[:16], 16) | 1 << 31 | -(1 << 63)

    def __repr__(self) -> str:
        return f"Image({self.digest[:12]}, {len(self.data):,} bytes, tokens {self.start}:{self.stop})"


def images_key(images: Sequence[Image]) -> tuple[tuple[str, int], ...]:
    """Returns what tells apart contexts with the same tokens. Every key under which work is shared includes it."""
    return tuple((image.digest, image.start) for image in images)


def keyed(tokens: np.ndarray, images: Sequence[Image]) -> np.ndarray:
    """Returns the tokens with each image's key for its placeholders, so that a common prefix has the same images."""
    keys = tokens.astype(np.int64) if images else tokens
    for image in images:
        span = keys[image.start : image.stop]
        span[span == span[0]] = image.key
    return keys


def images_before(images: Sequence[Image], length: int) -> list[Image]:
    """Returns the images of a context's first tokens."""
    return [image for image in images if image.start < length]


def check_places(images: Sequence[Image], length: int) -> None:
    """Raises ValueError unless the images lie in order within so many tokens."""
    first = 0
    for image in images:
        if not first <= image.start < image.stop <= length:
            raise ValueError(f"{image} has no tokens, or does not lie between tokens {first} and {length}")
        first = image.stop


def mark_of(name: str) -> str:
    """Returns what stands for an image in the text of a message. `name` is a digest of its file."""
    return f"<image:{name}>"
