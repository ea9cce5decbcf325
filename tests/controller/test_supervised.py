"""Plans supervised fine-tuning, and renders its rows in workers. No trainer starts."""

import asyncio
import json
from contextlib import closing

import psutil
import pytest
from rich.console import Console

from pitstop.cli.data import print_tasks
from pitstop.concurrency import together
from pitstop.config.load import load_config
from pitstop.controller.preflight import demonstrations
from pitstop.controller.preflight.plan import make_plan
from pitstop.errors import InputError
from pitstop.fleet.pool import Fleet
from pitstop.models.end_of_turn import add_end_of_turn
from pitstop.report.progress import Progress
from tests.support.demonstrations import chat, write_project, write_rows


@pytest.fixture
def project(tmp_path, model_folder):
    return write_project(tmp_path, model_folder())


def planned(project, *overrides, rows=None, **options):
    if rows:
        write_rows(project / "rows.jsonl", [{"messages": chat(*texts)} for texts in rows])
    return closing(make_plan(load_config(project / "run.toml", overrides), **options))


def test_the_defaults_suit_it(project):
    (project / "run.toml").write_text('model = "model"\ndata.train = "rows.jsonl"\nalgorithm.name = "sft"')
    with planned(project, rows=[("Hi", "Ho")] * 20) as plan:
        assert (plan.config.steps, plan.config.trainer.lr, plan.rewards, plan.placement.servers) == (3, 2e-5, [], [])
        assert plan.summary["steps"] == "3 of sft, each 8 rows" and not {"engine", "refit"} & plan.summary.keys()
        assert plan.summary["first row"].endswith("<start>u:Hi<end><start>a:⟦Ho<end>⟧")
    with planned(project, "steps=7", "trainer.lora_rank=4") as plan:
        assert (plan.config.steps, plan.config.trainer.lr) == (7, 2e-4)
        with plan.run_folder() as folder:
            folder.path.joinpath("run.json").touch()
            folder.rewind(0)
    make_plan(load_config(folder.path / "config.toml")).close()  # what the run stores has no key that it refuses


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("algorithm.epochs=3", "top-level key `epochs`"),
        ("algorithm.kl=0.1", "algorithm.kl has no effect with sft"),
        ("algorithm.average=constant", "which sft lacks"),
        ("rollout.samples=8", "rollout.samples has no effect"),
        ("rollout.max_tokens=64", "set data.max_tokens"),
        ("reward.functions=math", "reward.functions has no effect"),
        ("engine.backend=vllm", "engine.backend has no effect"),
        ("eval.samples=4", "eval.samples has no effect"),
        ("cluster.colocate=true", "cluster.colocate has no effect"),
        ("data.max_tokens=4096", "the model takes 2048"),
        ("data.max_tokens=3", "every row is too long"),
        ("algorithm.name=grpo data.max_tokens=64", "only for sft"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(project, override, message):
    with pytest.raises(InputError, match=message):
        planned(project, *override.split())


def test_rows_that_cannot_be_learned_are_counted_and_named_and_none_is_cut(project):
    rows = [("Hi", "Ho"), ("Hi",), ("Hi", "x" * 100), ("Hi", "x" * 3000), ("y" * 20, "Ho")]
    with pytest.raises(InputError, match=r"(?s)line 4, with 3,010 tokens, and the model takes 2,048.*data.max_tokens"):
        planned(project, rows=rows)
    for limits, kept in (
        (["data.max_tokens=110"], [0, 2, 4]),
        (["data.max_tokens=109", "data.max_prompt_tokens=9"], [0]),
    ):
        with planned(project, *limits) as plan:
            assert [task.id for task in plan.tasks] == kept
    line = plan.summary["tasks"].replace(str(project), "")
    assert "1 skipped for having no reply to learn, the first being /rows.jsonl, line 2" in line
    assert "3 skipped as too long, the first being /rows.jsonl, line 3, with 110 tokens" in line


def test_a_long_row_that_the_plan_did_not_measure_is_left_out_in_its_turn(project, monkeypatch):
    for name in ("SAMPLE_ROWS", "LONGEST_ROWS", "LONGEST_BYTES"):
        monkeypatch.setattr(demonstrations, name, 1)
    lengths = [1, 300, 200, 2, 100, 3, 4, 5]
    warnings, ended = [], []

    async def played(plan):
        async def play(task):
            group = await pool.play(task, task.id)
            ended.append(task.id)
            return [episode.sampled_count - 1 for episode in group]

        async with plan.pool(Fleet(), None, project, warnings.append) as pool:
            first = await together(map(play, plan.tasks))
            for process in psutil.Process(plan.workers.nursery._pid).children():
                process.kill()
            assert await together(map(play, plan.tasks)) == first and len(pool.left_out) == 2
            return first

    with planned(project, "data.max_tokens=50", "rollout.workers=3", rows=[("Hi", "x" * n) for n in lengths]) as plan:
        assert "1 skipped as too long" in plan.summary["tasks"] and "when its turn comes" in plan.summary["tasks"]
        assert plan.context == 50
        assert asyncio.run(played(plan)) == [[1], [], [2], [], [3], [4], [5]]
    assert ended == [0, 2, 3, 4, 5, 6, 7] * 2
    assert len(warnings) == 2 and "line 3 has 210 tokens, and data.max_tokens is 50" in warnings[0]


@pytest.mark.parametrize(("tokens", "said"), [(0, "all rows were left out"), (5, "no finite loss")])
def test_a_step_without_a_loss_says_why(tokens, said, capsys):
    Progress(1, Console()).stepped({"step": 1, "epoch": 1.0, "tokens": tokens, "time/step": 0.1})
    assert said in capsys.readouterr().out


@pytest.mark.parametrize("settings", ["", "trainer.lora_rank=4", "trainer.backend=megatron"])
def test_the_memory_plan_gives_the_gpus_to_the_trainer_alone(project, settings, monkeypatch):
    monkeypatch.setattr("pitstop.controller.preflight.plan.check_interpreter", lambda *_: None)
    with planned(project, "trainer.ranks=2", *settings.split(), gpus=2) as plan:
        memory = plan.summary["memory"]
        assert "GPU 0, 1" in memory and "optimizer" in memory and "engine" not in memory and "snapshot" not in memory
        assert plan.memory.setting.work.longest == plan.context == 48


def test_pitstop_data_shows_what_is_learned(project, capfd):
    write_rows(project / "rows.jsonl", [{"messages": chat(*texts)} for texts in (("A", "b", "C", "d"), ("A",))])
    print_tasks(str(project / "run.toml"), [])
    first, second = map(json.loads, capfd.readouterr().out.splitlines())
    given = [{"given": f"<start>u:{text}<end><start>a:"} for text in "AC"]
    assert first["segments"] == [[given[0], {"learned": "b<end>"}, given[1], {"learned": "d<end>"}]]
    assert (first["tokens"], first["learned_tokens"], second["skipped"]) == (20, 4, "it has no reply to learn")


@pytest.mark.parametrize(("generation", "expected"), [(None, [1, 7]), ({"eos_token_id": [2, 3]}, [2, 3, 7])])
def test_a_saved_model_stops_where_it_did_and_at_the_end_of_its_turn(tmp_path, generation, expected):
    (tmp_path / "config.json").write_text('{"text_config": {"eos_token_id": 1}}')
    if generation:
        (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    for _ in range(2):
        add_end_of_turn(tmp_path, 7)
    assert json.loads((tmp_path / "generation_config.json").read_text()) == {"eos_token_id": expected}
