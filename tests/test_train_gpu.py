"""`pitstop train` on one GPU. Every backend must be installed in the interpreter that runs the tests."""

import os
import sys

import pytest

from tests.support.runs import assert_learned, rows, train, write_project

pytestmark = [pytest.mark.slow, pytest.mark.gpu]
COLOCATED = "cluster.colocate=true trainer.offload=true"
RUNS = [
    ("fsdp", "builtin", "cuda_ipc", "trainer.gradient_checkpointing=true"),
    ("fsdp", "builtin", "cuda_ipc", f"{COLOCATED} refit.mode=streamed"),
    ("fsdp", "builtin", "nixl", "trainer.offload=true"),
    ("fsdp", "builtin", "collective", ""),
    ("fsdp", "sglang", "cuda_ipc", ""),
    ("fsdp", "megatron", "cuda_ipc", ""),
    ("megatron", "sglang", "cuda_ipc", COLOCATED),
]


def as_its_own_host(folder, name):
    """An interpreter that NCCL takes for another machine, so that it may share the GPU."""
    script = folder / name
    script.write_text(f'#!/bin/sh\nNCCL_HOSTID={name} NCCL_IB_DISABLE=1 exec "{sys.executable}" "$@"\n')
    script.chmod(0o755)
    return f"{name}.python={script}"


@pytest.mark.parametrize(("trainer", "engine", "transport", "settings"), RUNS)
def test_a_run_learns(trainer, engine, transport, settings, tmp_path, model_folder):
    project, env = write_project(tmp_path, model_folder()), dict(os.environ)
    overrides = [f"trainer.backend={trainer}", f"engine.backend={engine}", *settings.split()]
    if transport != "cuda_ipc":  # which `auto` must choose
        overrides.append(f"refit.transport={transport}")
    if transport == "collective":
        overrides += [as_its_own_host(tmp_path, role) for role in ("trainer", "engine")]
        env["NCCL_HOSTID"] = "controller"
    assert_learned(project, train(project, *overrides, env=env), transport, gap=1)
    assert {row["refit/mode"] for row in rows(project, "metrics")} == {
        "streamed" if "streamed" in settings else "staged"
    }
