"""Wraps SGLang's weight-update session, which unpacks weights before they are written and repacks them after."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pitstop.refit.receiver.worker import RefitWorker


class UpdateSession:
    """Opens and closes SGLang's session around an update, and learns whether the model needs one.

    A session visits every layer, and for most models does nothing. So the first is watched, and if no rank touched a
    weight, `needed` turns false.
    """

    def __init__(self, updater: Any, refit_worker: RefitWorker) -> None:
        self._updater, self._refit_worker = updater, refit_worker
        self._runners = runners = [runner for _, runner in updater._select_runners()]
        # These may repack with kernels that torch does not see, or depending on the weights' values.
        unseen = any(hasattr(each.model, "post_load_weights") or each.model_config.quantization for each in runners)
        self.needed: bool | None = True if unseen else None

    def around(self, update: Callable[[], Any]) -> Any:
        """Returns the reply of `update`, or that of the step that failed."""
        from sglang.srt.managers import io_struct

        updater = self._updater
        watch = _WeightWatch(self._runners) if self.needed is None else nullcontext()
        with watch:
            step = updater.begin_weight_update(io_struct.BeginWeightUpdateReqInput())
        if step.success:
            self._refit_worker.distrust_model()  # unpacking need not give back the values that were packed
            reply = update()
            with watch:
                step = updater.end_weight_update(io_struct.EndWeightUpdateReqInput())
            if step.success:
                if isinstance(watch, _WeightWatch):
                    self.needed = not self._refit_worker.on_all_ranks(not watch.saw_work)
                return reply
            self._refit_worker.discard()
        return io_struct.PluginWeightUpdateReqOutput(success=False, message=step.message)


class _WeightWatch(TorchDispatchMode):
    """Notes any operator that is given a weight."""

    def __init__(self, runners: list[Any]) -> None:
        super().__init__()
        self._weights = {p.untyped_storage().data_ptr() for runner in runners for p in runner.model.parameters()} - {0}
        self.saw_work = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.aten.detach.default:  # which is what reading `.data` comes to
            tensors = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor))
            self.saw_work |= any(tensor.untyped_storage().data_ptr() in self._weights for tensor in tensors)
        return func(*args, **(kwargs or {}))
