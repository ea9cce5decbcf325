"""Times refits between two processes of this machine.

python -m pitstop.refit.speed TRANSPORT DEVICE
"""

import statistics
import sys
import time
from dataclasses import dataclass

import torch

from pitstop.refit import Receiver
from pitstop.refit.conformance import Subject

MEGABYTES = 128


@dataclass(frozen=True)
class _LargeSubject(Subject):
    """Publishes one tensor of `MEGABYTES`."""

    bucket_mb: float = 256

    def weights(self, seed: int) -> dict[str, torch.Tensor]:
        return {"all": torch.tensor(seed, dtype=torch.int32, device=self.device).expand(MEGABYTES * 10**6 // 4)}


def bytes_a_second(transport: str, device: str) -> float:
    """Times verified refits from publish to commit, and returns the median rate of three, after two to warm up."""
    subject, seconds = _LargeSubject(transport, device), []
    target = {name: tensor.contiguous() for name, tensor in subject.weights(0).items()}
    with subject.publisher(delta="off") as publisher, Receiver(target, publisher.address, timeout_s=30) as receiver:
        for seed in range(1, 6):
            began = time.perf_counter()
            publisher.publish(seed)
            receiver.stage()
            receiver.commit()
            seconds.append(time.perf_counter() - began)
            subject.expect(target, seed)
    return MEGABYTES * 1e6 / statistics.median(seconds[2:])


if __name__ == "__main__":
    from pitstop.refit import speed  # under its own name, by which the publisher's process can import it

    print(speed.bytes_a_second(*sys.argv[1:]))
