"""Relates a transformers model's tensors to those of its checkpoint, which are the names engines load.

The two differ where transformers converts on load: it stacks an MoE's experts into one parameter, for example.
"""

import copy
import sys
from collections import defaultdict
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from pitstop.refit.layout.shards import Location, locate, storage_of


class Stored(NamedTuple):
    """Names a checkpoint tensor, and says where it lies in the model's tensor."""

    name: str
    shape: tuple[int, ...]
    location: Location


def checkpoint_tensors(model: nn.Module) -> dict[str, list[Stored]]:
    """Returns, for each tensor that is saved under other names, the checkpoint tensors it consists of.

    A tensor whose conversion is more than slicing is left out, and so keeps the model's name for it.
    """
    if not _is_of_transformers(model):
        return {}
    from transformers.core_model_loading import revert_weight_conversion

    saver: Any = model
    if conversions := published_conversions(model):  # transformers reads them from the model, which is the user's
        saver = SimpleNamespace(config=model.config, _weight_conversions=conversions)
    placeholders = {
        key: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        for key, tensor in model.state_dict().items()
        if isinstance(tensor, torch.Tensor)
    }
    keys = {storage_of(tensor): key for key, tensor in placeholders.items()}
    with _KeepViews():
        saved = revert_weight_conversion(saver, dict(placeholders))

    stored: dict[str, list[Stored]] = defaultdict(list)
    for name, view in saved.items():
        key = keys.get(storage_of(view))
        if key is None or (key == name and view is placeholders[key]):
            continue
        if location := locate(view, placeholders[key].shape):
            stored[key].append(Stored(name, tuple(view.shape), location))
    return {
        key: parts
        for key, parts in stored.items()
        if sum(part.location.box.numel for part in parts) == placeholders[key].numel()
    }


def published_conversions(model: Any) -> list[Any] | None:
    """Returns the conversions that save a model as the hub and the engines have it, or None if its own do that.

    Transformers transposes Qwen3-VL's experts only if they do not fit the model, and so on loading but never on saving.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping

    if getattr(transformers_config(model), "model_type", None) != "qwen3_vl_moe":
        return None
    own = getattr(model, "_weight_conversions", None) or get_model_conversion_mapping(model, add_legacy=False)
    conversions = copy.deepcopy(own)
    for conversion in conversions:
        for operation in getattr(conversion, "operations", ()):
            operation.check_dims = False
    return conversions


class Loaded(NamedTuple):
    """Says where transformers loads a checkpoint tensor."""

    key: str  # in the model's state dict
    converted: bool  # by more than a change of name


def destinations(model: Any, names: Iterable[str]) -> dict[str, Loaded]:
    """Follows transformers' renaming of a checkpoint's tensors. Those that the model has no place for are left out."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    transforms = getattr(model, "_weight_conversions", None)
    if transforms is None:  # it was built from a config
        transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    state, found = model.state_dict(), {}
    for name in names:
        key, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
        if key in state:
            found[name] = Loaded(key, pattern is not None)
        elif name in state:
            found[name] = Loaded(name, False)
    return found


def names_among(model: object, names: Iterable[str]) -> dict[str, str]:
    """Returns, for each of the model's tensors, the one among `names` that transformers would load into it as it is."""
    if not _is_of_transformers(model):
        return {}
    return {key: name for name, (key, converted) in destinations(model, names).items() if not converted}


def beside_text(model: Any) -> set[str]:
    """Returns the keys of a multimodal model's tensors that text does not pass through, such as its vision tower's."""
    config = transformers_config(model)
    if config is None or config.get_text_config() is config or not _is_of_transformers(model):
        return set()
    parts = filter(None, (model.get_decoder(), model.get_output_embeddings()))
    of_text = {id(tensor) for part in parts for tensor in part.state_dict(keep_vars=True).values()}
    return {key for key, tensor in model.state_dict(keep_vars=True).items() if id(tensor) not in of_text}


def transformers_config(model: Any) -> Any:
    """Returns a model's config, if that is of one of transformers' own classes."""
    config = getattr(model, "config", None)
    return config if type(config).__module__.startswith("transformers.") else None


def _is_of_transformers(model: object) -> bool:
    return "transformers" in sys.modules and hasattr(model, "save_pretrained")


class _KeepViews(TorchDispatchMode):
    """Makes `contiguous` a no-op, so that each result still shows which elements it came from."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.ops.aten.clone.default, torch.ops.aten.contiguous.default):
            return torch.ops.aten.alias(args[0])
        try:
            return func(*args, **(kwargs or {}))
        except RuntimeError:  # it is a view of what was to be a copy, so its result is more than a slice
            return func(args[0].contiguous(), *args[1:], **(kwargs or {}))
