"""Replays decoding steps as CUDA graphs, because launching their kernels from Python takes longer than running them."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

import torch

K = TypeVar("K", bound=Hashable)
MAX_GRAPHS = 128


class Graphs(Generic[K]):
    """Calls `step` the first time that it meets a key, and replays those kernels afterwards.

    The step must read and write only memory that stays where it is, until `clear`.
    """

    def __init__(self, step: Callable[[K], None], device: torch.device) -> None:
        self._step = step
        # torch hands out the streams of each priority in turn, and a refit's would be recorded if it got this one.
        self._stream = torch.cuda.Stream(device, priority=-1)
        self.clear()

    def __call__(self, key: K) -> None:
        if key in self._graphs:
            self._graphs.move_to_end(key)
            self._graphs[key].replay()
            return
        self._step(key)  # which also sets up whatever libraries cannot while they are recorded
        self._graphs[key] = self._record(key)
        if len(self._graphs) > MAX_GRAPHS:
            self._graphs.popitem(last=False)

    def try_out(self, key: K) -> None:
        """Raises if the step waits for the device, which a graph cannot. No other thread may be using the GPU."""
        self._step(key)
        with _no_waiting():
            self._record(key)
        self.clear()

    def clear(self) -> None:
        self._graphs: OrderedDict[K, torch.cuda.CUDAGraph] = OrderedDict()
        self._pool = torch.cuda.graph_pool_handle()  # a pool ends with its last graph

    def _record(self, key: K) -> torch.cuda.CUDAGraph:
        """Records a step. `torch.cuda.graph` would wait for the whole device, and so for a version being staged."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            # Any thread may map or free a snapshot meanwhile, even this one when it collects garbage.
            graph.capture_begin(self._pool, capture_error_mode="relaxed")
            try:
                self._step(key)
            finally:
                graph.capture_end()
        return graph


@contextmanager
def _no_waiting() -> Iterator[None]:
    """Makes torch raise before it waits for the device, which would leave a recording broken."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
