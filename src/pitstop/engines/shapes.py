"""Keeps an engine's own loader from taking tensors of another model's size."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import safe_open

from pitstop.refit.trace import Loader


def with_shapes_of(folder: str, loader: Loader) -> Loader:
    """Holds a loader to the shapes of the checkpoint that its server started from.

    A parallel loader cuts its slice from whatever it is given, so it would take a corner of a larger model's tensor.
    """
    shapes: dict[str, list[int]] = {}
    for path in Path(folder).glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            shapes |= {name: file.get_slice(name).get_shape() for name in file.offset_keys()}

    def checked(tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in tensors:
            if name in shapes and list(tensor.shape) != shapes[name]:
                raise ValueError(f"this server's is {shapes[name]}")
            yield name, tensor

    return lambda tensors: loader(checked(tensors))
