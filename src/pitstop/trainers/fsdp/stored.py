"""Relates the shards of a transformers model to the tensors of the folder that it is loaded from and saved as."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn
from transformers.core_model_loading import revert_weight_conversion

from pitstop.refit.layout.boxes import Box
from pitstop.refit.layout.shards import Location, Shard
from pitstop.refit.model.huggingface import Stored, checkpoint_tensors, destinations
from pitstop.refit.model.inventory import Inventory, local_box, local_tensor

Layout = Mapping[str, list[Stored]]  # by the key in the model's state dict


def layout_of(model: Any, names: Collection[str]) -> Layout:
    """Returns the stored tensors that each tensor of a model on `meta` consists of. `names` are those of its folder.

    A tensor that is stored only under a key that it is tied to consists of none. A tensor is left out if transformers
    makes it by more than renaming, stacking and transposing.
    """
    state = model.state_dict(keep_vars=True)
    layout: dict[str, list[Stored]] = {}
    for name, (key, converted) in destinations(model, names).items():
        if not converted:
            layout.setdefault(key, []).append(_as_it_is(name, state[key]))
    named = {id(state[key]) for key in layout}
    layout |= {key: [] for key, tensor in state.items() if key not in layout and id(tensor) in named}
    if layout.keys() == state.keys():
        return layout

    for key, parts in checkpoint_tensors(model).items():
        layout.setdefault(key, [part._replace(name=stored_name(model, part.name, names)) for part in parts])
    rest = {key: tensor.detach().to("meta") for key, tensor in state.items() if key not in layout}
    for key, tensor in revert_weight_conversion(model, dict(rest)).items():
        if tensor is rest.get(key):
            layout[key] = [_as_it_is(stored_name(model, key, names), rest[key])]
    return layout


def stored_name(model: Any, name: str, names: Collection[str]) -> str:
    """Drops the decoder's prefix from a name if the folder does, as one does that was saved with no head."""
    bare = name.removeprefix(f"{model.base_model_prefix}.")
    return bare if bare in names and name not in names else name


def boxes_of(tensors: Mapping[str, torch.Tensor], layout: Layout) -> Inventory:
    """Returns views of what this rank holds of `tensors`, as boxes of the stored tensors."""
    found = Inventory()
    first: dict[tuple[int, Location], str] = {}
    for key, tensor in tensors.items():
        local = Shard(key, local_box(key, tensor), local_tensor(tensor).detach())
        for name, shape, location in layout[key]:
            if (earlier := first.setdefault((id(tensor), location), name)) != name:
                found.aliases[name] = earlier
                continue
            found.shapes[name] = shape
            if not isinstance(tensor, nn.Parameter):
                found.buffers.add(name)
            if both := location.box & local.box:
                data, box = location.as_view(local.cut(both), both)
                found.shards.append(Shard(name, box, data))
    return found


def _as_it_is(name: str, tensor: torch.Tensor) -> Stored:
    return Stored(name, tuple(tensor.shape), Location(Box.whole(tensor.shape), tuple(range(tensor.ndim))))
