"""A `pitstop train` that a test steers: it stops generating at a gate, and its workers can be signalled."""

import json
import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.runs import PITSTOP
from tests.support.warm import WARM


def wait_for(condition, what, timeout_s=200):
    deadline = time.monotonic() + timeout_s
    while not (found := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.05)
    return found


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Live:
    """Starts the run, and waits for what it prints and writes."""

    def __init__(self, project, *overrides, gate):
        self.project, self._output = project, project / f"output-{time.monotonic_ns()}"
        (project / "gate").write_text(str(gate))
        arguments = [*PITSTOP, "train", "run.toml", "reward.functions=rewards.py:gated", *overrides]
        with self._output.open("w") as output:
            self.process = psutil.Popen(arguments, cwd=project, env=os.environ | WARM, stdout=output, stderr=output)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    @property
    def said(self):
        return self._output.read_text()

    def until(self, condition, what):
        def met():
            ended = self.process.poll() is not None
            found = condition()
            assert found or not ended, f"it ended before {what}:\n{self.said}"
            return found

        try:
            return wait_for(met, what)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.said}") from None

    def until_said(self, text, times=1):
        self.until(lambda: self.said.count(text) >= times, repr(text))

    def reach(self, step):
        """Lets it take that step, and holds the rewards of the next."""
        (self.project / "gate").write_text(str(step))
        metrics = self.project / "out/metrics.jsonl"
        self.until(lambda: f"step {step}/" in self.said and metrics.read_text().count("\n") == step, f"step {step}")

    def until_checkpoint(self, step):
        self.until((self.project / f"out/checkpoints/step-{step:06}").exists, f"checkpoint {step}")

    def worker(self, name):
        """The process that does the work, which for a warm start is a child of the fork server."""
        log = self.project / f"out/logs/{name}.log"
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if Path(f"/proc/{process.pid}/fd/1").readlink() == log and process.net_connections():
                    return process
        raise AssertionError(f"{name} is not running")

    def fleet(self, *arguments):
        command = [*PITSTOP, "fleet", "out", *arguments]
        return subprocess.run(command, cwd=self.project, env=os.environ | WARM, capture_output=True, text=True)

    def kill(self):
        if self.process.poll() is None:
            self.process.kill()
            self.process.wait()

    def finish(self, code=0):
        if code == 0:
            (self.project / "gate").write_text("1000000")  # removing it would race with a reward that reads it
        assert self.process.wait(200) == code, self.said

    def address(self):
        return json.loads((self.project / "out/controller.json").read_text())
