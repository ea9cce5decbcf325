"""A role's own environment variables, in real runs and real engines."""

import asyncio
import os
import re
import subprocess
from contextlib import suppress

import psutil
import pytest

from pitstop.engines.sglang.adapter import SGLang
from pitstop.launch.commands import command
from pitstop.launch.local import LocalLauncher
from pitstop.messages import EngineSpec
from pitstop.refit.ops.allocator import ALLOCATOR_VARIABLES
from tests.support.cluster import SGLANG_PYTHON, START_S
from tests.support.live import Live
from tests.support.runs import PITSTOP, write_project
from tests.support.warm import WARM, behind

pytestmark = pytest.mark.slow


def test_each_role_gets_its_own_secret_which_is_stored_nowhere_and_may_change(tmp_path, model_folder):
    project = write_project(tmp_path, model_folder())
    settings = ["device=cpu", "steps=2", "trackers=tensorboard"]
    with Live(project, *settings, "trainer.env.KEY=sesame-t", "engine.env.KEY=sesame-e", gate=1) as run:
        run.reach(1)
        workers = [each for each in behind(run.process.pid).children(recursive=True) if "-P" in each.cmdline()]
        keys = {each.cmdline()[-2]: each.environ().get("KEY") for each in workers}
        assert keys == {"pitstop.trainers.fsdp.learner": "sesame-t", "pitstop.engines.builtin.server": "sesame-e"}
        assert not any("sesame" in " ".join(each.cmdline()) for each in workers)
        run.finish()
    assert run.said.count("sets KEY") == 2

    def pitstop(*arguments):
        options = {"cwd": project, "env": os.environ | WARM, "capture_output": True, "text": True, "check": True}
        return subprocess.run([*PITSTOP, *arguments], **options).stdout

    changed = ["reward.functions=rewards.py:gated", "steps=3", "trainer.env.KEY=sesame-new"]
    said = pitstop("check", "run.toml", *settings, *changed)
    assert "resuming from the checkpoint of step 2" in said and "sesame" not in said
    pitstop("report", "out")
    assert [path for path in project.rglob("*") if path.is_file() and b"sesame-" in path.read_bytes()] == []


@pytest.mark.all
def test_a_colocated_sglang_does_not_inherit_expandable_segments(tmp_path, model_folder, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True,max_split_size_mb:64")
    monkeypatch.setenv("SPT_NOENV", "1")  # or a process that sets its title would overwrite what /proc shows
    spec = EngineSpec(model=model_folder(), dtype="float32", colocated=True)

    async def environments_of_its_processes():
        found = []
        async with LocalLauncher(tmp_path) as launcher:
            await launcher.start(command("engine", SGLANG_PYTHON, SGLang.module, spec, "token", "1"), START_S)
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    if re.search("sglang::|spawn_main", " ".join(process.cmdline())):
                        found.append(process.environ())
        return found

    found = asyncio.run(environments_of_its_processes())
    assert {env[name] for env in found for name in ALLOCATOR_VARIABLES} == {"max_split_size_mb:64"}
