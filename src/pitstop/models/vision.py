"""Runs a transformers model on tokens with images, in the same way for the trainer and the built-in engine.

Tokens come as `images.keyed` gives them, with a negative key in place of each placeholder. A model's own `forward` is
not given the pixels: it would take a sampled placeholder for a part of an image, encode an image again for each row,
and count positions along a row that holds several sequences.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pitstop.models.image_processor import Pixels
from pitstop.refit.model.huggingface import beside_text


class VisionFamily(NamedTuple):
    """Says how a decoder treats an image's tokens differently from text."""

    mrope: bool = False  # each has three positions, for its frame, row and column
    bidirectional: bool = False  # each attends to all of its image


FAMILIES = {
    **dict.fromkeys(["qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"], VisionFamily(mrope=True)),
    "gemma3": VisionFamily(bidirectional=True),
    "idefics3": VisionFamily(),
}


def tower_parameters(model: Any) -> list[str]:
    """Names the parameters of any tower and projector that a model has."""
    keys = beside_text(model)
    return [name for name, _ in model.named_parameters() if name in keys]


def position_shifts(tokens: np.ndarray, pixels: Mapping[int, Pixels]) -> np.ndarray:
    """Returns what M-RoPE adds to each token's index to make its three positions, as [tokens, 3].

    An image takes only as many positions as its longer side has tokens, so the text after it is shifted back.
    """
    shifts = np.zeros((len(tokens), 3), np.int64)
    for key, places in _occurrences(tokens, pixels):
        if grid := pixels[key].grid:
            shifts[places] += np.indices(grid).reshape(3, -1).T - np.arange(len(places))[:, None]
            shifts[places[-1] + 1 :] += max(grid) - len(places)
    return shifts


def _occurrences(tokens: np.ndarray, pixels: Mapping[int, Pixels]) -> list[tuple[int, np.ndarray]]:
    """Lists each image's key, with the places of its placeholders, as often as the tokens show it."""
    keys = np.unique(tokens[tokens < 0]).tolist()
    return [(key, each) for key in keys for each in np.flatnonzero(tokens == key).reshape(-1, pixels[key].placeholders)]


class Vision:
    """Encodes images with a wrapper's tower, and gives the result to its decoder."""

    def __init__(self, model: Any) -> None:
        self._model, self._decoder = model.base_model, model.get_decoder()
        self.family = FAMILIES[model.config.model_type]

    def encode(self, pixels: Pixels) -> Tensor:
        """Returns an image's features as [placeholders, levels, hidden size].

        The first level takes the place of the embeddings. Qwen3-VL adds each further one to a layer's output.
        """
        like = self._decoder.get_input_embeddings().weight
        inputs = {
            name: tensor.to(like.device, like.dtype if tensor.is_floating_point() else tensor.dtype)
            for name, tensor in pixels.inputs.items()
        }
        outputs = self._model.get_image_features(**inputs, return_dict=True)
        levels = [outputs.pooler_output, *(outputs.get("deepstack_features") or ())]
        return torch.stack([level[0] if isinstance(level, Sequence) else level for level in levels], -2).flatten(0, -3)

    def joined(
        self, encoded: Mapping[int, Tensor], sequences: Sequence[np.ndarray], pixels: Mapping[int, Pixels]
    ) -> tuple[Tensor, list[np.ndarray]]:
        """Returns the images' features end to end, and for each sequence its marks, as [tokens, 4].

        A token's marks are its row in those features, if its image is among the `encoded`, and its position shifts.
        """
        firsts = dict(zip(encoded, np.cumsum([0, *map(len, encoded.values())]), strict=False))
        marks = []
        for tokens in sequences:
            rows = np.zeros(len(tokens), np.int64)
            for key, places in _occurrences(tokens, pixels):
                rows[places] = firsts.get(key, 0) + np.arange(len(places))
            marks.append(np.column_stack([rows, position_shifts(tokens, pixels)]))
        like = self._decoder.get_input_embeddings().weight
        return torch.cat(list(encoded.values())) if encoded else like.new_zeros(0, 1, like.shape[1]), marks

    def run(
        self,
        model: Callable[..., Any],  # the wrapper, with or without its head
        features: Tensor,
        marks: Tensor,  # [rows, tokens, 4]
        input_ids: Tensor,
        position_ids: Tensor,
        **arguments: Any,
    ) -> Any:
        """Calls the model, whose decoder gets the features wherever a token is a key."""
        is_image = input_ids < 0
        embeddings, *deeper = features[marks[..., 0][is_image]].unbind(1)

        def show(_decoder: nn.Module, given: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            named["inputs_embeds"] = named["inputs_embeds"].index_put((is_image,), embeddings)
            return given, named | ({"visual_pos_masks": is_image, "deepstack_visual_embeds": deeper} if deeper else {})

        if self.family.mrope:
            position_ids = position_ids + marks[..., 1:].permute(2, 0, 1)
        with self._decoder.register_forward_pre_hook(show, with_kwargs=True):
            return model(input_ids=input_ids.clamp(min=0), position_ids=position_ids, **arguments)
