"""Refits one rank's weights from a publisher, and frees their memory on request."""

from collections.abc import Callable, Iterable

import torch
from torch import nn

from pitstop.engines.common.inspector import Inspector
from pitstop.engines.common.lora import Adapter
from pitstop.errors import WorkerError
from pitstop.inspection import Inspect, RankReading
from pitstop.refit.model.inventory import Weights
from pitstop.refit.receiver.worker import RefitWorker


class RankWeights:
    """Implements `ServedWeights` for one rank.

    Only `parameters` are released, so buffers that no refit carries, such as rotary tables, stay as they are. With an
    `adapter`, refits write only that. None brings the base back, so it is then never released.
    """

    def __init__(
        self,
        weights: Weights,
        parameters: Iterable[nn.Parameter],
        refit_worker: RefitWorker | None = None,
        before_release: Callable[[], None] = lambda: None,
        adapter: Adapter | None = None,
    ) -> None:
        self._weights, self._parameters = (adapter, []) if adapter else (weights, list(parameters))
        self._refit_worker = refit_worker or RefitWorker()
        self._inspector = Inspector(self._refit_worker, weights, adapter=adapter)
        self._before_release = before_release
        self._released: dict[torch.UntypedStorage, int] = {}
        for parameter in self._parameters:
            if not parameter.untyped_storage().resizable():  # it is mapped from the checkpoint's file
                parameter.data = parameter.data.clone()

    @property
    def whole(self) -> bool:
        return not self._refit_worker.torn

    def attach(self, address: str, replica: str, timeout_s: float) -> None:
        self._need_memory("an attach")
        self._refit_worker.attach(self._weights, None, address, replica, timeout_s)

    def commit(self, version: int) -> None:
        self._need_memory("a commit")
        self._refit_worker.commit(version)

    def inspect(self, request: Inspect) -> list[RankReading]:
        return self._refit_worker.from_all_ranks(self._inspector.read(request))

    def release(self) -> None:
        self._before_release()
        self._refit_worker.discard()
        # The receiver has views of the parameters, so the storage itself must shrink for the memory to be free.
        for storage in (parameter.untyped_storage() for parameter in self._parameters):
            self._released.setdefault(storage, storage.nbytes())
            storage.resize_(0)
        torch.cuda.empty_cache()

    def restore(self) -> None:
        if not self._released:
            return
        for storage, nbytes in self._released.items():
            storage.resize_(nbytes)
        self._released = {}
        for parameter in self._parameters:  # so that anything a commit misses cannot pass for a weight
            parameter.detach().fill_(torch.nan if parameter.is_floating_point() else 0)

    def _need_memory(self, purpose: str) -> None:
        if self._released:
            raise WorkerError(f"the weights' memory is released; restore it before {purpose}")
