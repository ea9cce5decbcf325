"""Notices when something other than a refit has overwritten a model in place, which moves no tensor."""

from collections.abc import Iterable

import torch

from pitstop.refit.boxes import Box
from pitstop.refit.buckets import aligned
from pitstop.refit.copies import Copies
from pitstop.refit.shards import Shard

_ELEMENTS = 64  # of each view; it is asked while generation is paused


class Witness:
    """Remembers how each view begins. That shows a reload, or memory that was freed and taken again at the same
    address, but not an edit to a few weights."""

    def __init__(self, views: Iterable[torch.Tensor], device: torch.device) -> None:
        beginnings = [view[(0,) * (view.ndim - 1)][:_ELEMENTS] if view.ndim else view for view in views if view.numel()]
        sizes = [aligned(beginning.nbytes) for beginning in beginnings]
        self._now = torch.zeros(sum(sizes), dtype=torch.uint8, device=device)
        samples, sources = [], {}
        for index, (beginning, room) in enumerate(zip(beginnings, self._now.split(sizes), strict=True)):
            source = Shard(str(index), Box.whole(beginning.shape), beginning)
            samples.append(source._replace(data=room[: beginning.nbytes].view(beginning.dtype).view(beginning.shape)))
            sources[source.name] = [source]
        self._sample = Copies(samples, sources)
        self._sample.run()
        self._then = self._now.clone()

    def saw_a_change(self) -> bool:
        self._sample.run()
        return not torch.equal(self._now, self._then)
