"""Lists the distributed optimizer's state as boxes of checkpoint tensors, which mean the same in every layout.

Megatron's own form that fits every layout gathers the whole state on each data-parallel rank. These are views.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from pitstop.models.megatron.sharding import RowRange
from pitstop.refit.layout.boxes import Box
from pitstop.refit.layout.shards import Shard
from pitstop.refit.model.inventory import Inventory

_MOMENTS = ("exp_avg", "exp_avg_sq")


class OptimizerState:
    """Gives a checkpoint views of this rank's master weights and Adam moments, and counts Adam's steps."""

    def __init__(self, optimizer: Any, row_ranges: Mapping[torch.Tensor, Sequence[RowRange]]) -> None:
        self._parts = [part for part in optimizer.chained_optimizers if not part.is_stub_optimizer]
        self._row_ranges = row_ranges
        self.steps = torch.zeros(1, dtype=torch.int64)  # every parameter takes part in each

    def inventory(self) -> Inventory:
        if not self.steps:
            self._start_adam()
        found = Inventory([Shard("steps", Box.whole((1,)), self.steps)], {"steps": (1,)})
        for kind in ("weight", *_MOMENTS):
            for rows, box, view in self._views(kind):
                found.shards.append(Shard(f"{kind}/{rows.name}", box, view))
                found.shapes[f"{kind}/{rows.name}"] = rows.shape
        return found

    def masters(self) -> list[Shard]:
        return [Shard(rows.name, box, view) for rows, box, view in self._views("weight")]

    def restored(self) -> None:
        """Gives Adam the count of steps, and the model this rank's part of the weights."""
        self._count_steps()
        for part in self._parts:
            part._copy_main_params_to_model_params()

    def _views(self, kind: str) -> Iterator[tuple[RowRange, Box, torch.Tensor]]:
        """Yields this rank's boxes of the master weights, or of one of Adam's moments."""
        for part in self._parts:
            for parameter, (group, place) in part.model_param_group_index_map.items():
                master = part.optimizer.param_groups[group]["params"][place]
                flat = master.detach() if kind == "weight" else part.optimizer.state[master][kind]
                held, width = part._get_model_param_range_map(parameter)["param"], parameter.shape[1:].numel()
                for rows in self._row_ranges[parameter]:
                    for first, box in _boxes(rows, width, held.start, held.end):
                        yield rows, box, flat.narrow(0, first - held.start, box.numel).view(box.shape)

    def _start_adam(self) -> None:
        for part in self._parts:
            for master in part.get_parameters():
                part.optimizer.state[master] = {kind: torch.zeros_like(master) for kind in _MOMENTS}
        self._count_steps()

    def _count_steps(self) -> None:
        for adam in (part.optimizer for part in self._parts):
            for group in adam.param_groups:
                if isinstance(adam, torch.optim.Adam):
                    for master in group["params"]:
                        adam.state[master]["step"] = torch.tensor(float(self.steps), device=master.device)
                else:  # Transformer Engine's or Apex's
                    group["step"] = int(self.steps)


def _boxes(rows: RowRange, width: int, start: int, stop: int) -> Iterator[tuple[int, Box]]:
    """Yields the boxes that `rows` has among a parameter's flattened elements from `start` to `stop`.

    They are the end of a row, whole rows, and the beginning of a row. Each comes with the place of its first element.
    """
    start, stop = max(start, rows.row * width), min(stop, (rows.row + rows.box.shape[0]) * width)
    if start >= stop:
        return
    edges = {start, min(stop, start + -start % width), max(start, stop - stop % width), stop}
    for first, last in itertools.pairwise(sorted(edges)):
        row, column = divmod(first, width)
        corner = [origin + step for origin, step in zip(rows.box.start, (row - rows.row, column), strict=False)]
        shape = max(1, (last - first) // width), min(width, last - first)
        yield first, Box.at(corner, shape[: len(corner)])
