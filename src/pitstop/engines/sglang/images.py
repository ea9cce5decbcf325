"""Lets a request to `/generate` carry images, with its tokens as they are and the trainer's own pixels.

Given a file, SGLang would decode the prompt and tokenise it again.
"""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import torch

from pitstop.engines.common.images import NO_TOWER, checked_pixels
from pitstop.engines.sglang.adapter import IMAGE_SCHEME
from pitstop.errors import InputError
from pitstop.images import Image, keyed
from pitstop.models.image_processor import Pixels
from pitstop.models.vision import position_shifts


async def with_our_images(tokenise: Callable[..., Any], manager: Any, request: Any) -> Any:
    """Prepares a request whose `image_data` are Pitstop's, in the HTTP server's process. A ValueError becomes a 400."""
    given = request.image_data
    if not (given and isinstance(given, list) and isinstance(given[0], str) and given[0].startswith(IMAGE_SCHEME)):
        return await tokenise(manager, request)
    if manager.mm_processor is None or manager.model_config.is_lm_only:
        raise ValueError(NO_TOWER)
    tokens = np.array(request.input_ids or [], np.int64)
    try:
        images = [msgspec.json.decode(str(each).removeprefix(IMAGE_SCHEME), type=Image) for each in given]
        pixels = await checked_pixels(manager.model_config.model_path, [tokens], images)
    except (InputError, msgspec.DecodeError) as error:
        raise ValueError(str(error)) from None
    inputs = _inputs(tokens, images, pixels)
    manager.mm_processor.finalize_cache_identities(inputs)
    manager._validate_one_request(request, inputs.input_ids, is_multimodal=True, token_type_ids=None)
    return manager._create_tokenized_object(request, None, inputs.input_ids, None, inputs, None)


def _inputs(tokens: np.ndarray, images: list[Image], pixels: list[Pixels]) -> Any:
    """Returns what SGLang's processor would. The digests are its keys to both the prefix cache and the encoder's."""
    from sglang.srt.managers.req_types import Modality, MultimodalDataItem, MultimodalProcessorOutput

    items = []
    for image, each in zip(images, pixels, strict=True):
        inputs, places = dict(each.inputs), [(image.start, image.stop - 1)]
        feature = inputs.pop("pixel_values")
        item = MultimodalDataItem(modality=Modality.IMAGE, offsets=places, feature=feature, model_specific_data=inputs)
        item.set_identity(bytes.fromhex(image.digest))
        items.append(item)
    by_key = {image.key: each for image, each in zip(images, pixels, strict=True)}
    shifts = torch.from_numpy(position_shifts(np.append(keyed(tokens, images), 0), by_key)).T
    return MultimodalProcessorOutput(
        mm_items=items,
        input_ids=tokens.tolist(),
        padded_input_ids=MultimodalProcessorOutput.build_padded_input_ids(tokens.tolist(), items),
        im_token_id=pixels[0].token,
        mrope_positions=(torch.arange(len(tokens)) + shifts[:, :-1]).contiguous(),
        mrope_position_delta=shifts[:1, -1:].clone(),
    )
