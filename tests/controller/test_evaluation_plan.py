"""What the plan makes of `[eval]` and `epochs`, and which settings `pitstop eval` takes."""

import json
from contextlib import closing

import pytest

from pitstop.cli.evaluate import evaluation_config
from pitstop.config.load import load_config
from pitstop.controller.preflight.length import with_steps
from pitstop.controller.preflight.plan import make_plan
from pitstop.errors import InputError, RewardError

CONFIG = """
model = "{model}"
device = "cpu"
data = {{ train = "tasks.jsonl", eval = {{ aime = "tasks.jsonl", long = "long.jsonl" }} }}
reward = {{ functions = ["exact"] }}
rollout = {{ prompts = 4, samples = 6, max_tokens = 8, temperature = 0.7 }}
"""


@pytest.fixture
def file(tmp_path, model_folder):
    lines = [json.dumps({"prompt": "x" * length, "answer": "1"}) + "\n" for length in [*range(1, 11), 100]]
    (tmp_path / "tasks.jsonl").write_text("".join(lines))
    (tmp_path / "long.jsonl").write_text(lines[-1])
    (tmp_path / "run.toml").write_text(CONFIG.format(model=model_folder()))
    return tmp_path / "run.toml"


def planned(file, *overrides):
    with closing(make_plan(load_config(file, [f"out={file.parent}/out", *overrides]))) as plan:
        return plan


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("eval.keep_best=sets/amie/reward/mean", r"did you mean sets/aime/reward/mean\?"),
        (
            "eval.keep_best=pass@8 eval.samples=4",
            "Choose from reward/mean, rewards/exact, avg@4, pass@1, pass@2, pass@4",
        ),
        ("eval.keep_best=rewards/exactly", r"did you mean rewards/exact\?"),
        ("eval.pass_reward=math", "'math' is not a reward; choose from exact"),
        ("eval.max_tokens=100000", "no room for eval.max_tokens = 100000"),
        ("data.max_prompt_tokens=50", "every task of data.eval.long is too long"),
    ],
)
def test_an_evaluation_that_cannot_work_is_refused_in_the_plan(file, overrides, message):
    with pytest.raises(InputError, match=message):
        planned(file, *overrides.split())


def test_a_schedule_needs_validation_tasks_unless_they_are_turned_off(file):
    assert "validate" not in planned(file, "data.eval=", "eval.every=2", "eval.keep_best=pass@1").summary
    file.write_text(file.read_text().replace(', eval = { aime = "tasks.jsonl", long = "long.jsonl" }', ""))
    with pytest.raises(InputError, match=r"eval\.every is set, but there are no validation tasks"):
        planned(file, "eval.every=2")


def test_the_plan_shows_the_evaluation_and_gives_the_engines_room_for_it(file):
    settings = ["eval.every=5", "eval.samples=4", "eval.max_tokens=50", "eval.keep_best=sets/long/rewards/exact/detail"]
    plan = planned(file, *settings)
    assert plan.summary["sets"] == "aime (11), long (1)" and plan.context == planned(file).context + 42
    assert plan.summary["validate"] == (
        "every 5 steps, and before and after training: 4 samples of each task x up to 50 tokens, greedy (set "
        "eval.temperature, or eval.samples will do nothing)"
    )


@pytest.mark.parametrize(
    ("overrides", "steps"),
    [
        ("", 100),
        ("epochs=2", 200),
        ("epochs=1.1", 110),
        ("epochs=0.001", 1),
        ("epochs=0.502", 51),
        ("epochs=2 steps=100", 100),
        ("epochs=2 steps=300", 200),
    ],
)
def test_the_shorter_of_the_lengths_that_are_given_holds(file, overrides, steps):
    assert with_steps(load_config(file, overrides.split()), tasks=400).steps == steps


def test_epochs_count_only_the_tasks_that_are_not_skipped(file):
    plan = planned(file, "data.eval=", "data.max_prompt_tokens=50", "epochs=2", "algorithm.name=dapo")
    assert plan.config.steps == 5 and plan.summary["steps"].startswith("5 of dapo")
    assert plan.summary["epochs"] == "2, which 5 steps cover; the prompts that replace tied groups come on top"
    assert plan.rewards[0].config.steps == 5  # TRL's rewards get it as trainer_state.max_steps


@pytest.mark.parametrize(
    ("section", "overrides", "expected"),
    [
        ("", "", (6, 0.7, 1, 8)),
        ("", "eval.top_p=0.8 rollout.samples=32", (32, 0.7, 0.8, 8)),
        ("", "rollout.top_p=0.8 eval.max_tokens=20", (6, 0.7, 0.8, 20)),
        ("every = 2", "", (1, 0, 1, 8)),
        ("samples = 4\ntemperature = 0.6", "eval.temperature=0.3", (4, 0.3, 1, 8)),
        ("samples = 4\ntemperature = 0.6\nmax_tokens = 20", "rollout.samples=32", (32, 0.6, 1, 20)),
    ],
)
def test_the_command_samples_as_the_runs_evaluations_or_else_its_rollouts_do(file, section, overrides, expected):
    file.write_text(f"{file.read_text()}[eval]\n{section}")
    config = evaluation_config(str(file), overrides.split(), None)
    assert (config.eval.samples, config.eval.temperature, config.eval.top_p, config.rollout.max_tokens) == expected


def test_the_command_can_replace_a_runs_judge_but_not_ignore_one_that_it_is_given(file):
    file.write_text(file.read_text().replace('"exact"', '"judge"') + 'judge = { url = "http://127.0.0.1:9/v1" }')
    assert evaluation_config(str(file), [], None).judge.url
    make_plan(evaluation_config(str(file), ["reward.functions=exact"], None)).close()
    with pytest.raises(RewardError, match="nothing asks the judge"):
        make_plan(evaluation_config(str(file), ["reward.functions=exact", "judge.url=http://127.0.0.1:9/v1"], None))
