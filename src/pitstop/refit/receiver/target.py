"""Writes a publisher's tensors into a receiver's model, and notices when that model's tensors are replaced."""

import math
from collections.abc import Callable, Iterable, Iterator

import torch

from pitstop.refit.errors import RefitError, listing
from pitstop.refit.layout.boxes import Box
from pitstop.refit.layout.shards import Shard, Shards, by_name
from pitstop.refit.model.load_plan import Catalog, Destination
from pitstop.refit.ops.copies import Copies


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
        self.unloaded: list[str] = []  # the staged version's tensors that the engine's loader has yet to be given

    def expect_a_version(self) -> None:
        self.unloaded = list(self.load_plan.native)

    def orphans(self) -> list[str]:
        """Returns the names of the tensors that are copied into memory which the model no longer computes with."""
        live = {tensor.untyped_storage().data_ptr() for tensor in self._destination.tensors()} - {0}
        views = (view for views in self.views.values() for view in views if view.box.numel)
        return [view.name for view in views if view.data.untyped_storage().data_ptr() not in live]

    def track_changes(self) -> None:
        """Makes the load plan again if something has replaced the model's tensors."""
        if self._destination.addresses() != self.addresses:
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

    def copies_from(self, sources: Shards) -> tuple[Copies, list[int] | None]:
        """Returns the copies into the model, and the `addresses` that they are valid for.

        Those are None if the tensors are elsewhere just now, as when an engine has released its memory.
        """
        in_place = self._destination.addresses() == self.addresses
        copies = Copies(self.load_plan.copies, sources)
        return copies, self.addresses if in_place and self._destination.addresses() == self.addresses else None

    def views_for(self, sources: Iterable[Shard]) -> list[Shard]:
        return [view for name in dict.fromkeys(shard.name for shard in sources) for view in self.views.get(name, ())]

    def write(self, copy: Callable[[], None], assemble: Callable[[Shard], None]) -> None:
        """Writes a version. `copy` fills the load plan's views, and `assemble` one whole tensor for the loader."""
        with torch.inference_mode():
            for view, value in self.load_plan.fills:
                view.fill_(value)
        copy()
        if self.load_plan.native:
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
