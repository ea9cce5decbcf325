"""Lists one rank's Megatron parameters as boxes of checkpoint tensors, with nothing gathered or copied."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state
from torch import nn

from pitstop.models.megatron.architecture import Architecture
from pitstop.models.megatron.families import EMBEDDING, HEAD, PARAMETERS, Split
from pitstop.models.megatron.sharding import RowRange, row_ranges
from pitstop.refit.layout.shards import Shard
from pitstop.refit.model.inventory import Inventory

View = Callable[[torch.Tensor], torch.Tensor]


class Holding(NamedTuple):
    """Says what one of a rank's tensors holds."""

    sources: list[str]  # the checkpoint tensors that it is made of, though this rank may have no row of one
    ranges: list[RowRange]
    repeated: bool  # whether an earlier tensor-parallel rank or pipeline stage holds the same


class HeldBoxes:
    """Gives views of a rank's tensors under the checkpoint's names, for loading, saving and refits.

    With `once`, ranks that hold the same box each list a part of it, so that together they list it once. `view` gives
    the memory that holds a tensor's values now.
    """

    def __init__(self, holdings: Mapping[torch.Tensor, Holding], once: bool = False, view: View = torch.detach) -> None:
        self.holdings, self._view = holdings, view
        self.row_ranges = {
            tensor: list(_own_share(tensor, holding)) if once else holding.ranges
            for tensor, holding in holdings.items()
        }

    def inventory(self) -> Inventory:
        found = Inventory(shapes={rows.name: rows.shape for each in self.holdings.values() for rows in each.ranges})
        for tensor, ranges in self.row_ranges.items():
            data = self._view(tensor)
            for row, name, _, box in ranges:
                found.shards.append(Shard(name, box, data.narrow(0, row, box.shape[0])))
                if not isinstance(tensor, nn.Parameter):
                    found.buffers.add(name)
        return found

    def tensors(self) -> dict[str, torch.Tensor]:
        return {str(index): self._view(tensor) for index, tensor in enumerate(self.row_ranges)}


class MegatronWeights(HeldBoxes):
    """Lists a model's parameters and buffers."""

    def __init__(self, model: Any, architecture: Architecture, once: bool = False, view: View = torch.detach) -> None:
        self._architecture = architecture
        tensors = [*model.named_parameters(), *model.named_buffers()]
        super().__init__({each: _holding(model, architecture, name, each) for name, each in tensors}, once, view)

    def inventory(self) -> Inventory:
        found = super().inventory()
        if self._architecture.tied:  # a rank may have nothing of it but padding
            found.aliases[HEAD] = EMBEDDING
            found.shapes[EMBEDDING] = (self._architecture.vocabulary, self._architecture.hidden)
        return found


def _holding(model: Any, architecture: Architecture, name: str, tensor: torch.Tensor) -> Holding:
    """Looks a tensor up in the table. Megatron's names count layers within a stage."""
    indices: list[dict[str, int]] = [{}]
    if match := re.search(r"(?<=^decoder\.layers\.)\d+", name):
        layer, name = model.decoder.layers[int(match[0])], name.replace(match[0], "{layer}", 1)
        experts = layer.mlp.local_expert_indices if ".mlp.experts." in name else [0]
        indices = [{"layer": layer.layer_number - 1, "expert": expert} for expert in experts]
    split, patterns = PARAMETERS[name]
    second_copy = architecture.tied and patterns == (HEAD,)  # the last stage's, which Megatron keeps equal
    tp = parallel_state.get_tensor_model_parallel_group()
    height, sources, ranges = len(tensor) // len(indices), [], []
    for number, each in enumerate(indices):
        names = [EMBEDDING] if second_copy else [pattern.format(**each) for pattern in patterns]
        held = row_ranges(split, names, (height, *tensor.shape[1:]), architecture, tp.rank(), tp.size())
        sources += names
        ranges += [rows._replace(row=rows.row + number * height) for rows in held]
    return Holding(sources, ranges, second_copy or (split is Split.WHOLE and tp.rank() > 0))


def _own_share(tensor: torch.Tensor, holding: Holding) -> Iterator[RowRange]:
    """Yields this rank's part of each range, among the data-parallel ranks that hold it."""
    if holding.repeated:
        return
    if getattr(tensor, "allreduce", True):
        holders = parallel_state.get_data_parallel_group()
    else:
        holders = parallel_state.get_expert_data_parallel_group()
    for rows in holding.ranges:
        first, last = (rows.box.shape[0] * (holders.rank() + n) // holders.size() for n in (0, 1))
        if first < last:
            top = rows.box.start[0]
            yield rows._replace(row=rows.row + first, box=rows.box.along(0, top + first, top + last))
