"""Lists one rank's Megatron parameters as boxes of checkpoint tensors, with nothing gathered or copied."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core import parallel_state
from torch import nn

from pitstop.models.megatron.architecture import Architecture
from pitstop.models.megatron.families import EMBEDDING, HEAD, Split
from pitstop.models.megatron.sharding import RowRange, row_ranges
from pitstop.refit.layout.shards import Shard
from pitstop.refit.model.inventory import Inventory

View = Callable[[torch.Tensor], torch.Tensor]


class MegatronWeights:
    """Gives views of a rank's parameters under the checkpoint's names, for loading, saving and refits.

    With `once`, ranks that hold the same box each list a part of it, so that together they list the model once. `view`
    gives the tensor that holds a parameter's values now.
    """

    def __init__(self, model: Any, architecture: Architecture, once: bool = False, view: View = torch.detach) -> None:
        self._model, self._architecture, self._view = model, architecture, view
        self.row_ranges = {p: list(self._ranges_of(name, p, once)) for name, p in model.named_parameters()}

    def inventory(self) -> Inventory:
        found = Inventory(aliases={HEAD: EMBEDDING} if self._architecture.tied else {})
        if self._architecture.tied:  # a rank may have nothing of it but padding
            found.shapes[EMBEDDING] = (self._architecture.vocabulary, self._architecture.hidden)
        for parameter, ranges in self.row_ranges.items():
            data = self._view(parameter)
            for row, name, shape, box in ranges:
                found.shapes[name] = shape
                found.shards.append(Shard(name, box, data.narrow(0, row, box.shape[0])))
        return found

    def tensors(self) -> dict[str, torch.Tensor]:
        return {str(index): self._view(parameter) for index, parameter in enumerate(self.row_ranges)}

    def _ranges_of(self, name: str, parameter: nn.Parameter, once: bool) -> Iterator[RowRange]:
        pattern, indices = self._parsed(name)
        split, sources = self._architecture.table[pattern]
        names = [source.format(**indices) for source in sources]
        second_copy = self._architecture.tied and names == [HEAD]  # the last stage's, which Megatron keeps equal
        tp = parallel_state.get_tensor_model_parallel_group()
        local = tuple(parameter.shape)
        held = row_ranges(split, [EMBEDDING] if second_copy else names, local, self._architecture, tp.rank(), tp.size())
        if not once:
            yield from held
        elif not second_copy and (split is not Split.WHOLE or tp.rank() == 0):
            holders = (
                parallel_state.get_expert_data_parallel_group()
                if "expert" in indices
                else parallel_state.get_data_parallel_group()
            )
            for rows in held:
                first, last = (rows.box.shape[0] * (holders.rank() + n) // holders.size() for n in (0, 1))
                if first < last:
                    top = rows.box.start[0]
                    yield rows._replace(row=rows.row + first, box=rows.box.along(0, top + first, top + last))

    def _parsed(self, name: str) -> tuple[str, dict[str, int]]:
        """Returns a parameter's name in the table, and its indices in the whole model. Megatron counts in a rank."""
        indices = {}
        if match := re.search(r"(?<=^decoder\.layers\.)\d+", name):
            layer = self._model.decoder.layers[int(match[0])]
            name, indices["layer"] = name.replace(match[0], "{layer}", 1), layer.layer_number - 1
            if match := re.search(r"(?<=\.local_experts\.)\d+", name):
                name = name[: match.start()] + "{expert}" + name[match.end() :]
                indices["expert"] = layer.mlp.local_expert_indices[int(match[0])]
        return name, indices
