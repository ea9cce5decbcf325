"""The quickstart in each dtype, over several seeds: reward by step, validation reward and the logprob gap.

    python -m benchmarks.precision [--model FOLDER] [--seeds 3] [--parallel 6] [--cases CASE ...] [--set KEY=VALUE ...]

`undithered` is bfloat16 with master weights that start on the checkpoint's values. The runs share one GPU, so their
times mean nothing. Each prints a line as it ends, and a table of the means over seeds follows.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

ROOT = Path(__file__).parents[1]
CASES = {
    "float32": ["dtype=float32"],
    "bfloat16": ["dtype=bfloat16"],
    "float16": ["dtype=float16"],
    "undithered": ["dtype=bfloat16", "trainer.backend=benchmarks.undithered:Undithered"],
}
SMALL = [  # so that no run plans with memory or cores that the others need
    "engine.args.cache_mb=512",
    "cluster.colocate=false",
    "trainer.offload=false",
    "trainer.gradient_checkpointing=false",
    "trainer.compile=false",
    "trainer.micro_batch_tokens=640",
    "rollout.workers=1",
    "reward.concurrency=1",
    "checkpoint_every=0",
]
COLUMNS = "Case", "Reward by step", "Validation, by seed", "Mean gap", "Largest gap", "Repeated", "Skipped"


def train(case, seed, settings):
    """Returns a run's metrics and its last validation reward, or None if it failed."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out")
        command = [sys.executable, "-m", "pitstop", "train", ROOT / "examples/quickstart.toml"]
        command += [*SMALL, *CASES[case], *settings, f"seed={seed}", f"out={out}"]
        env = {"OMP_NUM_THREADS": "1", **os.environ, "PYTHONPATH": path}
        result = subprocess.run(command, env=env, capture_output=True, text=True)
        if result.returncode:
            print(f"{case}, seed {seed}, failed:\n{result.stderr}", flush=True)
            return None
        metrics, evaluations = (
            list(map(json.loads, (out / name).read_text().splitlines())) for name in ("metrics.jsonl", "eval.jsonl")
        )
    run = metrics, evaluations[-1]["reward/mean"]
    print(row(f"{case}, seed {seed}", [run]), flush=True)
    return run


def row(name, runs):
    metrics, validation = zip(*runs, strict=True)
    steps = [step for run in metrics for step in run]
    checked = [step for step in steps if "logprob_gap/mean" in step]
    cells = [
        name,
        " ".join(f"{fmean(step['reward/mean'] for step in same):.2f}" for same in zip(*metrics, strict=True)),
        " ".join(f"{reward:.2f}" for reward in validation),
        f"{fmean(step['logprob_gap/mean'] for step in checked):.2g}",
        f"{max(step['logprob_gap/max'] for step in checked):.2g}",
        *(str(sum(step.get(f"updates/{kind}", 0) for step in steps)) for kind in ("repeated", "skipped")),
    ]
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a folder, in place of the quickstart's model on the hub")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--parallel", type=int, default=6, help="how many runs go at once")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="further settings of every run")
    given = parser.parse_args()
    settings = [f"model={given.model.absolute()}", *given.set] if given.model else given.set
    with ThreadPoolExecutor(given.parallel) as pool:
        started = [
            (case, pool.submit(train, case, seed, settings)) for seed in range(given.seeds) for case in given.cases
        ]
    print(f"\n| {' | '.join(COLUMNS)} |\n|{'---|' * len(COLUMNS)}")
    for name in given.cases:
        if runs := [run.result() for case, run in started if case == name and run.result()]:
            print(row(name, runs))
    if not all(run.result() for _, run in started):
        sys.exit("some runs failed")


if __name__ == "__main__":
    main()
