"""Which commands may go on with a run. `check` and `train` must agree."""

import asyncio
import json
import shutil
from pathlib import Path

import pytest

import pitstop
from pitstop.config.load import load_config
from pitstop.controller.checkpoint import Position, folder_of, write_manifest
from pitstop.controller.preflight.plan import make_plan
from pitstop.controller.resume.decide import marker_for, rewind
from pitstop.controller.resume.identity import identity
from pitstop.controller.supervisor import Supervisor
from pitstop.run_folder import FORMAT, Marker, RunFolder
from tests.support.models import save_model
from tests.support.resuming import check, edit
from tests.support.runs import write_project

ROW = {"question": "Say x", "Wanted Letter": "x", "note": "a", "system": "Be brief.", "hint": "h"}
REWARDS = """
def wanted(completion, wanted_letter):
    return float(wanted_letter in completion)

def anything(completions, **columns):
    return [0.0] * len(completions)

async def game(task, session):
    return 0.0
"""


class Started(Exception):
    """The command was accepted, and would now start its workers."""


@pytest.fixture
def project(tmp_path, model_folder, monkeypatch):
    async def start(*_):
        raise Started

    monkeypatch.setattr(Supervisor, "__aenter__", start)
    monkeypatch.chdir(write_project(tmp_path, shutil.copytree(model_folder(), tmp_path / "a/model")))
    (tmp_path / "tasks.jsonl").write_text(json.dumps(ROW) + "\n")
    (tmp_path / "rewards.py").write_text(REWARDS)
    edit(tmp_path / "run.toml", ":letters", ":wanted")
    return tmp_path


def begin(*overrides):
    """Leaves the folder of a run that has a checkpoint of step 2."""
    with asyncio.Runner() as runner:
        plan = make_plan(load_config(Path("run.toml"), overrides), runner.run)
        with RunFolder(plan.config, None) as folder:
            folder.marker = marker_for(plan, identity(plan), runner.run, print)
            rewind(plan.config, folder, print)
    folder_of(folder.path, 2).mkdir(parents=True)
    write_manifest(folder_of(folder.path, 2), Position(2, 8))


def assert_allowed(*overrides):
    check(*overrides)
    with pytest.raises(Started):
        pitstop.train("run.toml", *overrides)


def assert_refused(message, *overrides):
    marker = Path("out/run.json").read_bytes()
    with pytest.raises(pitstop.PitstopError, match=message) as checked:
        check(*overrides)
    with pytest.raises(pitstop.PitstopError) as trained:
        pitstop.train("run.toml", *overrides)
    assert str(checked.value) == str(trained.value) and Path("out/run.json").read_bytes() == marker


def test_settings_of_learning_may_change_and_are_printed_and_recorded(project, capsys):
    begin()
    changes = {
        "trainer.lr": 1e-4,
        "trainer.weight_decay": 0.1,
        "rollout.prompts": 2,
        "rollout.max_tokens": 4,
        "algorithm.clip_high": 0.3,
        "algorithm.kl": 0.1,
        "algorithm.max_staleness": 1,
        "reward.weights": [0.5],
    }
    assert_allowed(*(f"{key}={value}" for key, value in changes.items()))
    said = capsys.readouterr().out
    assert said.count("trainer.lr changes from 0.005 to 0.0001 at step 3") == 2
    assert said.count("algorithm.clip_high changes from its default to 0.3 at step 3") == 2
    recorded = json.loads((project / "out/run.json").read_text())["changes"]
    assert {change["key"]: change["now"] for change in recorded} == changes


@pytest.mark.parametrize("stored", [True, False])
def test_replay_and_the_size_of_images_are_recorded_as_changes_unless_the_run_is_older(project, model_folder, stored):
    common = f"model={model_folder('qwen3_vl_moe')}", "data.images=true"
    begin(*common, "trainer.routing_replay=true", "data.max_image_pixels=65536")
    keys, path = {"trainer.routing_replay", "data.max_image_pixels"}, project / "out/run.json"
    if not stored:
        marker = json.loads(path.read_text())
        marker["settings"] = {key: value for key, value in marker["settings"].items() if key not in keys}
        path.write_text(json.dumps(marker))
    assert_allowed(*common)
    assert {change["key"] for change in json.loads(path.read_text())["changes"]} == (keys if stored else set())


def test_a_change_is_undone_with_the_steps_that_had_it():
    marker = Marker(FORMAT).resumed(0, {"lr": 1}).resumed(10, {"lr": 2}).resumed(20, {"lr": 3})
    assert [(each.step, each.was, each.now) for each in marker.changes] == [(11, 1, 2), (21, 2, 3)]
    assert [(each.step, each.was, each.now) for each in marker.resumed(10, {"lr": 3}).changes] == [(11, 1, 3)]
    assert marker.resumed(10, {"lr": 1}).changes == marker.resumed(0, {"lr": 3}).changes == []


def test_check_refuses_what_train_refuses(project):
    begin()
    assert_refused(r"seed was 0; algorithm\.name was 'grpo'", "seed=1", "algorithm.name=rloo")
    assert_refused("already taken 2 steps", "steps=1")
    with RunFolder(load_config(Path("run.toml")), None):
        assert_refused("another run is using")
    (folder_of(project / "out", 2) / "position.json").unlink()
    assert_refused("no whole checkpoint")


def test_a_model_is_known_by_its_content(project):
    begin()
    assert_refused("differs from that in its weights", f"model={save_model(project / 'b/model', seed=1)}")
    (project / "a/model").rename(moved := project / "moved")
    (moved / "README.md").write_text("Notes")
    assert_allowed(f"model={moved}")
    edit(moved / "config.json", "10000.0", "20000.0")
    edit(moved / "chat_template.jinja", "a:", "b:")
    assert_refused(r"in its chat_template\.jinja, config\.json", f"model={moved}")


def test_so_is_a_teacher(project):
    distill = ["algorithm.name=distill", "rollout.temperature=1", f"teacher.model={save_model(project / 't', seed=1)}"]
    begin(*distill)
    assert_allowed(*distill)
    save_model(project / "t", seed=2)
    assert_refused(r"teacher\.model was .* in its weights", *distill)


@pytest.mark.parametrize("key", ["model", "teacher.model"])
def test_a_hub_name_is_known_by_its_revision(project, monkeypatch, key):
    def publish(revision, seed):
        repository = project / "hub/models--someone--tiny"
        save_model(repository / "snapshots" / revision, seed=seed)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(revision)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(project / "hub"))
    monkeypatch.setenv("PITSTOP_TOKEN", "secret")
    served = ["algorithm.name=distill", "rollout.temperature=1", "teacher.urls=http://127.0.0.1:1"]
    settings = [f"{key}=someone/tiny", *(served if key != "model" else [])]
    publish("a" * 40, seed=0)
    begin(*settings)
    assert_allowed(*settings)
    publish("b" * 40, seed=1)
    assert_refused(f"{key} was someone/tiny at revision a+, and someone/tiny at revision b+ differs", *settings)


@pytest.mark.parametrize(
    ("settings", "column", "refusal"),
    [
        ([], "note", None),
        ([], "Wanted Letter", "the column 'Wanted Letter'"),
        ([], "system", "other system turns"),
        (["reward.functions=rewards.py:anything"], "note", "the column 'note'"),
        (["environment.function=rewards.py:game"], "note", "the column 'note'"),
        (["data.prompt_template={question} {hint}"], "hint", "other prompts"),
    ],
)
def test_a_column_may_change_only_if_nothing_reads_it(project, settings, column, refusal):
    begin(*settings)
    (project / "tasks.jsonl").write_text(json.dumps(ROW | {column: "changed"}) + "\n")
    if refusal:
        assert_refused(refusal, *settings)
    else:
        assert_allowed(*settings)


def test_the_templates_arguments_may_not_change(project):
    edit(project / "a/model/chat_template.jinja", "a:", "a:{% if enable_thinking %}think{% endif %}")
    begin()
    assert_refused("other template arguments", "data.template_args={enable_thinking=true}")


def test_a_run_that_was_stored_before_there_were_images_goes_on_only_without_them(project, model_folder):
    model = f"model={model_folder('qwen3_vl')}"
    begin(model)
    marker = json.loads(Path("out/run.json").read_text())
    del marker["identity"]["settings"]["data.images"]
    Path("out/run.json").write_text(json.dumps(marker))
    assert_refused("data.images was False", model, "data.images=true")
    assert_allowed(model)


def test_an_agents_program_may_not_change_but_its_key_may_and_is_not_stored(project):
    for name in ("agent.sh", "other.sh"):
        (project / name).touch()
    begin("environment.command=sh agent.sh --key first-secret")
    assert "first-secret" not in json.dumps(json.loads(Path("out/run.json").read_text())["identity"])
    assert_allowed("environment.command=sh agent.sh --key second-secret")
    assert_refused("environment.command was", "environment.command=sh other.sh --key first-secret")
