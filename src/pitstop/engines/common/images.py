"""Turns a request's images into pixels in an engine's server, as the trainer does, and not as that engine would."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL.Image import DecompressionBombError

from pitstop.errors import InputError
from pitstop.images import Image, check_places
from pitstop.models.image_processor import Pixels, pixels_of

NO_TOWER = "this server reads no images; start it with `pitstop serve --images`"
_thread = ThreadPoolExecutor(1)  # a processor's tokenizer takes one call at a time


async def checked_pixels(model: str, contexts: Sequence[np.ndarray], images: Sequence[Image]) -> list[Pixels]:
    """Returns each image's pixels. Raises InputError unless each context has its placeholders."""
    try:
        check_places(images, min(map(len, contexts)))
        found = [await asyncio.wrap_future(_thread.submit(pixels_of, model, image.data)) for image in images]
    except (ValueError, OSError, DecompressionBombError) as error:
        raise InputError(f"a request has a bad image: {error}") from None
    for tokens in contexts:
        for image, pixels in zip(images, found, strict=True):
            is_placeholder = tokens[image.start : image.stop] == pixels.token
            if is_placeholder.sum() != pixels.placeholders or not is_placeholder[[0, -1]].all():
                raise InputError(f"{image} must run from the first to the last of {pixels.placeholders} placeholders")
    return found
