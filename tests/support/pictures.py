"""Small image files, and the tokens that a model's own processor gives a conversation that shows them."""

import base64
import io

import numpy as np
import PIL.Image

from pitstop.models.image_processor import load_processor


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def picture(seed=0, size=(96, 64), format="PNG"):
    """Returns a file of noise. Those of one size take the same tokens."""
    noise = np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8)
    return encoded(PIL.Image.fromarray(noise), format)


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def processed(model, messages, ask=True):
    """Takes pairs of a role and its parts, which are texts and files, and returns the processor's tokens."""
    chat = [
        {
            "role": role,
            "content": [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts],
        }
        for role, parts in messages
    ]
    images = [PIL.Image.open(io.BytesIO(part)) for _, parts in messages for part in parts if isinstance(part, bytes)]
    text = model.tokenizer.apply_chat_template(chat, add_generation_prompt=ask, tokenize=False)
    return list(load_processor(model.name)(images=[images], text=[text], add_special_tokens=False)["input_ids"][0])


def assert_shows(model, tokens, images, files):
    """Checks that the images are these files, and that each lies on a whole run of placeholders."""
    assert [image.data for image in images] == list(files)
    is_placeholder = np.append(np.asarray(tokens) == model.image_token, False)
    for image in images:
        edges = [image.start - 1, image.start, image.stop - 1, image.stop]
        assert is_placeholder[edges].tolist() == [False, True, True, False]
