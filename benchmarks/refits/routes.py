"""Times the routes by which a version reaches a GPU when it is not simply mapped, between two processes on one GPU."""

import os

import torch

from benchmarks.refits.models import config_of, shapes_of
from benchmarks.refits.one_host import Pitstop, size
from benchmarks.refits.results import floor, repeated, row, timed
from benchmarks.refits.sides import Engine, Trainer, remote
from pitstop.refit import Publisher
from pitstop.refit.model.inventory import StateDictView
from pitstop.refit.ops.digest import method_for, tensor_digester
from pitstop.trainers.offload import HostCopies

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
MAPPED = "cuda_ipc" if DEVICE.type == "cuda" else "shm"
ROUTES = {
    "mapped": (MAPPED, {}),
    "streamed from an offloaded trainer": (MAPPED, {"mode": "streamed"}),
    "NIXL, staged on the GPU": ("nixl", {}),
    "NIXL, staged on the host": ("nixl", {"stage_on_host": True}),
    "NIXL, with UCX's own choice": ("nixl", {}),
}


class _OnDevice:
    """Holds one process's weights on the GPU, if there is one."""

    def __init__(self, shapes):
        self.weights = {name: torch.randn(shape, dtype=torch.bfloat16, device=DEVICE) for name, shape in shapes.items()}
        self._host = HostCopies()

    def checksum(self):
        self._host.onload()
        tensors = list(self.weights.values())
        return tuple(tensor_digester(tensors, [torch.bfloat16] * len(tensors), [method_for(DEVICE)] * len(tensors))())

    def set_variables(self, variables):
        os.environ.update(variables)


class _Trainer(_OnDevice, Trainer):
    """Publishes its weights, and offloads those that are streamed."""

    def open(self, transport, options):
        self._publisher = Publisher(StateDictView(self.weights, self._host.view), transport, delta="off", **options)
        return self._publisher.address

    def change(self, share):
        timed(lambda: [tensor.neg_() for tensor in self.weights.values()])
        if self._publisher.mode == "streamed":
            self._host.offload(self.weights.values())

    def close(self):
        self._publisher.close()


class _Engine(_OnDevice, Engine):
    """Receives into its weights."""

    def close(self):
        self._receiver.close()


def _over_pcie(nbytes, repeats):
    source = torch.empty(nbytes, dtype=torch.uint8, pin_memory=DEVICE.type == "cuda")
    target = torch.empty_like(source, device=DEVICE)
    return row("one copy from pinned memory", repeated(lambda: {"stall": timed(lambda: target.copy_(source))}, repeats))


def routes(options):
    shapes = shapes_of(config_of("Qwen3-1.7B", options.tiny))
    with remote(_Trainer, shapes) as trainer, remote(_Engine, shapes) as engine:
        trainer("checksum")
        engine("checksum")
        yield floor(size(shapes), DEVICE, options.repeats)
        yield _over_pcie(size(shapes), options.repeats)
        for label, (transport, settings) in ROUTES.items():
            if "own choice" in label:
                for side in (trainer, engine):
                    side("set_variables", {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "auto"})
            engine("open", trainer("open", transport, settings))
            yield row(label, repeated(Pitstop(trainer, [engine], 0).refit, options.repeats))
            engine("close")
            trainer("close")
