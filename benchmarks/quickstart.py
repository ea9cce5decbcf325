"""Runs `pitstop train` and reports its wall time, its peak memory and its held-out rewards.

    python benchmarks/quickstart.py [CONFIG] [key=value ...]

Memory is the peak, sampled twice a second, of the proportional set size summed over all the run's processes.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil


def memory_of(process):
    total = 0
    with contextlib.suppress(psutil.Error):
        for member in [process, *process.children(recursive=True)]:
            total += member.memory_full_info().pss
    return total


def main():
    arguments = sys.argv[1:] or [str(Path(__file__).parents[1] / "examples/quickstart.toml")]
    with tempfile.TemporaryDirectory() as out:
        began, peak = time.monotonic(), 0
        run = psutil.Popen([sys.executable, "-m", "pitstop", "train", *arguments, f"out={out}"])
        while run.poll() is None:
            peak = max(peak, memory_of(run))
            time.sleep(0.5)
        if run.returncode:
            raise subprocess.CalledProcessError(run.returncode, "pitstop train")
        print(f"\n{time.monotonic() - began:.0f} s, peak memory {peak / 1e9:.2f} GB")
        for row in map(json.loads, Path(out, "eval.jsonl").read_text().splitlines()):
            print(f"step {row['step']}:", {key: value for key, value in row.items() if key.startswith("rewards/")})


if __name__ == "__main__":
    main()
