"""`pitstop.start` on real workers: in a script, and in a notebook's kernel."""

import asyncio
import os
import queue
import runpy
import sys

import pytest
from jupyter_client.manager import run_kernel

import pitstop
from pitstop.controller.checkpoint import checkpoints_of, step_of
from pitstop.run_folder import read_marker
from tests.support.cluster import ROOT
from tests.support.models import load
from tests.support.runs import assert_each_step_and_task_once, rows, write_project
from tests.support.tensors import assert_same_bits
from tests.support.warm import WARM

pytestmark = pytest.mark.slow
TASKS = 7


@pytest.fixture
def project(tmp_path, model_folder, monkeypatch):
    monkeypatch.setenv(*WARM.copy().popitem())
    monkeypatch.chdir(write_project(tmp_path, model_folder(), TASKS))
    return tmp_path


def test_a_loop_of_ones_own_that_fails_and_resumes_ends_with_the_bits_of_the_built_in_one(project):
    async def own_loop(fail_at=None):
        async with pitstop.start("run.toml", "device=cpu", "cluster.colocate=true") as run:
            if not run.step:
                await run.evaluate()
            for step in range(run.step, run.config.steps):
                groups = await run.rollout()
                await run.forward_backward([each for group in groups for each in group], await run.advantages(groups))
                await run.optim_step()
                if step == fail_at:
                    raise ZeroDivisionError
                assert await run.refit() == step + 1
                if step >= 6:  # the engines release their memory for this, and serve again afterwards
                    await run.save("saved/here")
            await run.evaluate()
            with pytest.raises(pitstop.PitstopError, match="resumed at step 3, and has taken its 8 steps"):
                await run.forward_backward([], [])

    with pytest.raises(ZeroDivisionError):
        asyncio.run(own_loop(fail_at=2))
    asyncio.run(own_loop())
    assert_each_step_and_task_once(project, TASKS)
    built_in = pitstop.train("run.toml", "device=cpu", "out=built-in")
    assert_same_bits(load(project / "saved/here").state_dict(), load(built_in).state_dict())


def test_a_finished_loop_that_is_run_again_leaves_its_folder_as_it_was(project):
    async def own_loop():
        async with pitstop.start("run.toml", "device=cpu", "steps=1") as run:
            for _ in range(run.step, run.config.steps):
                await run.forward_backward((await run.rollout())[0], range(8))
                await run.optim_step()
                await run.refit()
                await run.evaluate()
                await run.save()
        return rows(project, "eval"), read_marker(project / "out").finished

    [row], finished = asyncio.run(own_loop())
    assert row["step"] == finished == 1 and asyncio.run(own_loop()) == ([row], 1)


def test_the_example_learns(project, model_folder, monkeypatch):
    example = ROOT / "examples/own_loop.py"
    settings = [f"model={model_folder()}", "out=out", "steps=2", "device=cpu", "reward.functions=rewards.py:letters"]
    monkeypatch.setattr(sys, "argv", ["own_loop.py", *settings])
    runpy.run_path(example, run_name="__main__")
    assert [row["grad_norm"] > 0 for row in rows(project, "metrics")] == [True, True]
    assert not load(project / "out/model").lm_head.weight.equal(load(model_folder()).lm_head.weight)
    assert len(example.read_text().splitlines()) <= 30


OPEN = """
import contextlib, threading, pitstop

lock = threading.Lock()  # so the reward cannot be pickled
def letters(completion):
    with lock:
        return sum(character.isascii() and character.isalpha() for character in completion) / 8

async def step(run):
    groups = await run.rollout(run.tasks[:4])
    episodes = [episode for group in groups for episode in group]
    advantages = [each.reward - sum(e.reward for e in group) / len(group) for group in groups for each in group]
    await run.forward_backward(episodes, advantages, loss=lambda logprobs, advantages: -advantages * logprobs)
    await run.optim_step(lr=5e-3)
    return await run.refit()

settings = "run.toml", "device=cpu", "reward.functions=[]", "steps=10000"
stack = contextlib.AsyncExitStack()
run = await stack.enter_async_context(pitstop.start(*settings, rewards=[letters]))
"""
ENDLESS = """
async with pitstop.start(*settings, rewards=[letters]) as run:
    while True:
        await step(run)
"""


@pytest.mark.all
def test_a_run_spans_the_cells_of_a_notebook_and_an_interrupt_saves(project):
    def cell(code, interrupt_at=None):
        """Returns the name of the cell's error, if any, and what it printed."""
        sent, said, error = kernel.execute(code, stop_on_error=False), "", None
        while True:
            try:
                message = kernel.get_iopub_msg(timeout=200)
            except queue.Empty:
                pytest.fail(f"the kernel is silent after:\n{said}")
            content = message["content"]
            said += content.get("text", "") + "".join(content.get("traceback", ()))
            error = content.get("ename", error)
            if interrupt_at and interrupt_at in said:
                interrupt_at = kernel.parent.interrupt_kernel()
            if content.get("execution_state") == "idle" and message["parent_header"].get("msg_id") == sent:
                return error, said

    with run_kernel(env=os.environ | {"IPYTHONDIR": str(project / "ipython")}) as kernel:
        for code in (OPEN, "for _ in range(8): await step(run)", "await stack.aclose()"):
            error, said = cell(code)
            assert not error, said
        first, *_, last = rows(project, "metrics")
        assert last["step"] == 8 and last["reward/mean"] > first["reward/mean"] + 0.3

        error, said = cell(ENDLESS, interrupt_at="   10/10000")
        assert error == "KeyboardInterrupt" and "resuming from the checkpoint of step 8" in said, said
        assert step_of(checkpoints_of(project / "out")[-1]) == len(rows(project, "metrics")) >= 10
        assert cell("print(1 + 1)") == (None, "2\n")
