"""Keeps tensors' contents in host memory while their own storage is freed."""

import weakref
from collections.abc import Iterable

import numpy as np
import torch

from pitstop.errors import WorkerError
from pitstop.refit import RefitError
from pitstop.refit.ops import driver, memory


class HostCopies:
    """Offloads tensors to host memory, and brings them back.

    Trainers keep parameters, gradients and optimizer shards as views of flat buffers. Emptying and refilling the
    storage under them keeps all those views joined, where moving each tensor would not. Pinning is slow, so a storage
    keeps its host buffer from one offload to the next.
    """

    def __init__(self) -> None:
        self._away: dict[torch.UntypedStorage, tuple[int, torch.Tensor | None]] = {}
        self._buffers: weakref.WeakKeyDictionary[torch.UntypedStorage, np.ndarray] = weakref.WeakKeyDictionary()

    def offload(
        self, tensors: Iterable[torch.Tensor], zeros: Iterable[torch.Tensor] = (), frozen: Iterable[torch.Tensor] = ()
    ) -> None:
        """Copies `tensors` to the host and frees their storage. `zeros` hold only zeros, and are freed with no copy.

        Those that are also among the `frozen` never change, and are copied only the first time.
        """
        leaving: dict[torch.UntypedStorage, tuple[int, torch.Tensor | None]] = {
            storage: (storage.nbytes(), None) for storage in (tensor.untyped_storage() for tensor in zeros)
        }
        for storage in (tensor.untyped_storage() for tensor in frozen):
            if storage in self._buffers and storage.nbytes():
                leaving[storage] = storage.nbytes(), self._buffer_for(storage)
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if storage not in leaving and storage.nbytes():
                copy = self._buffer_for(storage).copy_(_bytes_of(storage), non_blocking=True)
                leaving[storage] = storage.nbytes(), copy
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self._away = leaving | self._away
        for storage in leaving:
            storage.resize_(0)

    def onload(self) -> None:
        while self._away:
            storage, (nbytes, copy) = self._away.popitem()
            storage.resize_(nbytes)
            if copy is None:
                _bytes_of(storage).zero_()
            else:
                _bytes_of(storage).copy_(copy, non_blocking=True)

    def view(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the tensor's values, wherever they are now."""
        _, copy = self._away.get(tensor.untyped_storage(), (0, None))
        if copy is None:
            return tensor.detach()
        return copy.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _buffer_for(self, storage: torch.UntypedStorage) -> torch.Tensor:
        """Returns a new tensor each time. A publisher would take a second write to one for a change of the weights."""
        if len(self._buffers.get(storage, ())) != storage.nbytes():
            self._buffers[storage] = _host_buffer(storage.nbytes(), storage.device)
        return torch.from_numpy(self._buffers[storage])


def _host_buffer(nbytes: int, device: torch.device) -> np.ndarray:
    """Returns memory on pages of its own. torch's pinned allocator would round the size up to a power of two."""
    buffer = memory.zeros(nbytes, torch.device("cpu"))
    try:
        if device.type == "cuda":
            driver.pin(buffer, device.index)
    except RefitError as error:
        raise WorkerError(
            f"trainer.offload cannot pin {nbytes / 2**20:,.0f} MiB more of host memory ({error}); "
            "give the trainer more host memory, or set trainer.offload = false"
        ) from None
    return buffer.numpy()


def _bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
