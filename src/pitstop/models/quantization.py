"""Describes a model as an engine holds it in FP8."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors import safe_open

from pitstop.models.huggingface import meta_model
from pitstop.refit.layout.blocks import BLOCK, is_projection
from pitstop.refit.model.huggingface import checkpoint_tensors

Shapes = Mapping[str, Sequence[int]]  # of a checkpoint's tensors, by name


def quantization_config(shapes: Shapes) -> dict[str, Any]:
    """Returns the `quantization_config` of a checkpoint with these tensors, once a publisher has quantised it.

    Engines quantise every linear layer that is not listed, and match whole names, so it lists each one that stays.
    """
    stay = [name for name, shape in shapes.items() if len(shape) > 1 and not is_projection(name, shape)]
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
        "modules_to_not_convert": sorted(name.removesuffix(".weight") for name in stay if name.endswith(".weight")),
    }


def model_shapes(model: str) -> Shapes:
    """Returns the shapes of a model's tensors, with those that only its files have, such as a vision tower's."""
    import transformers

    shapes = dict(
        checkpoint_shapes(meta_model(transformers.AutoConfig.from_pretrained(model, trust_remote_code=False)))
    )
    for path in Path(model).glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            shapes |= {name: file.get_slice(name).get_shape() for name in file.offset_keys()}
    return shapes


def checkpoint_shapes(model: Any) -> Shapes:
    """Returns the shapes of the tensors that a transformers model is published as. It may be on the meta device."""
    stored, shapes = checkpoint_tensors(model), {}
    for key, tensor in model.state_dict().items():
        shapes |= {part.name: part.shape for part in stored[key]} if key in stored else {key: tuple(tensor.shape)}
    return shapes
