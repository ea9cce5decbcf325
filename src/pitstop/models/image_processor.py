"""Turns images into a model's inputs, with the model's own processor."""

import functools
import io
from dataclasses import dataclass
from typing import Any

import PIL.Image

from pitstop.errors import InputError
from pitstop.models.huggingface import gist
from pitstop.models.same_model import config_of

_OF_TEXT = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


@dataclass(frozen=True, eq=False)
class Pixels:
    """Holds what a model takes for one image. Treat its tensors as read-only."""

    inputs: dict[str, Any]  # of the tower, such as `pixel_values`
    token: int  # the placeholder
    placeholders: int
    grid: tuple[int, ...] | None  # their frames, rows and columns, if the model gives them positions by those


@functools.lru_cache(maxsize=8)  # a group's samples come one after another
def pixels_of(model: str, data: bytes) -> Pixels:
    """Runs the processor of the model in a folder on the `data` of an image."""
    processor, processed = load_processor(model), _process(model, PIL.Image.open(io.BytesIO(data)), return_tensors="pt")
    inputs, grid = {name: tensor for name, tensor in processed.items() if name not in _OF_TEXT}, None
    if "image_grid_thw" in inputs:
        (frames, *sides), merged = inputs["image_grid_thw"][0].tolist(), processor.image_processor.merge_size
        grid = frames, *(side // merged for side in sides)
    token = _config_of(model).image_token_id  # Gemma 3's processor means another token by that name
    return Pixels(inputs, token, int(processed["input_ids"].eq(token).sum()), grid)


@functools.lru_cache(maxsize=4096)
def image_text(model: str, size: tuple[int, int]) -> str:
    """Returns the placeholders and marks that the processor writes for an image of this width and height."""
    quickly = {"do_rescale": False, "do_normalize": False, "resample": PIL.Image.Resampling.NEAREST}
    tokens = _process(model, PIL.Image.new("RGB", size), **quickly)["input_ids"][0]
    return load_processor(model).tokenizer.decode(tokens, clean_up_tokenization_spaces=False)


def placeholder_count(model: str, size: tuple[int, int]) -> int | None:
    """Returns how many placeholders an image of this size takes, if the processor can tell without any pixels."""
    count = getattr(load_processor(model), "_get_num_multimodal_tokens", None)  # transformers has it for vLLM
    return count(image_sizes=[size[::-1]])["num_image_tokens"][0] if count else None


def _process(model: str, pixels: PIL.Image.Image, **settings: Any) -> Any:
    processor = load_processor(model)
    text = [processor.image_token]
    return processor(images=[[pixels]], text=text, add_special_tokens=False, **settings)


@functools.cache
def load_processor(model: str) -> Any:
    """Returns the model's processor. It works with Pillow, so that every environment computes the same pixels."""
    import transformers

    try:
        own = transformers.PROCESSOR_MAPPING[type(_config_of(model))]
        parts = [part for part in own.get_attributes() if part != "video_processor"]  # which would need torchvision
        without_video: Any = type(own.__name__, (own,), {"get_attributes": classmethod(lambda _: parts)})
        processor = without_video.from_pretrained(model, trust_remote_code=False)
        processor.image_processor = transformers.AutoImageProcessor.from_pretrained(
            model, backend="pil", trust_remote_code=False
        )
    except Exception as error:
        raise InputError(f"the model {model} has no usable processor of images: {gist(error)}") from None
    return processor


_config_of = functools.cache(config_of)
