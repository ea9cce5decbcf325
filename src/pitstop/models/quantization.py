"""Describes a model as an engine holds it in FP8, and writes it as such a checkpoint."""

import functools
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from pitstop.errors import InputError
from pitstop.models.huggingface import in_experts, meta_model
from pitstop.models.same_model import config_of
from pitstop.models.source import SourceModel, is_quantised
from pitstop.models.storage import stored_shapes, stored_tensors, write_weights
from pitstop.refit.layout.blocks import BLOCK, SCALE_SUFFIX, is_projection, scales_shape
from pitstop.refit.model.huggingface import checkpoint_tensors
from pitstop.refit.ops.fp8 import E4M3, quantise

Shapes = Mapping[str, Sequence[int]]  # of a checkpoint's tensors, by name


def quantization_config(shapes: Shapes) -> dict[str, Any]:
    """Returns the `quantization_config` of a checkpoint with these tensors, once a publisher has quantised it.

    Engines quantise every linear layer that is not listed, and match whole names, so it lists each one that stays.
    """
    quantised = projections_of(shapes)
    stay = {name for name, shape in shapes.items() if len(shape) > 1 and name not in quantised}
    stay.add("lm_head.weight")  # which is not stored if it is tied
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
        "modules_to_not_convert": sorted(name.removesuffix(".weight") for name in stay if name.endswith(".weight")),
    }


def model_shapes(model: str) -> Shapes:
    """Returns the shapes of the tensors in a model's files or, if it has none here, those that its config gives."""
    return stored_shapes(model) or checkpoint_shapes(meta_model(config_of(model)))


def checkpoint_shapes(model: Any) -> Shapes:
    """Returns the shapes of the tensors that a transformers model is published as. It may be on the meta device."""
    stored = checkpoint_tensors(model)
    shapes: dict[str, Sequence[int]] = {}
    for key, tensor in model.state_dict().items():
        shapes |= {part.name: part.shape for part in stored[key]} if key in stored else {key: tuple(tensor.shape)}
    return shapes


def projections_of(shapes: Shapes) -> Shapes:
    """Returns the tensors that are quantised. Raises InputError for a model that this form of FP8 does not suit."""
    if stacked := [name for name, shape in shapes.items() if in_experts(name) and len(shape) > 2]:
        raise InputError(f"FP8 needs a matrix for each expert, and this model stacks them in {stacked[0]}")
    if not (found := {name: shape for name, shape in shapes.items() if is_projection(name, shape)}):
        raise InputError("FP8 is for layers such as q_proj and up_proj, and this model has none")
    return found


def bytes_saved(shapes: Shapes) -> int:
    """Returns how much smaller these tensors are in FP8, with their scales, than in half precision."""
    quantised = [shape for name, shape in shapes.items() if is_projection(name, shape)]
    return sum(math.prod(shape) - 4 * math.prod(scales_shape(shape)) for shape in quantised)


def write_quantised(source: Path, folder: Path) -> None:
    """Writes a Hugging Face folder in FP8, with the bits that a refit from the same weights would send."""
    if is_quantised(source):
        raise InputError(f"the model in {source} is quantised already")
    stored = stored_tensors(source)
    projections = projections_of(shapes := {name: tensor.shape for name, tensor in stored.items()})
    like = {}
    for name, tensor in stored.items():
        like[name] = torch.empty_like(tensor, dtype=E4M3 if name in projections else None, device="meta")
        if name in projections:
            like[name + SCALE_SUFFIX] = torch.empty(scales_shape(tensor.shape), device="meta")

    @functools.lru_cache(1)  # a weight's scales are written next
    def both(name: str) -> dict[str, torch.Tensor]:
        return dict(zip((name, name + SCALE_SUFFIX), quantise(stored[name]), strict=True))

    def tensor_of(name: str) -> torch.Tensor:
        weight = name.removesuffix(SCALE_SUFFIX)
        return both(weight)[name] if weight in projections else stored[name]

    write_weights(folder, like, tensor_of)
    SourceModel(source, stored, ()).write_files(folder, stored[next(iter(projections))].dtype)
    config = json.loads((folder / "config.json").read_bytes())
    config["quantization_config"] = quantization_config(shapes)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
