"""Lets vLLM's API server drive the refit backend in each worker."""

import logging
import textwrap
from typing import Any

import torch
from vllm.config import set_current_vllm_config

from pitstop.engines.vllm.images import clear_deepstack
from pitstop.engines.vllm.inspection import read_worker
from pitstop.errors import WorkerError
from pitstop.refit import RefitError

log = logging.getLogger("pitstop")


class WorkerExtension:
    """Adds Pitstop's methods to each of vLLM's workers, through `--worker-extension-cls`."""

    def pitstop(self, step: str, body: dict[str, Any]) -> str | None:
        """Runs a step, and returns what went wrong, if anything.

        Were a rank to raise, vLLM would leave the other ranks' replies unread, and give them to the next call.
        """
        try:
            self.synchronize_device()  # type: ignore[attr-defined]
            _STEPS[step](self, body)
        except (RefitError, WorkerError) as error:
            return textwrap.shorten(str(error), 600)  # vLLM's loader goes on to list all the model's parameters
        except Exception as error:
            log.exception("%s failed", step)
            return f"{type(error).__name__}: {error}"
        return None

    def pitstop_gather(self, problems: list[str]) -> list[str]:
        """Returns the problems that all the replica's workers were given. It is a collective."""
        refit_worker = self.weight_transfer_engine.refit_worker  # type: ignore[attr-defined]
        if refit_worker.on_all_ranks(not problems):
            return []
        return [problem for each in refit_worker.from_all_ranks(problems) for problem in each]

    def pitstop_inspect(self, request: str) -> str | None:
        return read_worker(self, request)


def _attach(worker: Any, body: dict[str, Any]) -> None:
    with set_current_vllm_config(worker.vllm_config):  # some loaders read it
        worker.init_weight_transfer_engine(body)


def _commit(worker: Any, body: dict[str, Any]) -> None:
    _restore(worker, {})  # a run that was killed may have left the memory released
    worker.start_weight_update()
    worker.update_weights({"version": body["version"]})
    worker.finish_weight_update()


def _release(worker: Any, body: dict[str, Any]) -> None:
    """Does what `/sleep` does in a worker.

    The route itself is not used because its `/wake_up` also resumes, which would sample from empty weights.
    """
    if worker.device.type != "cpu" and not worker.model_config.enable_sleep_mode:
        raise WorkerError("it cannot release its memory; start it with enable_sleep_mode")
    backend = worker.weight_transfer_engine
    if not backend.released:
        backend.refit_worker.discard()
        backend.released = True
        if not backend.adapter:
            worker.sleep(level=2)
        elif worker.device.type != "cpu":  # no refit brings the base, so it stays
            worker.discard(("kv_cache",))
            torch.accelerator.empty_cache()


def _restore(worker: Any, body: dict[str, Any]) -> None:
    if worker.weight_transfer_engine.released:
        worker.wake_up()
        clear_deepstack(worker.get_model())
        worker.weight_transfer_engine.released = False


def _check_whole(worker: Any, body: dict[str, Any]) -> None:
    if worker.weight_transfer_engine.refit_worker.torn:
        raise WorkerError("the weights are not whole; the replica stays paused until a commit succeeds")


_STEPS = {"attach": _attach, "commit": _commit, "release": _release, "restore": _restore, "check_whole": _check_whole}
