"""Reads a rank's live weights for `pitstop verify`, and remembers which prompts its server has lately been given."""

import logging
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from pitstop.engines.common.lora import Adapter
from pitstop.inspection import PROMPT_TOKENS, Inspect, RankReading, Rows, Slice, Suspect, is_probe, row_sums
from pitstop.refit.errors import RefitError, listing
from pitstop.refit.layout.shards import dtype_name, dtype_named
from pitstop.refit.model.derived import DerivedWeights
from pitstop.refit.model.load_plan import Catalog, NamedDestination
from pitstop.refit.model.trace import Loader, TracedDestination
from pitstop.refit.ops.digest import method_for, tensor_digester
from pitstop.refit.receiver.worker import RefitWorker

log = logging.getLogger("pitstop")
_ROWS_SENT = 16  # of each suspect
_PROMPTS_KEPT, _PROMPTS_SENT = 256, 8


@dataclass(frozen=True)
class Inspector:
    """Reads one rank's weights. It makes load plans of its own, so it needs no refit before it and disturbs none.

    `model` and `loader` are as for a receiver. A `doubt` says why the weights may lie otherwise than they were loaded.
    """

    refit_worker: RefitWorker
    model: Any
    loader: Loader | None = None
    adapter: Adapter | None = None
    derived: DerivedWeights | None = None
    doubt: str | None = None

    def read(self, request: Inspect) -> RankReading:
        """Digests the places that a checkpoint would be loaded into. Call it on the engine's thread.

        It does not raise, since the other ranks may be waiting for this one's answer.
        """
        scale = self.adapter.scale if self.adapter else None
        reading = RankReading(version=self.refit_worker.version, adapter_scale=scale, doubt=self.doubt)
        try:
            return reading if self.adapter and not request.adapter else self._filled_in(reading, request)
        except RefitError as error:  # vLLM's loader goes on to list all the model's parameters
            words = str(error).replace("the publisher", "the checkpoint").replace("the published", "its")
            return replace(reading, misfit=textwrap.shorten(words, 300))
        except Exception as error:
            log.exception("could not read the weights")
            cause = f"{type(error).__name__}: {error!s:.300}"
            return replace(reading, misfit=cause, doubt=f"reading them failed with {cause}")

    def _filled_in(self, reading: RankReading, request: Inspect) -> RankReading:
        def catalog(names: Iterable[str]) -> Catalog:
            shapes = {name: request.shapes[name] for name in names}
            return Catalog(shapes, {name: dtype_named(request.dtypes[name]) for name in shapes}, {})

        derived, factors = self.derived.names if self.derived else frozenset(), set(request.adapter)
        model = TracedDestination(self.model, self.loader, derived) if self.loader else NamedDestination(self.model)
        load_plan = model.plan_load(catalog(name for name in request.shapes if name not in factors))
        copies = load_plan.copies
        if self.adapter:
            copies = [*copies, *NamedDestination(self.adapter).plan_load(catalog(request.adapter)).copies]
        held = [
            (Slice(name, box, dtype_name(data.dtype), method_for(data.device)), data)
            for name, box, data in copies
            if box.numel
        ]
        views, methods = [data for _, data in held], [each.method for each, _ in held]
        digests = tensor_digester(views, [view.dtype for view in views], methods)()
        if rewritten := sorted(derived & load_plan.filled):
            reading = replace(reading, doubt=f"the engine rewrites {listing(rewritten, 2)} after loading")
        return replace(
            reading,
            digests=[(each, digest) for (each, _), digest in zip(held, digests, strict=True)],
            transformed=load_plan.native,
            rows=list(_differing_rows(held, request.suspects)),
            derived=sorted(derived - load_plan.filled),
        )


def _differing_rows(held: Sequence[tuple[Slice, torch.Tensor]], suspects: Sequence[Suspect]) -> Iterator[Rows]:
    expected = {suspect.slice: suspect.sums for suspect in suspects}
    for each, data in held:
        if each in expected:
            numbers = np.flatnonzero(np.not_equal(row_sums(data), expected[each])).tolist()
            matrices = torch.atleast_2d(data)
            first = {n: matrices[np.unravel_index(n, matrices.shape[:-1])] for n in numbers[:_ROWS_SENT]}
            yield Rows(each, len(numbers), {number: _bytes_of(row) for number, row in first.items()})


def _bytes_of(row: torch.Tensor) -> bytes:
    return torch.empty(row.shape, dtype=row.dtype, device="cpu").copy_(row).view(torch.uint8).numpy().tobytes()


class RecentPrompts:
    """Remembers how the latest distinct prompts began. A stale prefix cache shows only on prompts that it holds."""

    def __init__(self) -> None:
        self._prompts: dict[tuple[int, ...], None] = {}

    def add(self, prompt: Sequence[int]) -> None:
        if is_probe(prompt):
            return
        beginning = tuple(prompt[:PROMPT_TOKENS])
        self._prompts.pop(beginning, None)
        self._prompts[beginning] = None
        if len(self._prompts) > _PROMPTS_KEPT:
            del self._prompts[next(iter(self._prompts))]

    def some(self) -> list[list[int]]:
        """Returns a few, spread evenly from the oldest to the newest."""
        prompts = list(self._prompts)
        chosen = np.linspace(0, len(prompts) - 1, min(len(prompts), _PROMPTS_SENT)).round().astype(int)
        return [list(prompts[index]) for index in chosen]
