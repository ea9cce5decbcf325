"""Gives a model the images of a micro-batch.

The tower is gathered with the embeddings, and so runs no collective of its own: each rank encodes as many images as it
has. Each distinct image is encoded once. The backward pass encodes it again, by which time the decoder has freed its
activations, so that the tower never holds those of more than one image.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from pitstop.images import keyed
from pitstop.models.image_processor import pixels_of
from pitstop.models.vision import Vision, tower_parameters
from pitstop.trainers.micro_batch import MicroBatch


class ImageReader:
    """Calls a wrapper on a micro-batch, with or without images. `folder` has its processor."""

    def __init__(self, model: Any, folder: str) -> None:
        self._model, self._folder, self._vision = model, folder, Vision(model)
        self._trained = [name for name in tower_parameters(model) if model.get_parameter(name).requires_grad]

    def run(self, wrapper: Callable[..., Any], batch: MicroBatch, arguments: dict[str, Any]) -> Any:
        images = {image.key: image for trajectory in batch.trajectories for image in trajectory.images}
        pixels = {key: pixels_of(self._folder, image.data) for key, image in images.items()}
        encoded = {key: checkpoint(self._vision.encode, each, use_reentrant=False) for key, each in pixels.items()}
        sequences = [keyed(trajectory.tokens, trajectory.images) for trajectory in batch.trajectories]
        features, marks = self._vision.joined(encoded, sequences, pixels)
        # FSDP reduces only the gradients that a rank has, so every rank needs one for all of the tower.
        features = features + sum(self._model.get_parameter(name)[:0].sum() for name in self._trained)
        if self._vision.family.bidirectional and images:
            if batch.layout:
                batch.layout.bidirectional = True
            else:
                arguments = arguments | {"token_type_ids": (batch.inputs < 0).long()}
        positions = torch.arange(batch.inputs.shape[1], device=batch.inputs.device).expand_as(batch.inputs)
        return self._vision.run(wrapper, features, batch.laid_out(marks), **({"position_ids": positions} | arguments))
