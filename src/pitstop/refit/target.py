"""The model that a receiver writes to, wired to a publisher's tensors."""

from collections.abc import Callable, Iterable, Iterator

import torch

from pitstop.refit.boxes import Box
from pitstop.refit.copies import Copies
from pitstop.refit.errors import RefitError
from pitstop.refit.shards import Shard, Shards, by_name
from pitstop.refit.wiring import Catalog, Destination


class Target:
    def __init__(self, destination: Destination, catalog: Catalog) -> None:
        self._destination, self.catalog = destination, catalog
        self.wiring = destination.wire(catalog)
        self.views = by_name(self.wiring.copies)
        self.addresses = destination.addresses()
        devices = (shard.data.device for shard in self.wiring.copies if shard.data.is_cuda)
        self.device = next(devices, torch.device("cpu"))

    def follow_moves(self) -> None:
        """If the model's tensors have been replaced, makes `wiring` a new one that points at them."""
        if self._destination.addresses() != self.addresses:
            wiring = self._destination.wire(self.catalog)
            if wiring.needs(self.catalog) != self.wiring.needs(self.catalog):
                raise RefitError("the model's tensors have changed shape since the attach; attach again")
            self.wiring, self.views, self.addresses = wiring, by_name(wiring.copies), self._destination.addresses()

    def copies_from(self, sources: Shards) -> tuple[Copies, list[int] | None]:
        """The copies, and the `addresses` that they are good for: none, if the tensors are elsewhere just now, as when
        an engine has released its memory."""
        in_place = self._destination.addresses() == self.addresses
        copies = Copies(self.wiring.copies, sources)
        return copies, self.addresses if in_place and self._destination.addresses() == self.addresses else None

    def views_for(self, sources: Iterable[Shard]) -> list[Shard]:
        return [view for name in dict.fromkeys(shard.name for shard in sources) for view in self.views.get(name, ())]

    def write(self, copy: Callable[[], None], assemble: Callable[[Shard], None]) -> None:
        """`copy` fills the wired views, and `assemble` one whole tensor for the engine's loader."""
        with torch.inference_mode():
            for view, value in self.wiring.fills:
                view.fill_(value)
        copy()
        if self.wiring.native:
            self._destination.load(self._whole_tensors(assemble))
            if torch.cuda.is_initialized():
                torch.cuda.current_stream().synchronize()

    def _whole_tensors(self, assemble: Callable[[Shard], None]) -> Iterator[tuple[str, torch.Tensor]]:
        """Fresh tensors, one at a time: a loader may keep or change what it is given."""
        for name in self.wiring.native:
            whole = torch.empty(self.catalog.shapes[name], dtype=self.catalog.dtypes[name], device=self.device)
            assemble(Shard(name, Box.whole(whole.shape), whole))
            yield name, whole
            # The loader's loop variable would hold it until the next is assembled.
            if name not in self.wiring.kept and whole.untyped_storage().resizable():
                whole.untyped_storage().resize_(0)
