"""Wraps SGLang's weight-update session, which unpacks weights before they are written and repacks them after."""

from collections.abc import Callable
from typing import Any

from pitstop.engines.sglang.lora import adapter_of
from pitstop.refit.receiver.worker import RefitWorker


class UpdateSession:
    """Opens and closes SGLang's session around an update, if the model needs one.

    Only TensorRT-LLM's experts do. For any other model the session would repeat every step after loading on weights
    that have been through it, so `derived.py` takes its place.
    """

    def __init__(self, updater: Any, refit_worker: RefitWorker) -> None:
        self._updater, self._refit_worker = updater, refit_worker
        runner = updater.tp_worker.model_runner
        written = [] if adapter_of(runner) else runner.model.modules()
        methods = (getattr(layer, "quant_method", None) for layer in written)
        self.needed = any(getattr(method, "use_flashinfer_trtllm_moe", False) for method in methods)

    def around(self, update: Callable[[], Any]) -> Any:
        """Returns the reply of `update`, or that of the step that failed."""
        from sglang.srt.managers import io_struct
        from sglang.srt.managers.scheduler_components.weight_updater import _WeightUpdateSession

        updater = self._updater
        if not self.needed and updater._session is None:
            updater._session = _WeightUpdateSession(selector="all")  # the plugin's route asks only that there is one
            try:
                return update()
            finally:
                updater._session = None
        step = updater.begin_weight_update(io_struct.BeginWeightUpdateReqInput())
        if step.success:
            reply = update()
            step = updater.end_weight_update(io_struct.EndWeightUpdateReqInput())
            if step.success:
                return reply
            self._refit_worker.discard()
        return io_struct.PluginWeightUpdateReqOutput(success=False, message=step.message)
