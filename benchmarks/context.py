"""Measures a trainer rank's activation memory for one long sequence, without context parallelism and with it.

    python -m benchmarks.context [FAMILY ...] [--backend megatron] [--cp 2] [--tokens N] [--layers N] [--recompute]

The same ranks first take a whole sequence each, and then share one. A figure is the fullest rank's peak during the
forward and the backward pass, less what it held before, so it includes the weights that FSDP2 gathers. The model is
random, half of the sequence is its prompt, and the ranks share a GPU if there are too few. On CPUs the model is tiny,
and torch's profiler counts the bytes.
"""

import argparse
import importlib
import itertools
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from benchmarks.trainer import LEARNERS
from pitstop.messages import TrainerSpec
from pitstop.trainers.context_parallel import context_group
from pitstop.trainers.micro_batch import MicroBatches
from pitstop.trajectory import Sample, Trajectory
from tests.support.cluster import MEGATRON_PYTHON, config_for
from tests.support.models import FAMILIES, NEWER_FAMILIES, VOCABULARY, config_of, save_model
from tests.support.ranks import run_cases, serve_cases

MIB = 2**20
ON_A_GPU = {  # the widths of Qwen3-0.6B, and of Qwen3.5-0.8B's linear attention
    **{"hidden_size": 1024, "intermediate_size": 3072, "moe_intermediate_size": 768, "vocab_size": 8192},
    **{"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "initializer_range": 0.02},
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 16},
    **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
}


def peak_bytes(work, device):
    """Returns the most memory that `work` holds at once."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = (event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]")
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def measure(out, device, model, backend, tokens, recompute, compiles):
    """Writes the peaks without and with context parallelism. Every rank runs it."""
    cp, dtype = dist.get_world_size(), "bfloat16" if device.type == "cuda" else "float32"
    config = config_for(model, dtype=dtype, trainer={"backend": backend, "cp": cp, "compile": compiles})
    spec = TrainerSpec(config=config, model=model, rank=dist.get_rank(), gpu=device.index, rendezvous="", host="")
    learner = getattr(importlib.import_module(f"pitstop.trainers.{backend}.learner"), LEARNERS[backend])(spec, device)

    def pass_of(length, context):
        prompt, reply = np.array_split(np.random.default_rng(0).integers(VOCABULARY, size=length + 1), 2)
        trajectory = Trajectory.of(prompt, Sample.of(reply, np.zeros(len(reply)), [0] * len(reply)))
        batches = MicroBatches([[trajectory]], device, learner.packing, 1.0, [recompute], "off", context)
        return lambda: learner.forward_backward(batches, [torch.mean])

    peaks = []
    for context in (None, context_group(learner.place.data_rank, cp, 120)):
        pass_of(tokens if compiles else 64, context)()  # so that the gradients and any compiled code exist
        peaks.append(peak_bytes(pass_of(tokens, context), device))
    dist.all_reduce(fullest := torch.tensor(peaks, device=device), dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        (out / "peaks.json").write_text(json.dumps(fullest.tolist()))


def main():
    on_gpu = torch.cuda.device_count() > 0
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", default=["qwen3", "qwen3_moe"])
    parser.add_argument("--backend", choices=LEARNERS, default="fsdp")
    parser.add_argument("--cp", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=32_768 if on_gpu else 2048)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--recompute", action="store_true")
    parser.add_argument("--compile", action="store_true")
    given = parser.parse_args()
    common = {"backend": given.backend, "tokens": given.tokens, "recompute": float(given.recompute)}
    python = MEGATRON_PYTHON if given.backend == "megatron" and not on_gpu else sys.executable
    for family in given.families:
        with tempfile.TemporaryDirectory() as folder:
            sizes = {key: size for key, size in ON_A_GPU.items() if on_gpu and hasattr(config_of(family), key)}
            sizes |= {"max_position_embeddings": given.tokens} | layers_of(family, given.layers)
            model = save_model(Path(folder, "model"), family, **sizes)
            cases, device = {family: common | {"model": model, "compiles": given.compile}}, "cuda" if on_gpu else "cpu"
            if failure := run_cases(python, __spec__.name, given.cp, device, cases, Path(folder))[family]:
                sys.exit(failure)
            alone, shared = json.loads(Path(folder, family, "peaks.json").read_text())
            peaks = f"{alone / MIB:,.1f} MiB at cp 1, {shared / MIB:,.1f} at cp {given.cp}"
            print(f"{given.backend}, {family}, {given.tokens:,} tokens: {peaks}, which is {shared / alone:.0%}")


def layers_of(family, count):
    """Returns the settings for so many layers, with the family's kinds of layer in turn."""
    own = (FAMILIES | NEWER_FAMILIES)[family]
    kinds = {key: (own[key] * count)[:count] for key in own.keys() & {"layer_types", "layers_block_type"}}
    return {"num_hidden_layers": count} | kinds


if __name__ == "__main__":
    if sys.argv[-1].startswith("{"):  # the ranks' process
        serve_cases(measure)
    else:
        main()
