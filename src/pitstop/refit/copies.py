"""Copies between two sets of shards, worked out once and run in a few batched calls."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping

import torch

from pitstop.refit.shards import Shard


class Copies:
    """Fills each destination from the sources that overlap it, casting where dtypes differ."""

    def __init__(self, destinations: Iterable[Shard], sources: Mapping[str, list[Shard]]) -> None:
        # On a GPU a batched copy is one kernel only while all its tensors are dense and alike in dtype and device.
        self._batches: dict[Hashable, tuple[list[torch.Tensor], list[torch.Tensor]]] = defaultdict(lambda: ([], []))
        for destination in destinations:
            for source in sources.get(destination.name, ()):
                if box := source.box & destination.box:
                    to, of = destination.cut(box), source.cut(box)
                    kind = to.dtype, of.dtype, to.device, of.device, to.is_contiguous() and of.is_contiguous()
                    self._batches[kind][0].append(to)
                    self._batches[kind][1].append(of)

    def run(self) -> None:
        """Returns when the copies have landed."""
        with torch.inference_mode():
            for to, of in self._batches.values():
                torch._foreach_copy_(to, of)
        for device in {to[0].device for to, _ in self._batches.values() if to[0].is_cuda}:
            torch.cuda.current_stream(device).synchronize()
