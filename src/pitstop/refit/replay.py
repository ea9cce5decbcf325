"""The write itself: staged shards into a wired destination."""

from collections.abc import Iterator, Sequence

import torch

from pitstop.refit.boxes import Box
from pitstop.refit.copies import Copies
from pitstop.refit.shards import Shard, by_name
from pitstop.refit.wiring import Catalog, Destination, Wiring


class Replay:
    """Built while the engine still generates, and good for every version that is staged in the same memory."""

    def __init__(self, destination: Destination, wiring: Wiring, catalog: Catalog, staged: Sequence[Shard]) -> None:
        self._destination, self._wiring, self._catalog = destination, wiring, catalog
        self._staged = by_name(staged)
        self._copies = Copies(wiring.copies, self._staged)

    def run(self) -> None:
        with torch.inference_mode():
            for view, value in self._wiring.fills:
                view.fill_(value)
        self._copies.run()
        if self._wiring.native:
            self._destination.load(self._whole_tensors())
            if torch.cuda.is_initialized():
                torch.cuda.current_stream().synchronize()

    def _whole_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Fresh tensors, one at a time: a loader may keep or change what it is given."""
        for name in self._wiring.native:
            device = self._staged[name][0].data.device if name in self._staged else None
            whole = torch.empty(self._catalog.shapes[name], dtype=self._catalog.dtypes[name], device=device)
            Copies([Shard(name, Box.whole(whole.shape), whole)], self._staged).run()
            yield name, whole
