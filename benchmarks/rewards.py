"""The time that a step's rewards take, in a real run of a tiny model with default settings.

    python -m benchmarks.rewards [key=value ...]

Each of three steps has 64 episodes. A time runs from the start of the step's first call to the end of its last.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.models import save_model

STEPS, EPISODES = 3, 64
WORK = {
    "sleeps for 0.2 s": "time.sleep(0.2)",
    "sleeps for 0.2 s in a new interpreter": "subprocess.run([sys.executable, '-S', '-c', SLEEP])",
    "computes for 0.05 s": "while time.thread_time() < cpu + 0.05: pass",
}
REWARD = """
import os, subprocess, sys, time

SLEEP = "import time; time.sleep(0.2)"

def reward(completion):
    began, cpu = time.time(), time.thread_time()
    {work}
    with open("calls", "a") as file:
        print(began, time.time(), os.getpid(), file=file)
    return len(completion)
"""


def measure(folder, model, work):
    """Returns the calls of each step, as their start, their end and their process."""
    (folder / "reward.py").write_text(REWARD.format(work=work))
    (folder / "tasks.jsonl").write_text("".join(json.dumps({"prompt": f"Task {n}"}) + "\n" for n in range(8)))
    (folder / "run.toml").write_text(f'model = "{model}"\nout = "out"\ndata = {{ train = "tasks.jsonl" }}\n')
    settings = [f"steps={STEPS}", "reward.functions=reward.py:reward", "rollout.max_tokens=8", *sys.argv[1:]]
    command = [sys.executable, "-m", "pitstop", "train", "run.toml", *settings]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    _trial, *calls = (tuple(map(float, line.split())) for line in (folder / "calls").read_text().splitlines())
    return [calls[start : start + EPISODES] for start in range(0, len(calls), EPISODES)]


def main():
    with tempfile.TemporaryDirectory() as scratch:
        model = save_model(Path(scratch, "model"))
        for name, work in WORK.items():
            steps = measure(Path(tempfile.mkdtemp(dir=scratch)), model, work)
            seconds = [max(end for _, end, _ in calls) - min(start for start, _, _ in calls) for calls in steps]
            processes = len({pid for calls in steps for *_, pid in calls})
            longest = max(end - start for calls in steps for start, end, _ in calls)
            print(
                f"a reward that {name}: {', '.join(f'{each:.2f}' for each in seconds)} s in {processes} processes; "
                f"the longest call took {longest:.2f} s"
            )


if __name__ == "__main__":
    main()
