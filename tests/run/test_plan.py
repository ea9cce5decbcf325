"""What is refused before any process starts."""

import shutil
import sys
from pathlib import Path

import pytest

from pitstop.config_file import load_config
from pitstop.errors import PitstopError
from pitstop.run.plan import make_plan
from tests.support.cluster import ROOT


@pytest.fixture
def plan(model_folder):
    base = [f"model={model_folder()}", "device=cpu"]
    return lambda *overrides: make_plan(load_config(ROOT / "examples/quickstart.toml", [*base, *overrides]))


def test_the_plan_counts_distinct_prompts_and_says_what_auto_chose(plan, tmp_path):
    (tmp_path / "tasks.jsonl").write_text('{"prompt": "a", "answer": 1}\n' * 5 + '{"prompt": "bb", "answer": 1}\n')
    summary = plan(f"data.train={tmp_path}/tasks.jsonl").summary
    assert summary["tasks"].startswith("6, with 2 distinct prompts") and summary["refit"] == "shm (chosen by auto)"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.train=/no/tasks.jsonl"], "cannot read the tasks in /no/tasks.jsonl"),
        (["model=/no/model"], "the model folder /no/model does not exist"),
        (["model=nobody/nothing"], "the model nobody/nothing is not a folder here, and the hub did not give it"),
        (["engine.backend=sglnag"], "unknown engine 'sglnag'; choose from builtin, megatron, sglang"),
        (["trainer.backend=no_such:Trainer"], "cannot load the trainer no_such:Trainer"),
        (["engine.backend=sglang", "engine.python=/no/python"], "engine.python = /no/python cannot be run"),
        (["engine.tp=2"], "no tensor parallelism"),
        (["engine.args.speed=11"], "unknown key engine.args.speed"),
        (["refit.transport=cuda_ipc"], "needs the weights on a GPU; use shm"),
        (["refit.transport=disk", "refit.mode=streamed"], "cannot stream"),
        (["refit.delta=on", "refit.mode=streamed"], "the streamed mode takes none"),
        (["out=/dev/null/run"], "/dev/null is a file"),
        (["rollout.max_tokens=2040"], "80 prompts leave no room .*train.jsonl, line 1"),
        (["engine.urls=http://127.0.0.1:1"], "PITSTOP_TOKEN"),
        (["engine.urls=127.0.0.1:1"], "write it as http://host:port"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(plan, overrides, message, monkeypatch):
    monkeypatch.delenv("PITSTOP_TOKEN", raising=False)
    with pytest.raises(PitstopError, match=message):
        plan(*overrides)


@pytest.mark.parametrize(
    ("override", "message"), [("engine.tp=3", "does not divide 4 heads"), ("engine.args.port=1", "cannot set --port")]
)
def test_sglangs_own_limits_are_checked(plan, override, message, monkeypatch):
    monkeypatch.setenv("PITSTOP_TOKEN", "key")
    with pytest.raises(PitstopError, match=message):
        plan("engine.backend=sglang", "engine.urls=http://127.0.0.1:1", override)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [("model.safetensors", "version https://git-lfs", "Git LFS"), ("generation_config.json", "{", "bad generation")],
)
def test_a_damaged_model_folder_is_refused(plan, model_folder, tmp_path, file, content, message):
    (shutil.copytree(Path(model_folder()), tmp_path / "model") / file).write_text(content)
    with pytest.raises(PitstopError, match=message):
        plan(f"model={tmp_path}/model")


def test_nccl_is_refused_where_an_engine_shares_the_trainers_gpu(plan, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.delenv("NCCL_HOSTID", raising=False)
    with pytest.raises(PitstopError, match=r"cannot join two processes on one GPU.* use cuda_ipc"):
        plan("device=cuda", "refit.transport=collective")


def test_an_interpreter_without_the_engine_is_named(plan):
    with pytest.raises(PitstopError, match=f"{sys.executable} lacks sglang.*set engine.python"):
        plan("engine.backend=sglang")
