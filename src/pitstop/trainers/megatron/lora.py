"""Trains LoRA adapters in a frozen Megatron model, and merges them into its weights for those who need that.

Where a rank holds a box of an adapted weight, it holds the same rows of the weight's `lora_B` and the same columns of
its `lora_A`. So it computes, merges and publishes its part with no other rank.
"""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from torch import nn

from pitstop.config.schema import Config
from pitstop.messages import LoraSpec
from pitstop.models.lora import adapted_linear, aligned_factors, factor_names
from pitstop.models.megatron.architecture import Architecture
from pitstop.models.megatron.experts import GroupedLinear, grouped_linear
from pitstop.models.megatron.sharding import RowRange
from pitstop.models.megatron.weights import HeldBoxes, Holding, MegatronWeights, View
from pitstop.refit.layout.boxes import Box
from pitstop.refit.layout.shards import Shard
from pitstop.refit.model.inventory import Inventory, Weights
from pitstop.trainers.checkpoint import copied_to_host
from pitstop.trainers.lora import publishes_merged, ready_to_merge, starting_down, write_adapter


class Lora:
    """Freezes a model and puts adapters into it. `view` gives the memory that holds a tensor's values now."""

    def __init__(self, model: Any, architecture: Architecture, spec: LoraSpec, config: Config, view: View) -> None:
        self._spec, self._config, self._view = spec, config, view
        self.merged = MegatronWeights(model.requires_grad_(False), architecture, once=True, view=self._merged_view)
        self._adapters: dict[torch.Tensor, _Adapter] = {}
        for layer in list(model.modules()):
            holding = self.merged.holdings.get(getattr(layer, "weight", None))  # type: ignore[arg-type]
            if holding and any(_Target.of(source, spec) for source in holding.sources):
                self._adapters[layer.weight] = layer.adapter = _Adapter(layer, holding, spec, config.seed)
        holdings = {factor: held for each in self._adapters.values() for factor, held in each.holdings.items()}
        self.row_ranges = HeldBoxes(holdings).row_ranges
        self._factors = _Factors(holdings, spec, view)
        self.merged_copies = {weight: weight.clone() for weight in self._adapters if publishes_merged(config)}

    def published(self) -> Weights:
        return self.merged if self.merged_copies else self._factors

    def follow_update(self) -> None:
        for weight, copy in self.merged_copies.items():
            copy.copy_(self._adapters[weight].added_to(weight))

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        for adapter in self._adapters.values():
            adapter.scale = 0.0
        try:
            yield
        finally:
            for adapter in self._adapters.values():
                adapter.scale = self._spec.scale

    def copied(self) -> Callable[[dist.ProcessGroup], dict[str, torch.Tensor]]:
        """Copies the factors to host memory, and returns the collective that puts them together on the first rank."""
        return functools.partial(_gathered, copied_to_host(self._factors.inventory()))

    def write(self, folder: Path, factors: Mapping[str, torch.Tensor]) -> None:
        write_adapter(folder, self._config, self._spec, factors)

    def _merged_view(self, weight: torch.Tensor) -> torch.Tensor:
        """Merges into host memory, for saving, if no merged copy is kept."""
        if weight in self._adapters and not self.merged_copies:
            return self._adapters[weight].added_to(weight).to(weight.dtype).cpu()
        return self._view(self.merged_copies.get(weight, weight))


class _Target(NamedTuple):
    """Places a checkpoint tensor in the adapter. Here a layer's experts have their factors one below the other."""

    name: str  # in the LoraSpec
    expert: int
    shape: tuple[int, int, int]  # experts, outputs, inputs
    top: int  # the tensor's first row in `lora_B`

    @staticmethod
    def of(source: str, spec: LoraSpec) -> "_Target | None":
        if (layer := source.removesuffix(".weight")) in spec.layers:
            return _Target(layer, 0, (1, *spec.layers[layer]), 0)
        if match := re.fullmatch(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj", layer):
            path, expert, kind = match[1], int(match[2]), match[3]
            if shape := spec.experts.get(name := f"{path}.down_proj" if kind == "down" else f"{path}.gate_up_proj"):
                return _Target(name, expert, shape, expert * shape[1] + (shape[1] // 2 if kind == "up" else 0))
        return None


class _Adapter(nn.Module):
    """Holds one layer's factors in float32, and takes over its product.

    `down` has the `lora_A` of each weight that the layer fuses, one below the other. `up` has a row for each of the
    layer's, and `_feeds` says which of them that row multiplies.
    """

    _feeds: torch.Tensor

    def __init__(self, layer: Any, holding: Holding, spec: LoraSpec, seed: int) -> None:
        super().__init__()
        weight, rank, grouped = layer.weight, spec.rank, isinstance(layer, GroupedLinear)
        targets = {source: target for source in holding.sources if (target := _Target.of(source, spec))}
        slots = {(target.name, target.expert): target for target in targets.values()}
        self.scale, self._experts, self._key = spec.scale, len(slots) if grouped else 1, str(holding.ranges[0])
        left, right = holding.ranges[0].box.start[1], holding.ranges[0].box.stop[1]
        starts, downs, ups = [], [], []
        for slot, (name, expert, (experts, _, inputs), _) in enumerate(slots.values()):
            starts.append(starting_down(seed, name, expert, rank, inputs)[:, left:right])
            box = Box((expert * rank, left), ((expert + 1) * rank, right))
            downs.append(RowRange(slot * rank, factor_names(name)[0], (experts * rank, inputs), box))
        feeds = torch.zeros(len(weight), len(slots) // self._experts, 1)
        for row, source, _, box in holding.ranges:
            if source in targets:
                name, expert, (experts, outputs, _), top = targets[source]
                rows = Box.at((top + box.start[0], 0), (box.shape[0], rank))
                ups.append(RowRange(row, factor_names(name)[1], (experts * outputs, rank), rows))
                feeds[row : row + box.shape[0], 0 if grouped else list(slots).index((name, expert))] = 1
        self.register_buffer("_feeds", feeds.to(weight.device), persistent=False)
        self.holdings: dict[torch.Tensor, Holding] = {}
        self.down = self._factor(torch.cat(starts), downs, weight, split=1)
        self.up = self._factor(torch.zeros(len(weight), rank), ups, weight, split=0)
        if grouped:
            layer.multiply = self._multiply_groups
        else:
            layer._forward_impl = self._multiply

    @torch.no_grad()
    def added_to(self, weight: torch.Tensor) -> torch.Tensor:
        """Returns the merged weight in float32."""
        down, up = self._stacked(torch.float32)
        precise = ready_to_merge(self._key, Box.whole(weight.shape), weight)
        return precise.unflatten(0, (self._experts, -1)).baddbmm_(up, down, alpha=self.scale).flatten(0, 1)

    def _factor(self, start: torch.Tensor, ranges: list[RowRange], weight: Any, split: int) -> nn.Parameter:
        """Makes a factor, which ranks divide if they divide the weight along `split`. Else they sum its gradient."""
        factor: Any = nn.Parameter(start.to(weight.device))
        factor.allreduce = getattr(weight, "allreduce", True)
        factor.tensor_model_parallel = divided = getattr(weight, "partition_dim", None) == split
        factor.sequence_parallel = not divided
        self.holdings[factor] = Holding([], ranges, not divided and parallel_state.get_tensor_model_parallel_rank() > 0)
        return factor

    def _stacked(self, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the factors as [experts, width, inputs] and [experts, outputs, width]."""
        down = self.down.to(dtype).unflatten(0, (self._experts, -1))
        up = (self.up[:, None] * self._feeds).to(dtype).flatten(1).unflatten(0, (self._experts, -1))
        return aligned_factors(down, up)

    def _multiply(
        self, input: torch.Tensor, weight: torch.Tensor, bias: Any, sequence_parallel: bool = False, **_: Any
    ) -> torch.Tensor:
        rows = tensor_parallel.gather_from_sequence_parallel_region(input) if sequence_parallel else input
        down, up = self._stacked(weight.dtype)
        return adapted_linear(rows, weight, bias, down[0], up[0], self.scale)

    def _multiply_groups(
        self, rows: torch.Tensor, matrices: torch.Tensor, ends: torch.Tensor, weights: torch.Tensor | None
    ) -> torch.Tensor:
        """Weighs the sum while it is in float32. Rounded as it is, it would lose a small change (see `lora.py`)."""
        down, up = self._stacked(matrices.dtype)
        rows = rows.to(matrices.dtype)
        change = grouped_linear(grouped_linear(rows, down, ends), up, ends)
        outputs = grouped_linear(rows, matrices, ends).float().add(change, alpha=self.scale)
        return outputs if weights is None else outputs * weights[:, None]


class _Factors(HeldBoxes):
    """Lists the adapter as engines take it, with the factors of a layer's experts stacked."""

    def __init__(self, holdings: dict[torch.Tensor, Holding], spec: LoraSpec, view: View) -> None:
        super().__init__(holdings, once=True, view=view)
        self._experts = {factor: shape[0] for name, shape in spec.experts.items() for factor in factor_names(name)}

    def inventory(self) -> Inventory:
        found = super().inventory()
        for name in found.shapes.keys() & self._experts.keys():
            rows, columns = found.shapes[name]
            found.shapes[name] = (self._experts[name], rows // self._experts[name], columns)

        def stacked(name: str, box: Box, data: torch.Tensor) -> Shard:
            corner = (*divmod(box.start[0], found.shapes[name][1]), box.start[1])
            return Shard(name, Box.at(corner, (1, *box.shape)), data[None])

        return replace(found, shards=[stacked(*each) if each.name in self._experts else each for each in found.shards])


def _gathered(mine: Inventory, group: dist.ProcessGroup) -> dict[str, torch.Tensor]:
    everyone = [] if group.rank() else [mine] * group.size()
    dist.gather_object(mine, everyone or None, group=group, group_dst=0)
    whole = {name: torch.empty(shape) for each in everyone for name, shape in each.shapes.items()}
    for name, box, data in (shard for each in everyone for shard in each.shards):
        whole[name][box.within(Box.whole(whole[name].shape))] = data
    return whole
