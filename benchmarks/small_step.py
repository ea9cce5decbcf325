"""A step of the quickstart, in Pitstop and then in TRL: its seconds, its memory, and validation accuracy.

    python -m benchmarks.small_step [--device cpu] [--steps 12] [--seed 0] [--trl JSON ...]

TRL runs once for each JSON object of settings for its `GRPOConfig`, by default once with none, and its best run counts.

Only steps with a gradient are timed, and on a GPU not the first two. Both average the loss over tokens, which is TRL's
default. The trainer's memory is its process's peak resident size. The total is the peak, sampled every second, of the
proportional set size over all of a run's processes. The GPU's is the peak of what the driver counts as used.
"""

import argparse
import contextlib
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

QUICKSTART = Path(__file__).parents[1] / "examples/quickstart.toml"
PEER = "benchmarks.peers.trl_grpo"
PARTS = ["time/rollout", "time/train", "time/refit", "logprob_gap/mean"]


def peak_bytes(arguments, trainer_module, on_gpu):
    peaks = dict.fromkeys(["trainer", "total", *["GPU"] * on_gpu], 0)
    run = psutil.Popen([sys.executable, "-m", *map(str, arguments)], stdout=sys.stderr)
    while run.poll() is None:
        with contextlib.suppress(psutil.Error, OSError, TypeError):  # a process has just ended
            members = [run, *run.children(recursive=True)]
            peaks["total"] = max(peaks["total"], sum(member.memory_full_info().pss for member in members))
            for member in members:
                if trainer_module in " ".join(member.cmdline()):
                    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{member.pid}/status").read_text())
                    peaks["trainer"] = max(peaks["trainer"], int(peak[1]) * 1024)
        if on_gpu:
            peaks["GPU"] = max(peaks["GPU"], torch.cuda.device_memory_used(0))
        time.sleep(1)
    if run.returncode:
        raise subprocess.CalledProcessError(run.returncode, arguments)
    return peaks


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def measure(name, arguments, out, trainer_module, on_gpu):
    began = time.monotonic()
    peaks = peak_bytes(arguments, trainer_module, on_gpu)
    metrics = rows(out / "metrics.jsonl")[2 * on_gpu :]
    seconds = [row["time/step"] for row in metrics if row["groups/tied"] < 1]
    untied = [row["time/step"] for row in metrics if row["groups/tied"] == 0]
    print(
        f"{name}: {statistics.fmean(seconds):.2f} s a step over {len(seconds)} with a gradient "
        f"({min(seconds):.2f} to {max(seconds):.2f}), {statistics.fmean(untied):.2f} s over {len(untied)} with no tied "
        "group",
        ", ".join(f"{what} {peak / 1e9:.2f} GB" for what, peak in peaks.items()),
        *(f"{key} {statistics.fmean(row[key] for row in metrics):.3f}" for key in PARTS if key in metrics[0]),
        *(f"accuracy {row['rewards/math']:.2f}" for row in rows(out / "eval.jsonl")[-1:]),
        f"{time.monotonic() - began:.0f} s in all",
        sep="; ",
        flush=True,
    )
    return statistics.fmean(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trl", nargs="+", type=json.loads, default=[{}], metavar="JSON")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        out, on_gpu = Path(scratch, "pitstop"), given.device == "cuda"
        settings = [f"out={out}", f"steps={given.steps}", f"seed={given.seed}", f"device={given.device}"]
        settings += ["algorithm.average=tokens", "checkpoint_every=0"]  # nor does TRL save
        ours = measure("Pitstop", ["pitstop", "train", QUICKSTART, *settings], out, "pitstop.trainers", on_gpu)
        theirs = []
        for number, settings in enumerate(map(json.dumps, given.trl)):
            out = Path(scratch, f"trl-{number}")
            peer = [PEER, QUICKSTART, out, given.device, given.steps, given.seed, settings]
            try:
                theirs.append(measure(f"TRL {settings}", peer, out, PEER, on_gpu))
            except subprocess.CalledProcessError:  # such as for want of memory
                print(f"TRL {settings}: failed", flush=True)
    print(f"Pitstop's step is {min(theirs) / ours:.2f} times faster")


if __name__ == "__main__":
    main()
