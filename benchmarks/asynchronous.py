"""Samples a second with and without staleness, on the quickstart's tasks with a slow tool between two turns.

python -m benchmarks.asynchronous [key=value ...]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
WORK = [f"environment.function={HERE}/slow_tool.py:checked", "steps=12", "rollout.max_tokens=8", "data.eval="]
WORK.append("checkpoint_every=0")


def measure(max_staleness):
    with tempfile.TemporaryDirectory() as out:
        settings = [*WORK, *sys.argv[1:], f"algorithm.max_staleness={max_staleness}", f"out={out}"]
        subprocess.run(
            [sys.executable, "-m", "pitstop", "train", HERE.parent / "examples/quickstart.toml", *settings], check=True
        )
        rows = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
    rate = sum(row["samples"] for row in rows) / sum(row["time/step"] for row in rows)
    return rate, max(row["staleness/max"] for row in rows)


def main():
    results = {max_staleness: measure(max_staleness) for max_staleness in (0, 2)}
    for max_staleness, (rate, oldest) in results.items():
        gain = rate / results[0][0]
        print(f"max_staleness {max_staleness}: {rate:.2f} samples a second ({gain:.2f} times), oldest token {oldest}")


if __name__ == "__main__":
    main()
