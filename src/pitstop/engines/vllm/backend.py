"""Plugs a RefitWorker into each of vLLM's workers as a weight-transfer backend."""

from dataclasses import dataclass
from typing import Any

from vllm.config import set_current_vllm_config
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferInitInfo, WeightTransferUpdateInfo

from pitstop.engines.common.inspector import Inspector
from pitstop.engines.common.lora import Adapter, adapt_by_tracing
from pitstop.engines.common.served_model import with_shapes_of
from pitstop.engines.vllm.data_parallel import replica_group
from pitstop.engines.vllm.plugin import LORA_KEY
from pitstop.engines.vllm.refusals import check_settings
from pitstop.engines.vllm.repacking import derived_weights
from pitstop.messages import LoraSpec
from pitstop.refit import RefitError
from pitstop.refit.model.derived import DerivedWeights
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


def _copy_expert_maps_to_the_host(model: Any) -> None:
    """Has the loader look up this rank's experts in a list, and not in a buffer of the model.

    A trace takes such a read for a computation, so every rank would fetch every expert. A release also unmaps it.
    """
    for layer in model.modules():
        if (manager := getattr(layer, "expert_map_manager", None)) and manager.expert_map is not None:
            manager.map_global_to_local = manager.expert_map.tolist().__getitem__


class RefitBackend(WeightTransferEngine):
    """Traces the model's own loader on attach, and writes each version into the weights in place."""

    init_info_cls, update_info_cls = AttachInfo, CommitInfo
    supports_draft_weight_update = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.refit_worker = RefitWorker(replica_group(self.parallel_config))
        _copy_expert_maps_to_the_host(self.model)
        self.released = False  # whether the worker has given up its memory
        self._loader = with_shapes_of(self.model_config.model, self.model.load_weights)
        self.adapter: Adapter | None = None
        self._derived: DerivedWeights | None = None
        self._refusal = ""  # it waits for an attach, since a teacher has none
        with set_current_vllm_config(self.vllm_config):  # vLLM has yet to compile the model, or to release its memory
            if lora := self.vllm_config.additional_config.get(LORA_KEY):
                spec = LoraSpec.model_validate(lora)
                self.adapter = adapt_by_tracing(spec, self.model, self._loader, self.model_config.dtype)
            else:
                try:
                    self._derived = derived_weights(self.model, self.model_config.dtype)
                except RefitError as error:
                    self._refusal = str(error)

    def init_transfer_engine(self, attach: AttachInfo) -> None:
        check_settings(self.vllm_config)
        if self._refusal:
            raise RefitError(self._refusal)
        weights, loader = (self.adapter, None) if self.adapter else (self.model, self._loader)
        self.refit_worker.attach(weights, loader, attach.address, attach.replica, attach.timeout_s, self._derived)

    def receive_weights(self, commit: CommitInfo) -> None:
        self.refit_worker.commit(commit.version)

    def inspector(self) -> Inspector:
        moves_experts = self.vllm_config.parallel_config.enable_eplb
        doubt = "enable_eplb moves its experts" if moves_experts else self._refusal or None
        return Inspector(self.refit_worker, self.model, self._loader, self.adapter, self._derived, doubt)

    def start_weight_update(self) -> None:
        """Does nothing. vLLM's layerwise reload would leave parameters without storage if a write failed."""

    def finish_weight_update(self) -> None:
        """Does nothing: the commit has refreshed what is derived from the weights."""

    def shutdown(self) -> None:
        """Does nothing: a RefitWorker detaches by itself when its publisher closes."""
