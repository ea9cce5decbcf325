"""The quickstart in Pitstop and then in TRL: seconds for a step, memory, and held-out accuracy.

    python -m benchmarks.step [--steps 12] [--seed 0]

Only steps with a gradient are timed. Both average the loss over tokens, which is TRL's default. The trainer's memory
is its process's peak resident size. The total is the peak, sampled every second, of the proportional set size over all
of a run's processes.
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

QUICKSTART = Path(__file__).parents[1] / "examples/quickstart.toml"


def measure(name, arguments, out, trainer_module):
    began, trainer, total = time.monotonic(), 0, 0
    run = psutil.Popen([sys.executable, "-m", *map(str, arguments)], stdout=sys.stderr)
    while run.poll() is None:
        with contextlib.suppress(psutil.Error, OSError, TypeError):  # a process has just ended
            members = [run, *run.children(recursive=True)]
            total = max(total, sum(member.memory_full_info().pss for member in members))
            for member in members:
                if trainer_module in " ".join(member.cmdline()):
                    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{member.pid}/status").read_text())
                    trainer = max(trainer, int(peak[1]) * 1024)
        time.sleep(1)
    if run.returncode:
        raise subprocess.CalledProcessError(run.returncode, name)
    metrics, evaluations = (
        [json.loads(line) for line in Path(out, f"{file}.jsonl").read_text().splitlines()]
        for file in ("metrics", "eval")
    )
    seconds = [row["time/step"] for row in metrics if row["groups/tied"] < 1]
    untied = [row["time/step"] for row in metrics if row["groups/tied"] == 0]
    print(
        f"{name}: {statistics.fmean(seconds):.2f} s a step over {len(seconds)} with a gradient "
        f"({min(seconds):.2f} to {max(seconds):.2f}), {statistics.fmean(untied):.2f} s over {len(untied)} with no tied "
        f"group; trainer {trainer / 1e9:.2f} GB, total {total / 1e9:.2f} GB; "
        f"accuracy {evaluations[-1]['rewards/math']:.2f}; {time.monotonic() - began:.0f} s in all",
        flush=True,
    )
    return statistics.fmean(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as out:
        settings = [f"out={out}", f"steps={given.steps}", f"seed={given.seed}", "algorithm.average=tokens"]
        settings.append("checkpoint_every=0")  # nor does TRL save
        ours = measure("Pitstop", ["pitstop", "train", QUICKSTART, "device=cpu", *settings], out, "pitstop.trainers")
    with tempfile.TemporaryDirectory() as out:
        peer = "benchmarks.peers.trl_grpo"
        theirs = measure("TRL", [peer, out, given.steps, given.seed], out, peer)
    print(f"Pitstop's step is {theirs / ours:.2f} times faster")


if __name__ == "__main__":
    main()
