"""Lets the refit backend also take the calls of vLLM's own routes, which a trainer from vLLM's factory makes.

Those calls may go to many replicas alike, so each replica names itself. And they do not pass `worker.py`: vLLM stops
reading its ranks' replies at the first exception, and would give the rest to later calls. So only the last rank raises.
"""

import json
import os
import secrets
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from vllm.config import set_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.distributed.weight_transfer.base import WeightTransferInitInfo

from pitstop.engines.common.quantization import quantization_of
from pitstop.engines.common.served_model import served_config
from pitstop.engines.vllm.backend import AttachInfo, RefitBackend
from pitstop.engines.vllm.data_parallel import core_count
from pitstop.messages import EngineInfo
from pitstop.models.same_model import check_same_config
from pitstop.models.tensors import check_range
from pitstop.refit import RefitError
from pitstop.refit.layout.shards import dtype_name

_ONLY_TP = "it uses data or pipeline parallelism; run several TP servers instead"


@dataclass
class FactoryAttachInfo(WeightTransferInitInfo):
    """Tells the workers of any number of replicas which publisher to attach to."""

    address: str
    timeout_s: float
    config: str | None  # the JSON of the trainer's model config, if it is known


class FactoryBackend(RefitBackend):
    """Is the backend that vLLM knows as `pitstop`. It passes the calls of Pitstop's own routes on unchanged."""

    def parse_init_info(self, init_dict: dict[str, Any]) -> Any:
        return super().parse_init_info(init_dict) if "replica" in init_dict else FactoryAttachInfo(**init_dict)

    def init_transfer_engine(self, attach: Any) -> None:
        if not isinstance(attach, FactoryAttachInfo):
            return super().init_transfer_engine(attach)
        if core_count() > 1:  # the cores may be in different passes, where a collective would never end
            if get_tp_group().is_last_rank:
                raise RefitError(_ONLY_TP)
            return None
        own = f"vLLM on {socket.gethostname()} (pid {os.getpid()}, {secrets.token_hex(2)})"
        name = self.refit_worker.from_all_ranks(own)[0]
        return self._raising_last(lambda: self._attach(attach, name))

    def update_weights(self, update_info: dict[str, Any]) -> None:
        if "peaks" not in update_info:
            return super().update_weights(update_info)
        return self._raising_last(lambda: self._commit(update_info["version"], update_info["peaks"]))

    def _attach(self, attach: FactoryAttachInfo, name: str) -> None:
        if self.parallel_config.world_size_across_dp != self.parallel_config.tensor_parallel_size:
            raise RefitError(_ONLY_TP)
        if attach.config:
            import transformers

            model = self.model_config
            overrides = model.hf_overrides if isinstance(model.hf_overrides, dict) else None
            config = served_config(model.model, model.revision, overrides)
            served = EngineInfo(1, dtype_name(model.dtype), config, quantization_of(config))
            check_same_config(served, transformers.AutoConfig.for_model(**json.loads(attach.config)), "the server")
        with set_current_vllm_config(self.vllm_config):  # some loaders read it
            super().init_transfer_engine(AttachInfo(attach.address, name, attach.timeout_s))

    def _commit(self, version: int, peaks: dict[str, float]) -> None:
        check_range(peaks, dtype_name(self.model_config.dtype))
        if self.device.type == "cuda":  # the trainer need not have paused the engine
            torch.cuda.synchronize(self.device)
        super().update_weights({"version": version})

    def _raising_last(self, step: Callable[[], None]) -> None:
        """Runs the step, and raises on the replica's last rank if it failed on any. It is a collective."""
        problem = None
        try:
            step()
        except Exception as error:
            problem = f"{error!s:.600}" or type(error).__name__  # vLLM's loader goes on to list all the parameters
        problems = dict.fromkeys(filter(None, self.refit_worker.from_all_ranks(problem)))
        if problems and dist.get_rank() == dist.get_world_size() - 1:
            raise RefitError("; ".join(problems))
