"""Builds a transformers model on `meta`, and fills its shards once FSDP has cut it. A rank reads only its own boxes."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pitstop.errors import InputError
from pitstop.models.boxes import read_boxes
from pitstop.models.huggingface import load_model, without_parameters
from pitstop.models.storage import stored_tensors
from pitstop.refit.errors import listing
from pitstop.refit.layout.boxes import Box
from pitstop.refit.model.inventory import local_box, local_tensor
from pitstop.trainers.fsdp.stored import boxes_of, layout_of

log = logging.getLogger(__name__)


class NeedsWholeModel(Exception):
    """The model's tensors are not boxes of those in its folder."""


class Loader:
    """Gives `model` the values that `from_pretrained` would, in two steps.

    At first it has its buffers, and its parameters are on `meta`. Adapt, cast and shard it, and then call `fill`.
    Where transformers has to compute the parameters, each rank loads them all into host memory, and keeps them until
    then.
    """

    def __init__(self, folder: str, dtype: str, tower: bool = False) -> None:
        self._folder = Path(folder)
        self._whole: dict[str, torch.Tensor] = {}
        self._rounded: dict[str, torch.dtype] = {}  # of the parameters that transformers would cast on loading
        try:
            self.model = self._on_meta(dtype, tower)
        except InputError:
            raise
        except Exception as error:  # a model that needs values while it is built fails in a way of its own
            whole = load_model(folder, dtype, tower=tower)
            log.warning("each rank loads all of %s into host memory: %r", type(whole).__name__, error)
            self._whole = dict(whole.named_parameters(remove_duplicate=False))
            self.model = without_parameters(whole)
        # Adapters change the keys, and sharding replaces the parameters, but the modules stay.
        self._slots = {
            f"{path}.{name}".lstrip("."): (module, name)
            for path, module in self.model.named_modules(remove_duplicate=False)
            for name, _ in module.named_parameters(recurse=False, remove_duplicate=False)
        }

    @torch.no_grad()
    def fill(self, network: nn.Module, device: torch.device) -> None:
        """Gives memory and values to the shards in `network`. Parts of the model outside it stay on `meta`."""
        # `to_empty` would also wipe the buffers, the adapters and a critic's head.
        network._apply(lambda tensor: torch.empty_like(tensor, device=device) if tensor.is_meta else tensor)
        for buffer in self.model.buffers():
            buffer.data = buffer.to(device)
        now = {key: getattr(module, name) for key, (module, name) in self._slots.items()}
        shards = {key: tensor for key, tensor in now.items() if not tensor.is_meta}
        if self._whole:
            for key, shard in shards.items():
                local_tensor(shard).copy_(self._whole.pop(key)[local_box(key, shard).within(Box.whole(shard.shape))])
            self._whole.clear()
            return
        read_boxes(self._folder, boxes_of(shards, self._layout))
        for key in shards.keys() & self._rounded.keys():
            local = local_tensor(shards[key])
            local.copy_(local.to(self._rounded[key]))

    def _on_meta(self, dtype: str, tower: bool) -> Any:
        model, stored = load_model(str(self._folder), dtype, on_meta=True, tower=tower), stored_tensors(self._folder)
        layout = layout_of(model, stored)
        _tie_equal_tensors(model, {key: stored.get(parts[0].name) for key, parts in layout.items() if len(parts) == 1})
        state = model.state_dict(keep_vars=True)
        # A critic may keep only the tied key that is not stored.
        by_tensor = {id(state[key]): parts for key, parts in layout.items() if parts}
        self._layout = {key: by_tensor.get(id(tensor), []) for key, tensor in state.items()}
        shapes = {name: tuple(tensor.shape) for name, tensor in stored.items()}
        computed = [
            key
            for key, parts in self._layout.items()
            if not parts or any(shapes.get(part.name) != part.shape for part in parts)
        ]
        if computed:
            raise NeedsWholeModel(f"transformers computes {listing(computed)}")
        _compute_buffers(model)
        buffers = {key: tensor for key, tensor in model.named_buffers(remove_duplicate=False) if key in state}
        read_boxes(self._folder, boxes_of(buffers, self._layout))
        self._rounded = {
            key: tensor.dtype
            for key, tensor in state.items()
            if any(stored[part.name].dtype != tensor.dtype != torch.float32 for part in self._layout[key])
        }
        return model


def _tie_equal_tensors(model: Any, stored: dict[str, torch.Tensor | None]) -> None:
    """Ties the pairs that the folder has under both keys with equal values. On `meta`, transformers cannot tell."""
    for target, source in list(model.all_tied_weights_keys.items()):
        tensor = model.get_parameter_or_buffer(source)
        if model.get_parameter_or_buffer(target) is tensor:
            continue
        first, second = stored.get(source), stored.get(target)
        if first is None or second is None:
            raise NeedsWholeModel(f"{target} may be tied to {source}")
        if _equal(first, second, tensor.dtype):
            path, _, name = target.rpartition(".")
            setattr(model.get_submodule(path), name, tensor)
        else:
            del model.all_tied_weights_keys[target]


def _equal(first: torch.Tensor, second: torch.Tensor, dtype: torch.dtype) -> bool:
    """Says whether two tensors are equal in `dtype`, and casts only a part at a time."""
    parts = zip(first.chunk(64), second.chunk(64), strict=True)
    return all(torch.equal(one.to(dtype), other.to(dtype)) for one, other in parts)


def _compute_buffers(model: Any) -> None:
    """Moves the buffers to host memory, and lets transformers compute those that no folder has, as rotary tables."""
    real = {id(buffer): torch.empty_like(buffer, device="cpu") for buffer in model.buffers()}
    for module in model.modules():
        module._buffers |= {name: real[id(buffer)] for name, buffer in module._buffers.items() if buffer is not None}
        module._is_hf_initialized = False
    with torch.random.fork_rng(devices=[]):
        model.initialize_weights()
