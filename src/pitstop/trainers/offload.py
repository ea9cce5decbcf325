"""Moves tensors' memory to the host and back, leaving the tensors themselves in place."""

from collections.abc import Iterable

import torch


class HostCopies:
    """It works on storages, so every view that a framework keeps of a tensor is whole again after `restore`."""

    def __init__(self) -> None:
        self._away: dict[int, tuple[torch.UntypedStorage, torch.Tensor]] = {}

    def offload(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if storage.nbytes():  # it has none if it has been freed, here or by its owner
                host = torch.empty(storage.nbytes(), dtype=torch.uint8, device="cpu", pin_memory=tensor.is_cuda)
                self._away[storage._cdata] = storage, host.copy_(_bytes_of(storage))
                storage.resize_(0)

    def restore(self) -> None:
        while self._away:
            storage, host = self._away.popitem()[1]
            storage.resize_(len(host))
            _bytes_of(storage).copy_(host)

    def readable(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor itself, or while it is offloaded, the same view of its copy."""
        if (away := self._away.get(tensor.untyped_storage()._cdata)) is None:
            return tensor
        return away[1].view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
