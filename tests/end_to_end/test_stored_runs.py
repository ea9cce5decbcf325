"""Run folders that an earlier release wrote still export, report and resume."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import pitstop
from pitstop.cli.export import export
from pitstop.report.record import read_record
from pitstop.tasks.data.dataset import in_training_order
from tests.support.cluster import MEGATRON_PYTHON
from tests.support.models import load, save_model
from tests.support.resuming import check, edit
from tests.support.runs import rows
from tests.support.tensors import assert_same_bits
from tests.support.warm import WARM

STORED = Path(__file__).parents[1] / "stored/format-2"
TRAINERS = {"fsdp": [], "megatron": ["trainer.backend=megatron", f"trainer.python={MEGATRON_PYTHON}"]}


def copied(tmp_path, monkeypatch, trainer="fsdp"):
    project = shutil.copytree(STORED, tmp_path / "project")
    (project / trainer).rename(project / "out")
    monkeypatch.chdir(project)
    return project


@pytest.mark.parametrize("trainer", TRAINERS)
def test_it_exports_and_reports(trainer, tmp_path):
    export(STORED / trainer, tmp_path / "exported", step=2)
    trained, source = (load(folder).lm_head.weight for folder in (tmp_path / "exported", STORED / "model"))
    assert not torch.equal(trained, source) and torch.allclose(trained, source, atol=0.011)
    record = read_record(STORED / trainer, trainer, room=1 << 20)
    assert [point["reward/mean"] for point in record.metrics.points] == [3.875, 2.25]
    assert record.samples.totals == {"": 16} and record.finished == (trainer == "megatron")


@pytest.mark.slow
@pytest.mark.parametrize("trainer", TRAINERS)
def test_it_resumes_with_other_settings_which_take_effect(trainer, tmp_path, monkeypatch, capsys):
    project = copied(tmp_path, monkeypatch, trainer)
    monkeypatch.setenv(*WARM.copy().popitem())
    changes = ["trainer.lr=0", "rollout.prompts=3", "rollout.max_tokens=5", "reward.weights=2"]
    model = pitstop.train("run.toml", "out=out", "steps=4", *changes, *TRAINERS[trainer])

    assert "trainer.lr changes from 0.005 to 0.0 at step 3" in capsys.readouterr().out
    assert_same_bits(load(model).state_dict(), load(STORED / trainer / "checkpoints/step-000002/model").state_dict())
    metrics, rollouts = rows(project, "metrics"), rows(project, "rollouts")
    assert [(row["step"], row["samples"]) for row in metrics] == [(1, 8), (2, 8), (3, 12), (4, 12)]
    assert all(row["grad_norm"] > 0 for row in metrics)
    assert all(len(row["versions"]) <= 5 and row["reward"] == 2 * row["rewards"]["letters"] for row in rollouts[16:])
    order = in_training_order(range(5), seed=0)
    assert [row["task_id"] for row in rollouts[::4]] == [next(order) for _ in range(10)]

    marker = json.loads((project / "out/run.json").read_text())
    assert marker["format"] == 3 and {"step": 3, "key": "rollout.prompts", "was": 2, "now": 3} in marker["changes"]
    assert "rollout.max_tokens changes from 8 to 5 at step 3." in read_record(project / "out", "", 1 << 20).notes
    edit(project / "tasks.jsonl", '"scale": 2', '"scale": 7')
    with pytest.raises(pitstop.PitstopError, match="the column 'scale'"):
        check("out=out", "steps=5", *TRAINERS[trainer])


def test_its_migration_says_which_tasks_are_now_read_differently(tmp_path, monkeypatch, capsys):
    project = copied(tmp_path, monkeypatch)
    check("out=out")
    said = capsys.readouterr().out
    assert "5 tasks are now read differently" in said and "resuming from the checkpoint of step 2" in said
    assert (project / "out/run.json").read_bytes() == (STORED / "fsdp/run.json").read_bytes()


def test_its_migration_allows_for_prompts_that_have_grown_past_the_limit(tmp_path, monkeypatch, capsys):
    project = copied(tmp_path, monkeypatch)
    edit(project / "out/config.toml", "[data]\n", "[data]\nmax_prompt_tokens = 20\n")  # too few for a system turn
    check("out=out", "data.max_prompt_tokens=20")
    said = capsys.readouterr().out
    assert "3 too long" in said and "now skips other tasks" in said
    with pytest.raises(pitstop.PitstopError, match="other prompts or answers"):
        check("out=out", "data.max_prompt_tokens=21")


def test_its_migration_still_refuses_another_run(tmp_path, monkeypatch):
    project = copied(tmp_path, monkeypatch)
    with pytest.raises(pitstop.PitstopError, match="seed was 0"):
        check("out=out", "seed=1")
    with pytest.raises(pitstop.PitstopError, match=r"data\.shuffle was True"):
        check("out=out", "data.shuffle=false")
    renamed = shutil.copytree(project / "model", project / "renamed")
    with pytest.raises(pitstop.PitstopError, match="model was 'model'"):
        check("out=out", f"model={renamed}")

    edit(project / "out/config.toml", "/srv/example", str(project))  # its model is still there to compare with
    check("out=out", f"model={renamed}")
    with pytest.raises(pitstop.PitstopError, match=r"differs from that in its .*weights"):
        check("out=out", f"model={save_model(project / 'b/model')}")

    edit(project / "tasks.jsonl", '"yy"', '"zz"')
    with pytest.raises(pitstop.PitstopError, match="other prompts or answers"):
        check("out=out")
