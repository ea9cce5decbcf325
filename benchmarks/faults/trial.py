"""One run under faults. As a job scheduler would, it starts the same command again whenever the controller ends."""

import json
import os
import select
import socket
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from benchmarks.faults.harm import FORKS, HARMS
from tests.support.warm import WARM, behind

REPLICAS = RANKS = WORKERS = 2
PATIENCE_S = 3
BRIEF_S = 0.5
HANG_S = 150
CONFIG = f"""
steps = 100000
checkpoint_every = 2
device = "cpu"
data = {{ train = "tasks.jsonl" }}
reward = {{ functions = ["rewards.py:noise"], timeout_s = {PATIENCE_S} }}
rollout = {{ prompts = 3, samples = 2, max_tokens = 8, workers = {WORKERS} }}
algorithm = {{ max_staleness = 1 }}
trainer = {{ ranks = {RANKS}, lr = 3e-3, weight_decay = 1.0 }}
engine = {{ replicas = {REPLICAS} }}
refit = {{ timeout_s = {PATIENCE_S}, bucket_mb = 0.05 }}
cluster = {{ restarts = 1000, patience_s = {PATIENCE_S} }}
"""
TASKS = 7
REWARDS = "import zlib\ndef noise(completion): return zlib.crc32(completion.encode()) / 2**32"


class HangError(Exception):
    """The run made no progress, or did not exit as it should have."""


class Trial:
    """Starts a run, strikes it with faults, and waits for it to recover from each."""

    def __init__(self, scratch, out, settings):
        self.scratch, self.out, self._settings = scratch, out, [f"out={out}", *settings]
        self.output = scratch / "output"
        self.step = 0
        self.unprovoked = []  # what the controller said when it ended, with no fault that should end it
        self._may_end = False
        (scratch / "regions").mkdir()
        (scratch / "replies.jsonl").touch()
        (scratch / "run.toml").write_text(CONFIG)
        (scratch / "rewards.py").write_text(REWARDS)
        (scratch / "tasks.jsonl").write_text("".join(json.dumps({"prompt": f"Task {n}"}) + "\n" for n in range(TASKS)))

    def __enter__(self):
        self._listener = socket.create_server(str(self.scratch / "harness"), family=socket.AF_UNIX)
        self._start()
        return self

    def __exit__(self, *_):
        if self._run.poll() is None:
            self._run.kill()
        self._run.wait()
        self._listener.close()

    def log(self, name):
        return self.out / f"logs/{name}.log"

    def processes(self, name):
        """Those that do the work: the fork server's children, and not their stand-ins or keepers."""
        controller, found = behind(self._run.pid), []
        if name == "controller":
            return [controller]
        if name in FORKS:
            for process in controller.children(True):
                with suppress(psutil.Error):
                    if process.name().startswith(f"{name}-") and process.status() != psutil.STATUS_ZOMBIE:
                        found.append(process)
            return sorted(found, key=lambda process: process.pid)
        for process in set(psutil.Process().children(True)) - set(controller.children(True)):
            with suppress(psutil.Error, OSError):
                logs_there = Path(f"/proc/{process.pid}/fd/1").readlink() == self.log(name)
                if logs_there and "resource_tracker" not in " ".join(process.cmdline()):
                    found.append(process)
        return sorted(found, key=lambda process: process.pid)

    def strike(self, fault, draws):
        """Returns the seconds from the fault to the second step that has every replica in service again."""
        lasting, delay_s = draws.random() < 0.5, draws.choice([0, draws.uniform(0, 0.02)])
        self._may_end = fault.kind == "fill" or (fault.role == "controller" and fault.kind in ("kill", "flip"))
        if (fault.kind, fault.role) == ("flip", "controller"):  # it needs an earlier checkpoint to go back to
            self._await(lambda _: len(list(self.out.glob("checkpoints/step-??????"))) > 1)[1].close()
        with ExitStack() as harm:
            event, answer = self._await(lambda event: event["phase"] == fault.phase)
            name = {"trainer": f"trainer-{draws.randrange(RANKS)}", "engine": f"engine-{draws.randrange(REPLICAS)}"}
            name = event.get("replica", name["engine"]) if fault.role == "engine" else name.get(fault.role, fault.role)
            if delay_s and fault.kind != "flip":  # it then lands within the phase, and not at its start
                answer.close()
                time.sleep(delay_s)
            harm.enter_context(HARMS[fault.kind](self, name, draws))
            answer.close()
            began = time.monotonic()
            # A lasting fault stays for as long as the run can do something about it.
            if lasting and fault.kind in ("stop", "cut") and (fault.role, fault.kind) != ("controller", "stop"):
                self._idle(PATIENCE_S)
                self.until_whole()
            elif lasting:
                self._idle(PATIENCE_S + 1)
            elif fault.kind not in ("kill", "flip"):
                self._idle(BRIEF_S)
        self.until_whole()
        return time.monotonic() - began

    def until_whole(self):
        for _ in range(3):  # the first may have been under way
            self._await(lambda event: event.get("replicas") == REPLICAS)[1].close()

    def finish(self):
        """By SIGTERM, and then a last few steps."""
        self._run.terminate()
        self._until_exit(143)
        self._start(f"steps={self.step + 3}")
        self._until_exit(0)
        return self.step

    def _start(self, *more):
        command = [sys.executable, "-m", "benchmarks.faults.watched", "train", "run.toml", *self._settings, *more]
        env = os.environ | WARM | {"CHAOS_SCRATCH": str(self.scratch)}
        with self.output.open("a") as output:
            self._run = psutil.Popen(command, cwd=self.scratch, env=env, stdout=output, stderr=output)

    def _await(self, wanted):
        """The event, and the connection on which the controller waits until that is closed."""
        deadline = time.monotonic() + HANG_S
        while time.monotonic() < deadline:
            if self._run.poll() is not None:
                if not self._may_end:
                    self.unprovoked.append(self.output.read_text()[-600:])
                self._start()
            if heard := self._hear():
                if wanted(heard[0]):
                    return heard
                heard[1].close()
        raise HangError(f"nothing came of {HANG_S} s:\n{self.output.read_text()[-3000:]}")

    def _idle(self, seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if heard := self._hear():
                heard[1].close()

    def _until_exit(self, code):
        deadline = time.monotonic() + HANG_S
        while self._run.poll() is None and time.monotonic() < deadline:
            self._idle(0.05)
        if self._run.poll() != code:
            raise HangError(f"it should have exited with {code}:\n{self.output.read_text()[-3000:]}")

    def _hear(self):
        if not select.select([self._listener], [], [], 0.05)[0]:
            return None
        connection, _ = self._listener.accept()
        # The controller may have been stopped or killed before it spoke.
        event = json.loads((select.select([connection], [], [], 1)[0] and connection.recv(1024)) or '{"phase": ""}')
        self.step = event.get("step", self.step)
        return event, connection
