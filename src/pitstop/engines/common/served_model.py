"""Reads the config and shapes that a server started with, so that a refit from a different model can be refused."""

import functools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from pitstop.models.storage import stored_shapes
from pitstop.refit.model.trace import Loader


def served_config(model: str, revision: str | None = None, overrides: Mapping[str, Any] | None = None) -> str:
    """Returns the model's config.json, with what the engine's own settings override.

    Call it as the engine starts: the file is read only once, because the folder may later get another checkpoint. The
    engine's own config object will not do, since engines rewrite it and have other versions of transformers.
    """
    return json.dumps(_merged(_stored(model, revision), overrides or {}))


@functools.cache
def _stored(model: str, revision: str | None) -> dict[str, Any]:
    import transformers

    return transformers.PretrainedConfig.get_config_dict(model, revision=revision)[0]


def _merged(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(settings)
    for key, value in overrides.items():
        if key == "rope_scaling" and merged.get("rope_parameters"):  # the same setting, under its older name
            key = "rope_parameters"
        if key == "rope_parameters" and isinstance(value, dict) and "type" in value:
            value = {"rope_type": value["type"]} | value
        both_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merged(merged[key], value) if both_tables else value
    return merged


def with_shapes_of(folder: str, loader: Loader) -> Loader:
    """Wraps a loader so that it refuses shapes other than those of the checkpoint that its server started from.

    A parallel loader takes its slice from whatever it is given, so it would take a corner of a larger model's tensor.
    Only the files' headers are read, and a model that the engine did not load from a local folder is not checked.
    """
    shapes = stored_shapes(folder)

    def checked(tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in tensors:
            if name in shapes and list(tensor.shape) != shapes[name]:
                raise ValueError(f"this server's is {shapes[name]}")
            yield name, tensor

    return lambda tensors: loader(checked(tensors))
