"""Holds the hooks that get block-FP8 weights and their scales into SGLang's model as it loads."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from pitstop.engines.common.quantization import MODEL_VARIABLE, quantised
from pitstop.errors import InputError
from pitstop.refit.errors import listing

_SCALES, _LLAMAS_SCALES = "weight_scale_inv", "weight_scale"


def quantising(read: Callable[..., Any], loader: Any, model_config: Any, model: nn.Module) -> Any:
    stored, device = read(loader, model_config, model), next(model.parameters()).device
    return quantised(stored, model_config.model_path, model_config.dtype, device)


def with_scales(load: Callable[..., None], model: nn.Module, *arguments: Any, **options: Any) -> None:
    """Loads the model at the start. SGLang would serve a layer whose scales it has skipped, and those are negative."""
    with scales_where_the_loader_looks(model):
        load(model, *arguments, **options)
    if os.environ.get(MODEL_VARIABLE):
        scales = ((name, each) for name, each in model.named_parameters() if name.endswith(_SCALES))
        if unset := [name for name, each in scales if not (each > 0).all()]:
            raise InputError(f"SGLang has no sound scales for {listing(unset)}, so serve this model unquantised")


@contextmanager
def scales_where_the_loader_looks(model: nn.Module) -> Iterator[None]:
    """Renames the scales of a Llama for the length of the block. Its loader looks for them under another name."""
    loaders = ((part, getattr(type(part), "load_weights", None)) for part in model.modules())
    llamas = [part for part, load in loaders if getattr(load, "__qualname__", "") == "LlamaForCausalLM.load_weights"]
    tables = [layer._parameters for llama in llamas for layer in llama.modules()]
    tables = [table for table in tables if _SCALES in table and _LLAMAS_SCALES not in table]
    _rename(tables, _SCALES, _LLAMAS_SCALES)
    try:
        yield
    finally:
        _rename(tables, _LLAMAS_SCALES, _SCALES)


def _rename(tables: list[dict[str, Any]], old: str, new: str) -> None:
    for table in tables:
        renamed = {new if name == old else name: value for name, value in table.items()}  # in the same order
        table.clear()
        table.update(renamed)
