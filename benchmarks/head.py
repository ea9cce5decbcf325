"""Times the FSDP2 trainer's head alone, forward and backward, with and without entropies and sampling masks.

    python -m benchmarks.head [--tiny]

The model is Qwen3-1.7B's with no layers. Each figure is the least of several passes, which take turns.
"""

import argparse
import itertools
import time
from collections import defaultdict

import numpy as np
import torch
import transformers

from benchmarks.workloads import model_config
from pitstop.ragged import Ragged
from pitstop.trainers.fsdp.policy import Policy
from pitstop.trainers.micro_batch import MicroBatch
from pitstop.trajectory import Sample, Trajectory

CASES = [("off", 0), ("measured", 0), ("trained", 0), ("measured", 512), ("trained", 512)]  # entropy, and a mask's size


def trajectory_of(length, vocabulary, kept):
    tokens = np.random.default_rng(0).integers(vocabulary, size=length)
    sample = Sample.of(tokens, np.zeros(length), [0] * length)
    if kept:
        ids = (tokens[:, None] + np.arange(kept) * (vocabulary // kept)) % vocabulary
        sample = sample.with_mask(Ragged(ids.flatten(), [kept] * length))
    return Trajectory.of([0], sample)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="run a small one on a CPU, without compiling")
    tiny = parser.parse_args().tiny
    device, length = (torch.device("cpu"), 16) if tiny else (torch.device("cuda"), 3520)
    config = model_config("Qwen3-1.7B", tiny)
    config.num_hidden_layers, config.layer_types = 0, []
    with device:
        policy = Policy(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16))
    trajectories = {kept: trajectory_of(length, config.vocab_size, kept) for _, kept in CASES}
    for fused in (False,) if tiny else (False, True):
        seconds, peaks = defaultdict(list), defaultdict(int)
        for _, (entropy, kept) in itertools.product(range(20), CASES):
            policy.zero_grad()
            began = time.perf_counter()
            policy(MicroBatch.of([trajectories[kept]], device, "padded", 1.0, 0.0, entropy), fused).mean().backward()
            torch.get_device_module(device).synchronize()
            seconds[entropy, kept].append(time.perf_counter() - began)
            if not tiny:
                peaks[entropy, kept] = torch.cuda.max_memory_allocated()
                torch.cuda.reset_peak_memory_stats()
        for (entropy, kept), times in seconds.items():
            print(
                f"{'compiled' if fused else 'eager'}, entropy {entropy}, masks of {kept}: "
                f"{min(times) / length * 1e6:.2f} µs a token (median {np.median(times) / length * 1e6:.2f}), "
                f"{peaks[entropy, kept] / 2**30:.2f} GiB at the peak",
                flush=True,
            )


if __name__ == "__main__":
    main()
