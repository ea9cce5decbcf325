"""The GPU memory that a refit needs beyond the two models, staged and streamed.

    python -m benchmarks.refit_memory [--transport cuda_ipc nixl] [--bucket-mb 256]

Both sides are in this process, so the figure is their sum. It is the peak of torch's allocator plus whatever else the
driver has handed out. The embedding and the head go through a loader that computes on them in place, so they travel
whole; the other tensors are traced.
"""

import argparse
import gc

import torch
from torch import nn

from pitstop.refit import Publisher, Receiver

NATIVE = {"embedding": (151936, 4096), "head": (151936, 4096)}
SHAPES = NATIVE | {f"layer{index}": (12288, 4096) for index in range(64)}


def tensors():
    return {name: torch.randn(shape, dtype=torch.bfloat16, device="cuda") for name, shape in SHAPES.items()}


def outside_torch():
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


def extra_bytes(source, engine, **options):
    def load(pairs):
        for name, tensor in pairs:
            engine[name].data.copy_(tensor.neg_() if name in NATIVE else tensor)

    for parameter in engine.values():
        parameter.data.zero_()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated() + outside_torch()
    with Publisher(source, **options) as publisher, Receiver(engine, publisher.address, loader=load) as receiver:
        receiver.stage(publisher.publish())
        report = receiver.commit()
        peak = torch.cuda.max_memory_allocated() + outside_torch()
    assert all(torch.equal(engine[name], -tensor if name in NATIVE else tensor) for name, tensor in source.items())
    return peak - before, report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transport", nargs="+", default=["cuda_ipc"])
    parser.add_argument("--bucket-mb", type=int, default=256)
    options = parser.parse_args()
    source, engine = tensors(), nn.ParameterDict(tensors())
    largest = max(source[name].nbytes for name in NATIVE) / 2**20
    total = sum(tensor.nbytes for tensor in source.values()) / 2**20
    print(f"{torch.cuda.get_device_name()}; {total:.0f} MiB of weights, buckets of {options.bucket_mb} MiB")
    print(f"two buckets and the largest tensor that needs the loader: {2 * options.bucket_mb + largest:.0f} MiB")
    extra_bytes(source, engine, mode="streamed")  # loads the kernels, which takes memory once
    for transport in options.transport:
        for mode in ("streamed", "staged"):
            extra, report = extra_bytes(source, engine, transport=transport, mode=mode, bucket_mb=options.bucket_mb)
            print(
                f"{transport:<10} {mode:<9} {extra / 2**20:7.0f} MiB extra, commit {report.commit_s:.2f} s", flush=True
            )


if __name__ == "__main__":
    main()
