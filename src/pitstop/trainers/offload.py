"""Keeps tensors' contents in host memory while their own storage is freed."""

from collections.abc import Iterable

import torch


class HostCopies:
    """Offloads tensors to host memory, and brings them back.

    Trainers keep parameters, gradients and optimizer shards as views of flat buffers. Emptying and refilling the
    storage under them keeps all those views joined, where moving each tensor would not.
    """

    def __init__(self) -> None:
        self._away: dict[torch.UntypedStorage, tuple[int, torch.Tensor | None]] = {}

    def offload(self, tensors: Iterable[torch.Tensor], zeros: Iterable[torch.Tensor] = ()) -> None:
        """Copies `tensors` to the host and frees their storage. `zeros` hold only zeros, and are freed with no copy."""
        for storage in (tensor.untyped_storage() for tensor in zeros):
            self._away[storage] = storage.nbytes(), None
        for tensor in tensors:
            if (storage := tensor.untyped_storage()) not in self._away:
                copy = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=tensor.is_cuda)
                self._away[storage] = storage.nbytes(), copy.copy_(_bytes_of(storage))
        for storage in self._away:
            storage.resize_(0)

    def onload(self) -> None:
        while self._away:
            storage, (nbytes, copy) = self._away.popitem()
            storage.resize_(nbytes)
            if copy is None:
                _bytes_of(storage).zero_()
            else:
                _bytes_of(storage).copy_(copy)

    def view(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the tensor's values, wherever they are now."""
        _, copy = self._away.get(tensor.untyped_storage(), (0, None))
        if copy is None:
            return tensor.detach()
        return copy.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
