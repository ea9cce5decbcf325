"""Lets a request to `/v1/completions` carry images, with its tokens as they are and the trainer's own pixels.

vLLM's routes for images either tokenise the prompt again, or lack what Pitstop gets from this one.
"""

import functools
import io
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import PIL.Image
import torch

from pitstop.engines.common.images import NO_TOWER, checked_pixels
from pitstop.engines.vllm.adapter import IMAGES_KEY
from pitstop.errors import InputError
from pitstop.images import Image
from pitstop.models.image_processor import Pixels

# Pixels come normalised. They also pass by the sender's half of the processor's cache, which must mirror the other.
FLAGS = ["--no-mm-device-do-normalize", "--mm-processor-cache-gb=0", '--limit-mm-per-prompt={"video": 0}']


def take_images() -> None:
    """Extends the API server in this process."""
    from vllm.renderers.online_renderer import OnlineRenderer

    OnlineRenderer.render_completion = functools.partialmethod(_render, OnlineRenderer.render_completion)


def keep_pixels() -> None:
    """Has the scheduler in this process send its workers even the images that the prefix cache covers.

    Model Runner V1 is sent a request only once, and would crash when a refit makes it compute that prefix after all.
    """
    from vllm.v1.core.sched import output

    output.strip_covered_mm_data = lambda features, *_, **__: features


def clear_deepstack(model: Any) -> None:
    """Zeroes what Qwen3-VL adds to its first layers' outputs for text. It lies in memory that a release gives up."""
    for rows in getattr(model, "deepstack_input_embeds", ()):
        rows.zero_()


async def _render(renderer: Any, render: Callable[..., Any], request: Any, **options: Any) -> Any:
    prompts = await render(renderer, request, **options)
    if not (isinstance(prompts, list) and (given := request.model_extra.get(IMAGES_KEY))):
        return prompts
    model, processor = renderer.model_config, renderer.renderer.mm_processor
    try:
        if processor is None:
            raise InputError(NO_TOWER)
        images, contexts = msgspec.convert(given, list[Image]), [np.array(each["prompt_token_ids"]) for each in prompts]
        pixels = await checked_pixels(model.model, contexts, images)
    except (InputError, msgspec.ValidationError) as error:
        return renderer.create_error_response(str(error))
    items = [_item(processor, image, each, model.dtype) for image, each in zip(images, pixels, strict=True)]
    return [_with_images(tokens, images, items, request.cache_salt) for tokens in contexts]


def _item(processor: Any, image: Image, pixels: Pixels, dtype: torch.dtype) -> Any:
    """Does what vLLM does with a processor's outputs, which differs from one family to the next."""
    from transformers import BatchFeature
    from vllm.multimodal.inputs import MultiModalKwargsItems

    inputs = BatchFeature({name: tensor.clone() for name, tensor in pixels.inputs.items()}).to(dtype)
    inputs = processor._postprocess_hf_mm_data({"images": [PIL.Image.open(io.BytesIO(image.data))]}, {}, inputs)
    return MultiModalKwargsItems.from_hf_inputs(inputs, processor._get_mm_fields_config(inputs, {}))["image"][0]


def _with_images(tokens: np.ndarray, images: list[Image], items: list[Any], salt: str | None) -> Any:
    """Returns the engine's input. The digests are its keys to both the prefix cache and the encoder's."""
    from vllm.inputs import mm_input
    from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange

    places = []
    for image in images:
        is_placeholder = torch.from_numpy(tokens[image.start : image.stop] == tokens[image.start])
        places.append(
            PlaceholderRange(image.start, len(is_placeholder), None if is_placeholder.all() else is_placeholder)
        )
    return mm_input(
        prompt_token_ids=tokens.tolist(),
        mm_kwargs=MultiModalKwargsItems({"image": items}),
        mm_hashes={"image": [image.digest for image in images]},
        mm_placeholders={"image": places},
        cache_salt=salt,
    )
