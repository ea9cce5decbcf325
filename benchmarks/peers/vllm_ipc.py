"""vLLM's own weight transfer over CUDA IPC, into a server that Pitstop also refits.

One GPU has no room for two servers of this size, so the workers of one hold both backends and switch between them.
"""

import dataclasses

import requests
from vllm.distributed.weight_transfer.base import ModuleSource
from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.ipc_engine import IPCTrainerInitInfo, IPCTrainerWeightTransferEngine

from pitstop.engines.vllm.worker import WorkerExtension


class BothBackends(WorkerExtension):
    def switch_backend(self):
        if not hasattr(self, "other_backend"):
            ours = self.weight_transfer_engine
            config = dataclasses.replace(ours.config, backend="ipc")
            self.other_backend = WeightTransferEngineFactory.create_engine(
                config, self.vllm_config, self.device, ours.model
            )
            self.other_backend.refit_worker = ours.refit_worker  # which `/resume` asks whether the weights are whole
        self.weight_transfer_engine, self.other_backend = self.other_backend, self.weight_transfer_engine


class Sender(HTTPVLLMWeightSyncClient):
    """Sends weights tensor by tensor, or packed into buffers of `packed_mb`. Running requests keep their cache."""

    def __init__(self, url, token, weights, packed_mb):
        super().__init__(url)
        self._session, self.named_parameters = requests.Session(), weights.items
        self._session.headers["Authorization"], self._session.trust_env = f"Bearer {token}", False
        packing = {"packed": True, "packed_buffer_size_bytes": packed_mb << 20} if packed_mb else {}
        info = IPCTrainerInitInfo(rank=0, **packing)
        self._engine = IPCTrainerWeightTransferEngine.trainer_init(info, client=self, source=ModuleSource(self))

    def send(self):
        self._post("pause?mode=keep&clear_cache=false")
        self._engine.send_weights()
        self._post("resume")

    def _post(self, path, json=None):
        reply = self._session.post(f"{self.base_url}/{path}", json=json, timeout=self.timeout)
        assert reply.ok, reply.text
