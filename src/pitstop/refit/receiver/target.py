"""Writes a publisher's tensors into a receiver's model, and notices when something else has changed that model."""

import math
from collections.abc import Callable, Iterable, Iterator

import torch

from pitstop.refit.errors import RefitError, listing
from pitstop.refit.layout.boxes import Box
from pitstop.refit.layout.buckets import aligned
from pitstop.refit.layout.shards import Shard, Shards, by_name
from pitstop.refit.model.load_plan import Catalog, Destination
from pitstop.refit.ops.copies import Copies

_ELEMENTS = 64  # compared in each view: few, because generation is paused meanwhile


class Target:
    """Holds the model that a receiver writes to, with its load plan, which it makes again when tensors are replaced."""

    def __init__(self, destination: Destination, catalog: Catalog) -> None:
        self._destination, self.catalog = destination, catalog
        self.load_plan = destination.plan_load(catalog)
        self.views = by_name(self.load_plan.copies)
        self.addresses = destination.addresses()
        self.dtypes = [view.data.dtype for view in self.load_plan.copies]  # a new list only once they differ
        devices = (shard.data.device for shard in self.load_plan.copies if shard.data.is_cuda)
        self.device = next(devices, torch.device("cpu"))
        self.settled: frozenset[str] = frozenset()  # tensors that never change and are in place, which `write` skips
        self._detector: OverwriteDetector | None = None
        self.unloaded: list[str] = []  # the staged version's tensors that the engine's loader has yet to be given

    def expect_a_version(self) -> None:
        self.unloaded = [name for name in self.load_plan.native if name not in self.settled]

    def orphans(self) -> list[str]:
        """Returns the names of the tensors that are copied into memory which the model no longer computes with."""
        live = {tensor.untyped_storage().data_ptr() for tensor in self._destination.tensors()} - {0}
        views = (view for views in self.views.values() for view in views if view.box.numel)
        return [view.name for view in views if view.data.untyped_storage().data_ptr() not in live]

    def unsettle(self) -> None:
        """Makes the next write include the tensors that never change."""
        self.settled, self._detector = frozenset(), None

    def settle(self) -> None:
        """Notes that a write has succeeded, so that later ones can skip the tensors that never change."""
        if self.catalog.fixed and not self._detector:
            settled = self.load_plan.skippable(self.catalog.fixed)
            self._detector = OverwriteDetector(
                (view.data for view in self.load_plan.copies if view.name in settled), self.device
            )
            self.settled = settled

    def track_changes(self) -> None:
        """Catches up with what others have done to the model: it may have been overwritten, or its tensors replaced."""
        if self._destination.addresses() != self.addresses:
            self.unsettle()
            load_plan = self._destination.plan_load(self.catalog)
            if load_plan.needs(self.catalog) != self.load_plan.needs(self.catalog):
                raise RefitError("the model's tensors have changed shape since the attach; attach again")
            self.load_plan, self.views, self.addresses = (
                load_plan,
                by_name(load_plan.copies),
                self._destination.addresses(),
            )
            if (dtypes := [view.data.dtype for view in load_plan.copies]) != self.dtypes:
                self.dtypes = dtypes
        elif self._detector and self._detector.saw_a_change():
            self.unsettle()

    def copies_from(self, sources: Shards, settled: frozenset[str]) -> tuple[Copies, list[int] | None]:
        """Returns the copies into the model, and the `addresses` that they are valid for.

        Those are None if the tensors are elsewhere just now, as when an engine has released its memory.
        """
        in_place = self._destination.addresses() == self.addresses
        copies = Copies((view for view in self.load_plan.copies if view.name not in settled), sources)
        return copies, self.addresses if in_place and self._destination.addresses() == self.addresses else None

    def views_for(self, sources: Iterable[Shard]) -> list[Shard]:
        return [view for name in dict.fromkeys(shard.name for shard in sources) for view in self.views.get(name, ())]

    def write(self, copy: Callable[[], None], assemble: Callable[[Shard], None]) -> None:
        """Writes a version. `copy` fills the load plan's views, and `assemble` one whole tensor for the loader."""
        with torch.inference_mode():
            for view, value in self.load_plan.fills:
                view.fill_(value)
        copy()
        if not self.settled.issuperset(self.load_plan.native):
            self._load(assemble)

    def _load(self, assemble: Callable[[Shard], None]) -> None:
        """Runs the engine's loader. What it computes has no digest, so a NaN in each view shows whether it wrote."""
        marks = [(name, view[(0,) * view.ndim]) for name, view in self.load_plan.loaded if view.is_floating_point()]
        with torch.inference_mode():
            for _, mark in marks:
                mark.fill_(torch.nan)
        self._destination.load(self._whole_tensors(assemble))
        if torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()
        if skipped := [name for name, mark in marks if math.isnan(mark.item())]:
            raise RefitError(f"the engine's loader did not write {listing(skipped)}, or wrote NaN")
        self.unloaded = []

    def _whole_tensors(self, assemble: Callable[[Shard], None]) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields fresh tensors, one at a time, because a loader may change what it is given, or hand it to a thread."""
        for name in self.load_plan.native:
            whole = torch.empty(self.catalog.shapes[name], dtype=self.catalog.dtypes[name], device=self.device)
            assemble(Shard(name, Box.whole(whole.shape), whole))
            yield name, whole


class OverwriteDetector:
    """Notices when something other than a refit has overwritten a model in place, which moves no tensor.

    It remembers how each view begins. That shows a reload, or memory that was freed and taken again at the same
    address, but not an edit to a few weights.
    """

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
