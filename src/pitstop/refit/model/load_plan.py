"""A load plan says where each published box goes in a receiver's memory."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, Self

import torch

from pitstop.refit.errors import RefitError, listing
from pitstop.refit.layout.boxes import Box, Part
from pitstop.refit.layout.shards import Shard, dtype_named
from pitstop.refit.model.inventory import StateDictView, Weights
from pitstop.refit.net.messages import Offer


@dataclass(frozen=True)
class Catalog:
    """Lists the tensors that a publisher's ranks have between them. A tied one is in `shapes` under its first name."""

    shapes: Mapping[str, tuple[int, ...]]
    dtypes: Mapping[str, torch.dtype]
    aliases: Mapping[str, str]

    @classmethod
    def of(cls, offers: Sequence[Offer]) -> Self:
        tensors: dict[str, tuple[tuple[int, ...], str]] = {}
        for entry in (entry for offer in offers for entry in offer.held):
            if (known := tensors.setdefault(entry.name, (entry.shape, entry.dtype))) != (entry.shape, entry.dtype):
                raise RefitError(f"the publisher's ranks disagree on {entry.name}: {known}, {entry.shape, entry.dtype}")
        return cls(
            shapes={name: shape for name, (shape, _) in tensors.items()},
            dtypes={name: dtype_named(dtype) for name, (_, dtype) in tensors.items()},
            aliases={alias: name for offer in offers for alias, name in offer.aliases.items()},
        )


@dataclass
class LoadPlan:
    """Lists the writes that bring a published version into one model."""

    copies: list[Shard] = field(default_factory=list)  # each box, and the view it is copied into
    fills: list[tuple[torch.Tensor, float]] = field(default_factory=list)  # padding, set before the copies
    native: list[str] = field(default_factory=list)  # tensors that go whole through the engine's loader
    loaded: list[tuple[str, torch.Tensor]] = field(default_factory=list)  # views that the loader overwrites with them
    filled: set[str] = field(default_factory=set)  # the parameters and buffers that a traced loader writes

    def needs(self, catalog: Catalog) -> list[Part]:
        whole = [Part(name, Box.whole(catalog.shapes[name])) for name in self.native]
        return [Part(shard.name, shard.box) for shard in self.copies] + whole

    def unused(self, catalog: Catalog) -> list[str]:
        used = {shard.name for shard in self.copies}.union(self.native)
        return [name for name, shape in catalog.shapes.items() if name not in used and 0 not in shape]


class Destination(Protocol):
    """Describes a model that a receiver can write to."""

    def plan_load(self, catalog: Catalog) -> LoadPlan:
        """Returns a load plan, or raises unless each parameter is written exactly once. It changes no weight."""

    def addresses(self) -> list[int]:
        """Returns the tensors' addresses, cheaply. Once they differ, a load plan points at memory that was replaced."""

    def tensors(self) -> Iterable[torch.Tensor]:
        """Returns the tensors that the model has now, which are those that it computes with."""

    def load(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Passes the load plan's `native` tensors to the model's own loader."""


class NamedDestination:
    """Plans the load of a model whose tensors go by the publisher's names, so that no loader is needed."""

    def __init__(self, weights: Weights) -> None:
        self._state_dict = StateDictView(weights)

    def plan_load(self, catalog: Catalog) -> LoadPlan:
        own = self._state_dict.inventory()
        if own.shapes.keys() - catalog.shapes.keys() - catalog.aliases.keys():
            own = self._state_dict.inventory(catalog.shapes)  # a checkpoint may have another prefix, or stacked experts
        names = {name: [name] for name in own.shapes}
        for alias, name in own.aliases.items():
            names[name].append(alias)

        source_of, missing, untied, misshapen = {}, [], [], []
        for name, shape in own.shapes.items():
            sources = {catalog.aliases.get(tied, tied) for tied in names[name]} & catalog.shapes.keys()
            if not sources:
                missing.append(name)
            elif len(sources) > 1:
                untied.append(" and ".join(sorted(sources)))
            else:
                source_of[name] = source = sources.pop()
                if catalog.shapes[source] != shape:
                    misshapen.append(f"{name} ({list(catalog.shapes[source])} there, {list(shape)} here)")
        if missing:
            raise RefitError(f"the publisher has no {listing(missing)}; it has {listing(catalog.shapes, 3)}")
        if untied:
            raise RefitError(f"{listing(untied)} are tied here but separate tensors at the publisher")
        if misshapen:
            raise RefitError(f"the publisher has another shape for {listing(misshapen)}")
        if unreached := self._state_dict.unreached(own):
            raise RefitError(f"the module's state_dict does not give the memory of {listing(unreached)}")
        copies = [shard._replace(name=source_of[shard.name]) for shard in own.shards]
        integers = (shard.name for shard in copies if not shard.data.is_floating_point())
        if truncated := [name for name in integers if catalog.dtypes[name].is_floating_point]:
            raise RefitError(f"{listing(truncated)} are integers here, and floating-point at the publisher")
        return LoadPlan(copies)

    def addresses(self) -> list[int]:
        return self._state_dict.addresses()

    def tensors(self) -> Iterable[torch.Tensor]:
        return self._state_dict.tensors().values()

    def load(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        raise AssertionError("this load plan has no native tensors")
