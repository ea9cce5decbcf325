"""Plugs a RefitWorker into each of vLLM's workers as a weight-transfer backend."""

from dataclasses import dataclass
from typing import Any

from vllm.distributed import get_tp_group
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferInitInfo, WeightTransferUpdateInfo

from pitstop.engines.common.served_model import with_shapes_of
from pitstop.engines.vllm.refusals import check_settings
from pitstop.engines.vllm.repacking import check_not_repacked
from pitstop.refit.receiver.worker import RefitWorker


@dataclass
class AttachInfo(WeightTransferInitInfo):
    """Tells a worker which publisher to attach to."""

    address: str
    replica: str
    timeout_s: float


@dataclass
class CommitInfo(WeightTransferUpdateInfo):
    """Tells a worker which version to commit."""

    version: int


class RefitBackend(WeightTransferEngine):
    """Traces the model's own loader on attach, and writes each version into the weights in place."""

    init_info_cls, update_info_cls = AttachInfo, CommitInfo
    supports_draft_weight_update = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.refit_worker = RefitWorker(get_tp_group().cpu_group)
        self.released = False  # whether the worker has given up its memory
        self._loader = with_shapes_of(self.model_config.model, self.model.load_weights)

    def init_transfer_engine(self, attach: AttachInfo) -> None:
        check_settings(self.vllm_config)
        check_not_repacked(self.model)
        self.refit_worker.attach(self.model, self._loader, attach.address, attach.replica, attach.timeout_s)

    def receive_weights(self, commit: CommitInfo) -> None:
        self.refit_worker.commit(commit.version)

    def start_weight_update(self) -> None:
        """Does nothing. vLLM's layerwise reload would leave parameters without storage if a write failed."""

    def finish_weight_update(self) -> None:
        """Does nothing: the attach has checked that nothing is derived from the weights."""

    def shutdown(self) -> None:
        """Does nothing: a RefitWorker detaches by itself when its publisher closes."""
