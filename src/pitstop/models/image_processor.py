"""Turns images into a model's inputs, with the model's own processor."""

import functools
import io
from typing import Any

import PIL.Image

from pitstop.errors import InputError
from pitstop.images import Image
from pitstop.models.huggingface import gist

_OF_TEXT = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


def image_inputs(model: str, image: Image) -> dict[str, Any]:
    """Returns the tensors that the model in a folder takes for one image, such as `pixel_values`."""
    processed = _process(model, PIL.Image.open(io.BytesIO(image.data)))
    return {name: tensor for name, tensor in processed.items() if name not in _OF_TEXT}


@functools.lru_cache(maxsize=4096)
def image_text(model: str, size: tuple[int, int]) -> str:
    """Returns the placeholders and marks that the processor writes for an image of this width and height."""
    tokens = _process(model, PIL.Image.new("RGB", size))["input_ids"][0]
    return load_processor(model).tokenizer.decode(tokens, clean_up_tokenization_spaces=False)


def _process(model: str, pixels: PIL.Image.Image) -> Any:
    processor = load_processor(model)
    return processor(images=[[pixels]], text=[processor.image_token], add_special_tokens=False, return_tensors="pt")


@functools.cache
def load_processor(model: str) -> Any:
    """Returns the model's processor. It works with Pillow, so that every environment computes the same pixels."""
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(model, trust_remote_code=False)
        own = transformers.PROCESSOR_MAPPING[type(config)]
        parts = [part for part in own.get_attributes() if part != "video_processor"]  # which would need torchvision
        without_video: Any = type(own.__name__, (own,), {"get_attributes": classmethod(lambda _: parts)})
        processor = without_video.from_pretrained(model, trust_remote_code=False)
        processor.image_processor = transformers.AutoImageProcessor.from_pretrained(
            model, backend="pil", trust_remote_code=False
        )
    except Exception as error:
        raise InputError(f"the model {model} has no usable processor of images: {gist(error)}") from None
    return processor
