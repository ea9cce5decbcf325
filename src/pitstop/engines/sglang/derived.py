"""Lists what SGLang does to a model after loading it, so that a refit can do it again."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from pitstop.engines.sglang.fp8 import scales_where_the_loader_looks
from pitstop.refit.model.derived import DerivedWeights, Step


def derived_weights(model: nn.Module) -> DerivedWeights:
    return DerivedWeights(model, _steps(model))


def load_only(model: Any, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
    """Runs the model's loader without the step after loading, with which some loaders end."""
    from sglang.srt.model_executor.model_runner_components.weight_updater import _discard_pending_weight_halves

    _discard_pending_weight_halves(model)  # a trace that failed may have left a placeholder waiting for its other half
    model.post_load_weights = lambda *_, **__: None
    try:
        with scales_where_the_loader_looks(model):
            model.load_weights(tensors)
    finally:
        del model.post_load_weights


def _steps(model: Any) -> Iterator[Step]:
    from sglang.srt.layers.quantization.kv_cache import BaseKVCacheMethod
    from sglang.srt.model_loader.loader import _modules_with_quant_method

    if hasattr(model, "post_load_weights"):
        yield Step(type(model).__name__, model, model.post_load_weights, opaque=True)
    names = {layer: name for name, layer in model.named_modules()}
    for layer, method in _modules_with_quant_method(model):
        if not hasattr(method, "process_weights_after_loading"):  # the layer has an adapter
            continue
        step = _set_cache_scales if isinstance(method, BaseKVCacheMethod) else method.process_weights_after_loading
        yield Step(names[layer], layer, functools.partial(step, layer))


def _set_cache_scales(attention: Any) -> None:
    """Sets the parameters that scale the cache. SGLang's own step starts from their values, which a release loses."""
    attention.k_scale.fill_(attention.k_scale_float)
    attention.v_scale.fill_(attention.v_scale_float)
