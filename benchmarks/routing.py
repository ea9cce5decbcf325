"""Measures what routing replay does to an MoE's experts and logprobs in bfloat16, and how fast its trainer is.

    python -m benchmarks.routing [--no-speed] [--tiny] [--python VLLM_PYTHON]

vLLM samples the workload `moe`, and the FSDP2 trainer computes the same tokens with its own routing and with vLLM's.
Then `benchmarks.trainer` times both.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from msgspec.structs import replace

from benchmarks.workloads import ROOT, WORKLOADS, model_folder
from pitstop.concurrency import together
from pitstop.messages import GenerateRequest, SamplingParams, TrainerSpec
from pitstop.trainers.fsdp.learner import FsdpLearner
from pitstop.trainers.micro_batch import MicroBatch
from pitstop.trainers.packing import computed_tokens
from pitstop.trajectory import ROUTED_EXPERTS, Trajectory
from tests.support.cluster import Cluster, config_for
from tests.support.routing import experts_used

CACHE = {"kv_cache_memory_bytes": 1 << 30, "gpu_memory_utilization": 0.09, "max_num_seqs": 128}


def sampled_groups(work, model, python, logs):
    """Returns each prompt's trajectories. The engine has ended by then, and given back its memory."""
    prompts = np.random.default_rng(0).integers(4096, size=(work.prompts, work.prompt_tokens))
    params = SamplingParams(work.new_tokens, routing=True)
    on_gpu = {"gpus": [0], "args": CACHE} if torch.cuda.is_available() else {}
    with Cluster(logs) as cluster:
        started = cluster.replica("vllm", model, python, "bfloat16", routing=True, context=work.length + 1, **on_gpu)
        engine = cluster.run(started).engine
        requests = [GenerateRequest(each, [100 * n] * work.samples, params) for n, each in enumerate(prompts)]
        groups = cluster.run(together(map(engine.generate, requests)))
    return [[Trajectory.of(prompt, sample) for sample in group] for prompt, group in zip(prompts, groups, strict=True)]


def compared(learner, groups, replays, device):
    """Returns, for each sampled token, its logprob gap and whether each layer used the engine's experts for it."""
    gaps, same = [], []
    for group in groups:
        batch = MicroBatch.of(group if replays else [replace(each, extras={}) for each in group], device, "shared")
        with experts_used(learner._network.model) as passes:
            [logprobs] = learner.forward([batch])
        engines = np.concatenate([each.extras[ROUTED_EXPERTS][:-1][each.mask[1:]] for each in group])
        same.append((passes[0][batch.predictors.cpu().numpy()] == engines).all(-1))
        gaps.append(logprobs.cpu().numpy() - np.concatenate([each.logprobs for each in group]))
    return np.concatenate(gaps).astype(float), np.concatenate(same)


def print_table(model, groups, folder):
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    dist.init_process_group(
        "gloo" if device.type == "cpu" else "nccl", f"file://{folder}/meeting", world_size=1, rank=0
    )
    config = config_for(model, dtype="bfloat16", trainer={"routing_replay": True})
    spec = TrainerSpec(config=config, model=model, rank=0, gpu=device.index, rendezvous="", host="")
    learner = FsdpLearner(spec, device, "reference")  # the policy's forward pass, without its master weights
    print("| Routing | Sampled tokens with the engine's experts in every layer | In each layer | Mean gap ", end="")
    print(f"| 99th percentile | Largest | KL (k3) | Tokens computed |\n|---|{'--:|' * 7}")
    for name, replays in (("The trainer's own", False), ("Replayed", True)):
        gaps, same = compared(learner, groups, replays, device)
        tokens = sum(
            computed_tokens([each.keys if replays else each.tokens for each in some], "shared") for some in groups
        )
        print(
            f"| {name} | {same.all(1).sum():,} of {len(same):,} | {same.mean():.2%} | {np.abs(gaps).mean():.4f} "
            f"| {np.quantile(np.abs(gaps), 0.99):.3f} | {np.abs(gaps).max():.3f} "
            f"| {(np.expm1(gaps) - gaps).mean():.2e} | {tokens:,} |",
            flush=True,
        )
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", type=Path, default=Path(tempfile.gettempdir(), "pitstop-models"))
    parser.add_argument("--logs", type=Path, help="a folder in which to keep the engine's log")
    parser.add_argument("--python", default=sys.executable, help="an interpreter that has vLLM")
    parser.add_argument("--no-speed", action="store_true", help="leave out the timing, which takes the whole GPU")
    parser.add_argument("--tiny", action="store_true")
    given = parser.parse_args()
    work = WORKLOADS["moe"].shrunk() if given.tiny else WORKLOADS["moe"]
    model = str(model_folder(given.models, work.model, work.tiny))
    with tempfile.TemporaryDirectory() as folder:
        print_table(model, sampled_groups(work, model, given.python, given.logs or folder), folder)
    torch.cuda.empty_cache()
    for replays in () if given.no_speed else ("false", "true"):
        setting = f"trainer.routing_replay={replays}"
        command = [sys.executable, "-m", "benchmarks.trainer", "moe", setting, "--steps=3"]
        print(f"\n{setting}", flush=True)
        subprocess.run([*command, f"--models={given.models}", *["--tiny"] * given.tiny], check=True, cwd=ROOT)


if __name__ == "__main__":
    main()
