"""Runs the trainer's and the engine's side of a refit, each in a process of its own."""

import ctypes
import multiprocessing
import os
import pickle
import time
from contextlib import contextmanager
from pathlib import Path

import torch
import xxhash

from benchmarks.refits.results import resident, timed
from pitstop.refit import Publisher, Receiver, transports
from pitstop.refit.net.hosts import LOOPBACK
from tests.support.tensors import nudge

_NEW_NETWORK = 0x40000000


class Side:
    """Holds one process's weights. Times are `perf_counter`'s, which all processes of a host share."""

    def __init__(self, shapes):
        self.weights = {
            name: torch.empty(shape, dtype=torch.bfloat16).fill_(os.getpid()) for name, shape in shapes.items()
        }
        self.change(1)
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak
        self._resident = resident("VmRSS")

    def change(self, share):
        if share < 1:
            nudge(self.weights, share)
            return
        noise = torch.empty(1 << 20, dtype=torch.int16).random_(-(2**15), 2**15)
        for tensor in self.weights.values():
            for part in tensor.view(-1).view(torch.int16).split(len(noise)):
                part += noise[: len(part)] if len(part) > 4096 else 1

    def checksum(self):
        total = xxhash.xxh3_64()
        for tensor in self.weights.values():
            total.update(tensor.view(torch.uint8).numpy().data)
        return total.intdigest()

    def memory(self):
        return resident("VmHWM") - self._resident


class Trainer(Side):
    """Publishes its weights."""

    def open(self, transport, options):
        self._publisher = Publisher(self.weights, transport, **options)
        return self._publisher.address

    def refit(self):
        began = time.perf_counter()
        self._publisher.publish()
        return began, time.perf_counter()


class Engine(Side):
    """Receives into its weights."""

    def open(self, address):
        self._receiver = Receiver(self.weights, address, timeout_s=900)

    def refit(self):
        self._receiver.stage((self._receiver.version or 0) + 1)
        paused = time.perf_counter()
        report = self._receiver.commit()
        return paused, time.perf_counter(), report.bytes


class Buffer:
    """Holds bytes that NIXL can read, or read into."""

    def __init__(self, nbytes):
        self._transport = transports.find("nixl")(transports.Settings(LOOPBACK))
        self._region = self._transport.allocate(nbytes, torch.device("cpu"))

    def handle(self):
        return self._region.handle

    def read(self, handle):
        read = transports.Read("the owner", handle, [transports.Span(0, 0, len(self._region.data))], None, {})
        reader = self._transport.reader(torch.device("cpu"))
        return timed(lambda: reader.copy([read], self._region, {handle}, transports.Deadline(60)))


class Verl(Side):
    """Sends or receives with verl's checkpoint engine."""

    def open(self, role, bucket_mb, calm):
        from benchmarks.peers import verl_nixl

        torch.set_num_threads(1)  # it is faster so, beside its progress thread
        self._peer = getattr(verl_nixl, role)(self.weights, bucket_mb, calm)
        return pickle.dumps(self._peer.card())  # the process in between does not import verl

    def connect(self, card):
        self._peer.connect(pickle.loads(card))

    def refit(self):
        began = time.perf_counter()
        self._peer.refit()
        return began, time.perf_counter()


class Remote:
    """Calls the methods of a `Side` in another process."""

    def __init__(self, pipe):
        self._pipe = pipe

    def start(self, method, *arguments):
        """Returns the function that waits for its result."""
        self._pipe.send((method, arguments))
        return self._pipe.recv

    def __call__(self, method, *arguments):
        return self.start(method, *arguments)()


@contextmanager
def remote(side, shapes, host=None):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, side, shapes, host))
    process.start()
    theirs.close()
    try:
        yield Remote(ours)
    finally:
        process.kill()
        process.join()


def _serve(pipe, side, shapes, host):
    if host:
        with Path("/run/netns", host.namespace).open() as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), _NEW_NETWORK) == 0
        os.environ |= {"UCX_TLS": "tcp", "UCX_NET_DEVICES": host.interface}  # or the bytes would bypass the link
    side = side(shapes)
    while True:
        method, arguments = pipe.recv()
        pipe.send(getattr(side, method)(*arguments))
