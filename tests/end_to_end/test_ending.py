"""However a run ends, it saves its last whole step, and goes on from there as if it had not ended."""

import asyncio
import os
import shutil
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest

import pitstop
from pitstop.controller.checkpoint import checkpoints_of, step_of
from pitstop.controller.logprob_check import LogprobCheck
from pitstop.errors import LogprobGapError, WorkerError
from pitstop.fleet.replica import Replica
from pitstop.refit import RefitError
from pitstop.run_folder import RunFolder
from pitstop.trainers.client import TrainerClient
from tests.support.live import Live, is_alive, wait_for
from tests.support.models import load, save_model
from tests.support.runs import PITSTOP, assert_each_step_and_task_once, rows, write_project
from tests.support.tensors import assert_same_bits
from tests.support.warm import WARM, behind

pytestmark = pytest.mark.slow
TASKS = 7
LOSS = """
import pathlib

def loss(logprobs, advantages):
    if pathlib.Path("broken").exists():
        raise MemoryError("no room")
    return -logprobs * advantages
"""


@pytest.fixture
def project(tmp_path, model_folder, monkeypatch):
    monkeypatch.setenv(*WARM.copy().popitem())
    monkeypatch.chdir(write_project(tmp_path, model_folder(), TASKS))
    return tmp_path


def train(*overrides):
    return pitstop.train("run.toml", "device=cpu", *overrides)


def saved(project):
    """Returns the newest checkpoint's step, up to which the rows must reach."""
    step = step_of(checkpoints_of(project / "out")[-1])
    assert [row["step"] for row in rows(project, "metrics")] == list(range(1, step + 1))
    return step


def before(patch, owner, name, action):
    """Calls `action` with the arguments of each call of an async method."""
    original = getattr(owner, name)

    async def method(self, *arguments, **named):
        action(*arguments)
        return await original(self, *arguments, **named)

    patch.setattr(owner, name, method)


def at_call(number, action):
    calls = iter(range(1, 1000))
    return lambda *_: next(calls) == number and action()


def raising(error):
    def action():
        raise error

    return action


def interrupt():
    os.kill(os.getpid(), signal.SIGINT)


def test_errors_and_ctrl_c_lose_no_step_and_change_no_bit(project, monkeypatch, capsys):
    def command(*overrides):
        (project / "broken").unlink(missing_ok=True)
        return train("algorithm.loss=own.py:loss", *overrides)

    async def notebook_cell():
        command()

    def in_a_notebook():
        loop = asyncio.new_event_loop()  # as a kernel's, it leaves SIGINT alone
        try:
            loop.run_until_complete(notebook_cell())
        finally:
            loop.close()

    (project / "own.py").write_text(LOSS)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    for owner, method, call, action, start, error, step in [
        (LogprobCheck, "check", 2, raising(LogprobGapError("a gap")), command, LogprobGapError, 1),
        (Replica, "refit", 2, raising(ZeroDivisionError("a bug, after the updates")), command, ZeroDivisionError, 2),
        (TrainerClient, "forward_backward", 2, (project / "broken").touch, command, WorkerError, 3),
        (TrainerClient, "forward_backward", 1, interrupt, command, KeyboardInterrupt, 4),
        (TrainerClient, "optim_step", 1, interrupt, in_a_notebook, KeyboardInterrupt, 5),
    ]:
        with monkeypatch.context() as patch, pytest.raises(error):
            before(patch, owner, method, at_call(call, action))
            start()
        assert saved(project) >= step and f"step {saved(project)} is saved" in capsys.readouterr().out
        assert saved(project) == step or error is KeyboardInterrupt  # a tiny step may end before the signal is seen
    assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler

    resumed = load(command())
    assert_each_step_and_task_once(project, TASKS)
    assert_same_bits(resumed.state_dict(), load(command("out=calm")).state_dict())


def test_a_step_that_fails_between_its_updates_is_not_saved_as_a_whole_one(project, monkeypatch, capsys):
    before(monkeypatch, TrainerClient, "optim_step", at_call(4, raising(ZeroDivisionError())))
    with pytest.raises(ZeroDivisionError):
        train("algorithm.mini_batches=2", "data.eval=")
    assert "step 2 failed after some of its updates" in capsys.readouterr().out and not checkpoints_of(project / "out")


def test_rows_that_could_not_be_written_are_written_before_their_step_is_saved(project, monkeypatch):
    append, fail_once = RunFolder.append, at_call(4, raising(OSError("the disk was full for a moment")))
    monkeypatch.setattr(RunFolder, "append", lambda *arguments: fail_once() or append(*arguments))
    with pytest.raises(OSError, match="for a moment"):
        train("data.eval=")
    assert saved(project) == 2 and len(rows(project, "rollouts")) == 2 * 32


def test_updates_that_are_never_finite_are_counted_and_then_save_and_stop(project, capsys):
    (project / "own.py").write_text("def loss(logprobs):\n    return logprobs * float('inf')\n")
    with pytest.raises(pitstop.PitstopError, match="not finite"):
        train("algorithm.loss=own.py:loss", "data.eval=")
    assert "step 3 skipped 1 of its updates (3 so far)" in capsys.readouterr().out and saved(project) == 3


def test_a_trainer_whose_weights_no_replica_takes_saves_before_it_restarts(project, monkeypatch, capsys):
    def refuse(version):
        if version == 2 and not checkpoints_of(project / "out"):
            raise RefitError("the publisher is gone")

    before(monkeypatch, Replica, "refit", refuse)
    train("steps=3", "data.eval=", "cluster.colocate=true")
    said = capsys.readouterr().out
    assert "the trainer is lost" in said and "resuming from the checkpoint of step 2" in said and saved(project) == 3
    assert "taken again" not in said


def test_a_colocated_trainer_is_restored_while_the_engines_have_released_their_memory(project, monkeypatch):
    settings, events = ["data.eval=", "cluster.colocate=true", "trainer.offload=true"], []
    train("steps=1", *settings)
    for owner, method in [(Replica, "attach"), (Replica, "release"), (TrainerClient, "restore"), (Replica, "refit")]:
        before(monkeypatch, owner, method, lambda *_, method=method: events.append(method))
    train("steps=2", *settings)
    assert events[:4] == ["attach", "release", "restore", "refit"] and saved(project) == 2


def job_of(run):
    """Lists every process of a run: the keepers and stand-ins, and the forks that work for them."""
    controller = behind(run.process.pid)
    return list({controller, *(each for child in controller.children(True) for each in (child, behind(child.pid)))})


@pytest.mark.parametrize(
    ("how", "settings"),
    [(signal.SIGTERM, ["trainer.ranks=2", "cluster.colocate=true"]), (signal.SIGHUP, ["algorithm.max_staleness=1"])],
)
def test_a_signal_to_every_process_of_the_job_saves_and_leaves_nothing(project, how, settings):
    with Live(project, "device=cpu", "data.eval=", *settings, gate=2) as run:
        run.until_said("step 2/")
        job = job_of(run)
        assert run.worker("trainer-0") in job and run.worker("engine-0") in job
        for process in sorted(job, key=lambda process: process != behind(run.process.pid)):
            with suppress(psutil.NoSuchProcess):
                process.send_signal(how)
        run.finish(128 + how)
    assert saved(project) >= 2 and f"stopped by {how.name}" in run.said and "Traceback" not in run.said
    wait_for(lambda: not any(map(is_alive, job)), "the job's processes to end", 10)
    assert not list(project.glob("out/**/*.partial")) and not (project / "out/controller.json").exists()


def test_a_second_ctrl_c_does_not_wait_for_the_trainer(project):
    with Live(project, "device=cpu", "data.eval=", "cluster.patience_s=1000", gate=1) as run:
        run.reach(1)
        job = job_of(run)
        run.worker("trainer-0").suspend()
        run.process.send_signal(signal.SIGINT)
        run.until_said("a second Ctrl-C ends at once")
        with pytest.raises(psutil.TimeoutExpired):
            run.process.wait(0.5)
        run.process.send_signal(signal.SIGINT)
        run.finish(130)
    assert run.said.endswith("interrupted\n") and not checkpoints_of(project / "out")
    wait_for(lambda: not any(map(is_alive, job)), "the job's processes to end", 10)


def test_a_closed_stdout_and_stderr_end_nothing(project):
    (project / "loud.py").write_text("def loud(completion):\n    print(completion, flush=True)\n    return 0.0\n")
    command = [*PITSTOP, "train", "run.toml", "device=cpu", "steps=2", "reward.functions=loud.py:loud"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as run:
        next(line for line in run.stdout if line.startswith(b"starting the trainer"))
        run.stdout.close()
        assert run.wait(200) == 0
    assert saved(project) == 2


@pytest.mark.parametrize(("key", "worker"), [("model", "trainer-0"), ("teacher.model", "teacher-0")])
def test_a_lost_worker_does_not_start_again_on_an_overwritten_model(project, model_folder, key, worker):
    settings = [f"{key}={shutil.copytree(model_folder(), project / 'mine')}"]
    settings += ["algorithm.name=distill", "rollout.temperature=1"] if key == "teacher.model" else []
    with Live(project, "device=cpu", "data.eval=", "checkpoint_every=1", *settings, gate=1) as run:
        run.until_checkpoint(1)
        shutil.move(f"{save_model(project / 'other', seed=1)}/model.safetensors", project / "mine/model.safetensors")
        run.worker(worker).kill()
        run.finish(1)
    assert f"{key} in {project / 'mine'} has changed in its weights" in run.said and saved(project) == 1
