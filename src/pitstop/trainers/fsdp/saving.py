"""Saves a sharded transformers model in the form of the folder that it was loaded from.

`save_pretrained` would describe only what was loaded, which for Qwen3.5 is a text model of another architecture.
"""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from transformers.core_model_loading import revert_weight_conversion

from pitstop.models.boxes import cast_dtype, write_boxes
from pitstop.models.huggingface import without_parameters
from pitstop.models.source import SourceModel
from pitstop.models.storage import stored_tensors
from pitstop.refit.layout.shards import Shard
from pitstop.refit.model.huggingface import beside_text, destinations
from pitstop.refit.model.inventory import Inventory
from pitstop.trainers.checkpoint import Export
from pitstop.trainers.fsdp.stored import boxes_of, layout_of, stored_name


class Saver:
    """Writes the ranks' shards under the names of the source's tensors, with all else that the source had.

    Create it on every rank, from the model as it was loaded, before adapters or sharding change that.
    """

    def __init__(self, model: Any, folder: Path, dtype: torch.dtype) -> None:
        self._skeleton, self._dtype = without_parameters(model, dtype), dtype
        stored = stored_tensors(folder)
        loaded = destinations(model, stored)
        self._names = set(stored)
        self._layout = layout_of(self._skeleton, stored)
        tower = beside_text(model)
        self._tower = {name: key for name, (key, converted) in loaded.items() if not converted and key in tower}
        if dist.get_rank() == 0:
            self._source = SourceModel(folder, stored, [*(stored.keys() - loaded.keys()), *self._tower])

    def writer(self, model: nn.Module, copies: bool, replaced: Iterable[tuple[str, torch.Tensor]] = ()) -> Export:
        """Returns what writes the model in the run's dtype. Both are collectives.

        With `copies`, each rank copies its own shards to host memory now, so that training can go on during the write.
        The tensors in `replaced` are written in place of the model's own. They are always copied, one at a time.
        """
        state, on_host = model.state_dict(keep_vars=True), []
        for key, tensor in replaced:
            if key not in self._layout:
                state[key] = tensor
            elif _is_first_copy(tensor):
                shards = boxes_of({key: tensor}, self._layout).shards
                on_host += [_on_host(shard, self._dtype) for shard in shards]
        others = self._others(state)
        tower = set(self._tower.values())
        in_boxes = {key: state[key] for key in self._layout if key not in tower}
        inventory = boxes_of(in_boxes, self._layout)
        own = {part.name for key, tensor in in_boxes.items() if _is_first_copy(tensor) for part in self._layout[key]}
        own -= {shard.name for shard in on_host}
        shards = [shard for shard in inventory.shards if shard.name in own]
        if copies:
            shards = [_on_host(shard, cast_dtype(inventory, shard, self._dtype)) for shard in shards]
        inventory.shards = shards + on_host
        return functools.partial(self._write, inventory, others)

    def _write(
        self, inventory: Inventory, others: dict[str, torch.Tensor], folder: Path, group: dist.ProcessGroup
    ) -> None:
        write_boxes(folder, inventory, group, dtype=self._dtype, aliases=inventory.aliases, others=others)
        if group.rank() == 0:
            self._source.write_files(folder, self._dtype)

    def _others(self, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Returns, on the first rank, the tensors that it writes whole. It is a collective."""
        first = dist.get_rank() == 0
        others = dict(self._source.untrained) if first else {}
        for name, key in self._tower.items():
            tensor = self._gathered(state[key])
            # A tower that was loaded and has not learned keeps the precision that it had.
            if first and not torch.equal(tensor, others[name].to(tensor.dtype)):
                others[name] = tensor
        converted = {key: self._gathered(tensor) for key, tensor in state.items() if key not in self._layout}
        if first and converted:
            for name, tensor in revert_weight_conversion(self._skeleton, converted).items():
                others[stored_name(self._skeleton, name, self._names)] = tensor
        return others

    def _gathered(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a whole copy in host memory on the first rank, and nothing on the others."""
        cast = tensor.detach().to(self._dtype) if isinstance(tensor, nn.Parameter) else tensor
        whole = cast.full_tensor() if isinstance(cast, DTensor) else cast
        return whole.to("cpu", copy=True) if dist.get_rank() == 0 else torch.empty(0)


def _on_host(shard: Shard, dtype: torch.dtype) -> Shard:
    return shard._replace(data=shard.data.to(dtype).to("cpu", copy=True))


def _is_first_copy(tensor: torch.Tensor) -> bool:
    """Says whether no lower rank holds what this one holds of the tensor."""
    if not isinstance(tensor, DTensor):
        return dist.get_rank() == 0
    replicated = (dim for dim, placement in enumerate(tensor.placements) if placement.is_replicate())
    return not any(map(tensor.device_mesh.get_local_rank, replicated))
