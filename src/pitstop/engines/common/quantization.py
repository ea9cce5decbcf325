"""Starts an engine in block FP8 from an unquantised model, by quantising its tensors as a publisher would."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from pitstop.config.schema import EngineConfig
from pitstop.engines.common.served_model import served_config
from pitstop.engines.common.translate import value_of
from pitstop.errors import InputError
from pitstop.messages import EngineSpec
from pitstop.refit.layout.blocks import BLOCK, SCALE_SUFFIX, is_projection
from pitstop.refit.ops.fp8 import quantise

MODEL_VARIABLE = "PITSTOP_QUANTISED_MODEL"  # tells a server's other processes which model to quantise as it loads
_LOAD_FORMATS = ("auto", "dummy")


def is_block_fp8(quantization_config: Mapping[str, Any] | None) -> bool:
    """Says whether a Hugging Face `quantization_config` is that of the weights which a publisher makes."""
    settings = quantization_config or {}
    return settings.get("quant_method") == "fp8" and list(settings.get("weight_block_size") or ()) == [BLOCK, BLOCK]


def quantization_of(config: str | None) -> str | None:
    """Returns the `EngineInfo.quantization` of a server with this model config."""
    return "fp8" if config and is_block_fp8(_quantization_config(config)) else None


def can_be_refitted(spec: EngineSpec) -> bool:
    """Says whether the model is stored unquantised or in block FP8. Any other can only be served, as a teacher is."""
    stored = _quantization_config(served_config(spec.model))
    return not stored or is_block_fp8(stored)


def check_load_format(config: EngineConfig) -> None:
    """Refuses a way of loading that would put unquantised weights into FP8 layers."""
    if config.quantization and value_of(config.args, "--load-format") not in (None, *_LOAD_FORMATS):
        raise InputError(f"engine.quantization needs a load_format of {' or '.join(_LOAD_FORMATS)} in engine.args")


def quantise_on_load(spec: EngineSpec) -> dict[str, Any]:
    """Has this server's processes quantise the model, if they must, and returns what to override in its config."""
    if not spec.quantization or quantization_of(served_config(spec.model)):
        os.environ.pop(MODEL_VARIABLE, None)
        return {}
    from pitstop.models.quantization import model_shapes, quantization_config

    os.environ[MODEL_VARIABLE] = spec.model
    return {"quantization_config": quantization_config(model_shapes(spec.model))}


def quantised(
    tensors: Iterable[tuple[str, torch.Tensor]], folder: str, dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the tensors of a model's folder, in FP8 and with their scales if it is the model to quantise."""
    chosen = os.environ.get(MODEL_VARIABLE) == folder  # a draft model is loaded in the same way
    for name, tensor in tensors:
        if chosen and is_projection(name, tensor.shape):
            yield from zip((name, name + SCALE_SUFFIX), quantise(tensor.to(device, dtype)), strict=True)
        else:
            yield name, tensor


def _quantization_config(config: str) -> Mapping[str, Any] | None:
    settings = json.loads(config)
    return settings.get("quantization_config") or (settings.get("text_config") or {}).get("quantization_config")
