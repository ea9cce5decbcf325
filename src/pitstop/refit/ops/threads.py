"""Runs work that lets go of the interpreter lock, such as copying, hashing and compressing, on pools of threads."""

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import TypeVar

import torch

T = TypeVar("T")
R = TypeVar("R")
THREADS = min(8, len(os.sched_getaffinity(0)))
_NAME = "pitstop-refit"


def start(function: Callable[[T], R], item: T, device: torch.device, lane: str = "") -> Future[R]:
    """Runs `function` on a thread, on the caller's stream of `device`. Each `lane` has its own pool and queue."""
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def run() -> R:
        if stream:
            torch.cuda.set_stream(stream)
        with torch.inference_mode():
            return function(item)

    return _pool(lane).submit(run)


def spread(function: Callable[[T], R], items: Sequence[T], device: torch.device, lane: str = "") -> list[R]:
    """Maps `function` over the items on a pool's threads, and waits for all of them."""
    if threading.current_thread().name.startswith(_NAME):  # it could wait for ever for a thread to be free
        return list(map(function, items))
    started = [start(function, item, device, lane) for item in items]
    wait(started)  # also after an error, so that nothing goes on writing
    return [future.result() for future in started]


@functools.cache
def _pool(lane: str) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(THREADS, _NAME + lane, _work_alone)


def _work_alone() -> None:
    """Stops torch from splitting this thread's copies between more threads.

    Those would wait for each other, and on cores that an engine or a trainer is using, every such wait can take a time
    slice. `torch.set_num_threads` would affect other threads.
    """
    torch.get_num_threads()  # torch sets a thread's own number when it is first asked
    with suppress(AttributeError):  # a build without OpenMP
        ctypes.CDLL(torch._C.__file__).omp_set_num_threads(1)


os.register_at_fork(after_in_child=_pool.cache_clear)
