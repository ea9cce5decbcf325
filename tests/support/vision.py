"""Contexts with images, and their logprobs in plain transformers."""

import io
from unittest import mock

import numpy as np
import PIL.Image
import torch

from pitstop.images import Image
from pitstop.models.image_processor import load_processor, pixels_of
from pitstop.trajectory import TokenSpan, Trajectory
from tests.support.pictures import encoded


def picture(seed, size=(96, 64)):
    """Has patches of random colours. Those of one size have the same tokens."""
    patches = PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8))
    return Image.of(encoded(patches.resize(size, PIL.Image.Resampling.BILINEAR)))


def context_of(folder, *pieces):
    """Returns the tokens and the placed images of pieces, each of which is a list of tokens or a picture."""
    processor, tokens, images = load_processor(folder), [], []
    for piece in pieces:
        if isinstance(piece, Image):
            own = _processed(processor, [piece])["input_ids"][0].numpy()
            places = len(tokens) + np.flatnonzero(own == pixels_of(folder, piece.data).token)
            images.append(piece.at(int(places[0]), int(places[-1]) + 1))
            piece = own.tolist()
        tokens += piece
    return np.array(tokens, np.int32), images


def trajectories_in(folder):
    """Returns a group of two, the first again with another image, several turns, a sampled placeholder, and text."""
    one, other, tall = picture(1), picture(2), picture(3, (64, 160))
    by_turns = [
        [[[5, 6], one, [7]], [10, 11, 12]],
        [[[5, 6], one, [7]], [10, 13]],
        [[[5, 6], other, [7]], [10, 11, 12]],
        [[[5, 6], one, [7]], [10, 11], [[8], tall, [9], one, [7]], [14, 15]],
        [[tall, [7]], [16, pixels_of(folder, one.data).token, 17]],
        [[[5, 6, 7]], [10, 11]],
    ]
    trajectories = []
    for turns in by_turns:
        pieces, spans = [], []
        for given, sampled in zip(turns[::2], turns[1::2], strict=True):
            pieces += [*given, sampled]
            tokens, images = context_of(folder, *pieces)
            spans.append(TokenSpan(len(tokens) - len(sampled), len(tokens), 0))
        trajectories.append(Trajectory(tokens, spans, np.zeros(0), images=images))
    return trajectories


def plain_logprobs(model, folder, tokens, images, temperature=1.0):
    """Returns those of all tokens but the first, from one forward pass on what the processor makes of all the images.

    Transformers takes every placeholder for part of an image, even a sampled one. So it is told of another id.
    """
    processor, tokens = load_processor(folder), torch.tensor(np.array(tokens), dtype=torch.long)
    is_image, unused = torch.zeros_like(tokens).bool(), min(set(range(256)) - set(tokens.tolist()))
    for image in images:
        is_image[image.start : image.stop] = tokens[image.start : image.stop] == model.config.image_token_id
    inputs = dict(_processed(processor, images)) if images else {}
    inputs |= {name: is_image[None].long() for name in inputs if name.endswith("token_type_ids")}
    inputs |= {"input_ids": tokens.masked_fill(is_image, unused)[None], "attention_mask": torch.ones_like(tokens)[None]}
    inputs = {
        name: each.to(model.device, model.dtype if each.is_floating_point() else None) for name, each in inputs.items()
    }
    placeholder, model.config.image_token_id = model.config.image_token_id, unused
    with mock.patch.object(model.model, "image_token_id", unused, create=True):
        logits = model(**inputs, use_cache=False).logits[0, :-1].float()
    model.config.image_token_id, model.model.rope_deltas = placeholder, None
    return (logits / temperature).log_softmax(-1).gather(-1, tokens[1:, None].to(model.device))[:, 0]


def _processed(processor, images):
    opened = [PIL.Image.open(io.BytesIO(image.data)) for image in images]
    text = processor.image_token * len(images)
    return processor(images=[opened], text=[text], add_special_tokens=False, return_tensors="pt")
