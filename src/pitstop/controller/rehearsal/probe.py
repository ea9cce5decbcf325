"""Runs one end of a timed refit, in the place of a trainer rank or of an engine rank."""

import asyncio
import logging
import sys
import time

import msgspec
import torch

from pitstop import rpc
from pitstop.messages import EngineSpec
from pitstop.refit import Publisher, Receiver
from pitstop.rpc import Empty

_TIMEOUT_S = 60


class OpenPublisher(msgspec.Struct):
    """Asks for a publisher of so many bytes."""

    transport: str
    nbytes: int
    bucket_mb: float
    nixl_plugin: str
    folder: str


class OpenReceiver(msgspec.Struct):
    """Asks for a receiver of so many bytes from that publisher."""

    address: str
    nbytes: int


class TransportProbe:
    """Publishes one tensor, or receives it. The receiver checks each bucket's digest, as in any refit."""

    def __init__(self, spec: EngineSpec) -> None:
        self._host, self._device = spec.host, torch.device("cuda", spec.gpus[0]) if spec.gpus else torch.device("cpu")
        if spec.gpus:
            torch.cuda.set_device(self._device)

    async def offer(self, request: OpenPublisher) -> str:
        self._allocate(request.nbytes)
        self._publisher = Publisher(
            {"all": self._tensor},
            request.transport,
            delta="off",
            bucket_mb=request.bucket_mb,
            nixl_plugin=request.nixl_plugin,
            host=self._host,
            folder=request.folder,
        )
        return self._publisher.address

    async def attach(self, request: OpenReceiver) -> Empty:
        self._allocate(request.nbytes)
        self._receiver = Receiver({"all": self._tensor}, request.address, _TIMEOUT_S)
        return Empty()

    async def publish(self, request: Empty) -> float:
        """Publishes new values, and returns the seconds that this took."""
        self._tensor += 1
        began = self._clock()
        self._publisher.publish()
        return self._clock() - began

    async def receive(self, request: Empty) -> float:
        """Stages and commits the newest version, and returns the seconds that this took."""
        began = self._clock()
        self._receiver.stage()
        self._receiver.commit()
        seconds = self._clock() - began
        self._receiver.verify()
        return seconds

    def _allocate(self, nbytes: int) -> None:
        self._tensor = torch.zeros(nbytes // 4, dtype=torch.int32, device=self._device)

    def _clock(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    probe = TransportProbe(spec := EngineSpec.model_validate_json(sys.argv[1]))
    routes: list[rpc.Handler] = [probe.offer, probe.attach, probe.publish, probe.receive]
    asyncio.run(rpc.serve({f"/{route.__name__}": route for route in routes}, spec.host))
