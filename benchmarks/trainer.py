"""Times one trainer rank alone on a workload, with the memory plan's choices, and compares its memory with the plan's.

    python -m benchmarks.trainer [WORKLOAD] [key=value ...] [--profile] [--tiny]

`trainer.backend=megatron` times that trainer, and `trainer.compile=false` the eager path. The tokens are random.
"""

import argparse
import functools
import importlib
import os
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from benchmarks.workloads import WORKLOADS, write_project
from pitstop.algorithms.objective import Objective
from pitstop.config.load import load_config
from pitstop.controller.preflight.plan import make_plan
from pitstop.messages import LossSpec, TrainerSpec
from pitstop.models.flops import ModelFlops, peak_flops
from pitstop.models.routing import RoutingShape
from pitstop.refit.ops.allocator import ALLOCATOR_VARIABLES, EXPANDABLE_SEGMENTS
from pitstop.trainers.activations import Budget
from pitstop.trainers.lora_targets import adapter_of
from pitstop.trainers.micro_batch import MicroBatches
from pitstop.trainers.packing import computed_tokens, pack
from pitstop.trajectory import Example, Sample, Trajectory

GIB = 2**30
LEARNERS = {"fsdp": "FsdpLearner", "megatron": "MegatronLearner"}
KERNELS = {  # by what their names contain
    "attention": ("flash", "sdpa", "fmha"),
    "matrix products": ("gemm", "nvjet", "cutlass"),
    "compiled": ("triton",),
}


def examples_of(work, vocabulary, routing=None):
    """With a `RoutingShape`, each of the vocabulary's tokens has random experts."""
    draws, examples = np.random.default_rng(0), []
    if routing:
        experts = draws.random((vocabulary, routing.layers, routing.experts)).argsort()[..., : routing.per_token]
    for prompt in draws.integers(vocabulary, size=(work.prompts, work.prompt_tokens)):
        for tokens in draws.integers(vocabulary, size=(work.samples, work.new_tokens)):
            sample = Sample.of(tokens, np.zeros(len(tokens)), [0] * len(tokens))
            if routing:
                sample = sample.with_routing(experts[np.concatenate([prompt, tokens[:-1]])].astype(routing.dtype))
            examples.append(Example([Trajectory.of(prompt, sample)], 1e-5, draws.normal()))
    return examples


def loss_of(examples, output):
    return Objective(LossSpec()).policy(examples, *output.unbind(1))


def step(learner, examples, budget, device):
    """Takes one update as the trainer's client and worker would, and returns the tokens that it computed."""
    [indices] = pack([each.segments[0].keys for each in examples], 1, budget.tokens, learner.packing)
    batches = [[examples[index] for index in some] for some in indices]
    segments = [[each.segments[0] for each in some] for some in batches]
    sizes = [computed_tokens([each.keys for each in some], learner.packing) for some in segments]
    targets = [sum(each.sampled_count for each in some) for some in segments]
    recompute = list(map(budget.recompute, sizes, targets))
    losses = [functools.partial(loss_of, some) for some in batches]
    learner.forward_backward(MicroBatches(segments, device, learner.packing, 1.0, recompute, "measured"), losses)
    learner.optim_step(1e-6)
    torch.get_device_module(device).synchronize()
    return sum(sizes)


def print_profile(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
    seconds = Counter()
    for event in profile.key_averages():
        kinds = (kind for kind, words in KERNELS.items() if any(word in event.key.lower() for word in words))
        seconds[next(kinds, "other kernels")] += event.self_device_time_total / 1e6
    print(", ".join(f"{kind} {value:.2f} s" for kind, value in seconds.most_common()))
    print(profile.key_averages().table(sort_by="self_device_time_total", row_limit=16, max_name_column_width=70))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", nargs="?", default="W", choices=WORKLOADS)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--models", type=Path, default=Path(tempfile.gettempdir(), "pitstop-models"))
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--tiny", action="store_true")
    given = parser.parse_intermixed_args()
    os.environ.setdefault(ALLOCATOR_VARIABLES[0], EXPANDABLE_SEGMENTS)  # as a run gives its trainer
    work = WORKLOADS[given.workload].shrunk() if given.tiny else WORKLOADS[given.workload]
    with tempfile.TemporaryDirectory() as folder:
        asked = load_config(write_project(Path(folder), work, given.models), [f"out={folder}/run", *given.overrides])
        with closing(make_plan(asked)) as plan:
            config, memory = plan.config, plan.memory
        print(*(plan.summary.get(label, "") for label in ("passes", "memory")), sep="\n")
        device = torch.device("cuda", 0) if memory else torch.device("cpu")
        dist.init_process_group("nccl" if memory else "gloo", f"file://{folder}/meeting", world_size=1, rank=0)
        spec = TrainerSpec(config=config, model=config.model, rank=0, gpu=device.index, rendezvous="", host="")
        learner = getattr(importlib.import_module(plan.trainer.module), LEARNERS[config.trainer.backend])(spec, device)
        budget = memory.budget if memory else Budget.of(config.trainer)
        routing = RoutingShape.of(plan.model.config) if config.trainer.routing_replay else None
        examples = examples_of(work, plan.model.config.vocab_size, routing)
        shares = learner.packing == "shared"
        adapter = adapter_of(config.trainer, plan.model.whole_config) if config.trainer.lora_rank else None
        flops = work.prompts * ModelFlops.of(plan.model.config, adapter).training(
            [work.length - 1] * work.samples,
            [0, *[work.prompt_tokens * shares] * (work.samples - 1)],
            work.samples * work.new_tokens,
        )
        for number in range(1, given.steps + 1):
            began = time.perf_counter()
            tokens = step(learner, examples, budget, device)
            seconds = time.perf_counter() - began
            line = f"step {number}: {seconds:.2f} s, {tokens / seconds:,.0f} tokens/s"
            if memory:
                line += f", {flops / seconds / (peak_flops(torch.cuda.get_device_name()) or np.nan):.1%} MFU"
                line += f"; GiB between steps {torch.cuda.memory_allocated() / GIB:.1f}"
                line += f", at the peak {torch.cuda.max_memory_allocated() / GIB:.1f}"
                line += f", reserved {torch.cuda.max_memory_reserved() / GIB:.1f}"
                torch.cuda.reset_peak_memory_stats()
            print(line, flush=True)
        if given.profile:
            print_profile(lambda: step(learner, examples, budget, device))
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
