import asyncio
import sys

import pytest

from pitstop.config.load import config_from_dict
from pitstop.errors import InputError
from pitstop.rollout.environment import Environment
from pitstop.rollout.programs.verifiers import taskset_tasks
from tests.support.episodes import Script, model_with, template, turn_of, turns_of
from tests.support.programs import TASKSET

ADD = '<tool_call>{"name": "counter_add", "arguments": {"number": %d}}</tool_call>'


def config_with(*overrides):
    return config_from_dict({"model": "unused", "environment": TASKSET}, overrides)


@pytest.mark.slow
def test_a_taskset_gives_the_tasks_the_tools_and_the_rewards():
    config = config_with(
        "environment.verifiers_args.taskset.with_tool=true",
        "environment.verifiers_args.taskset.scale=2",
        "environment.max_turns=2",
        "environment.tool_timeout_s=300",
        "rollout.max_tokens=100",
    )
    tasks, validation = taskset_tasks(config, "taskset[2:4]", {"first": "taskset[:1]"})
    assert [(task.id, task.prompt, task.system) for task in tasks] == [(n, f"Say {n + 2}", "Be brief.") for n in (0, 1)]
    assert [(task.prompt, task.set_name) for task in validation] == [("Say 0", "first")]

    model = model_with(template())
    scripts = [Script(model, replies) for replies in ([ADD % 1, "abc"], [ADD % 2, ADD % 3], ["unscorable"])]
    environment = Environment(config, model)

    async def play():
        return await asyncio.gather(*(environment.play(tasks[0], each) for each in scripts), return_exceptions=True)

    try:
        finished, limited, failed = asyncio.run(play())
    finally:
        environment.close()
    assert finished.rewards == {"environment": 103} and limited.rewards == {"environment": 500}
    assert "no score for that" in str(failed) and "the taskset counting, task 2" in str(failed)
    [segment] = finished.segments
    assert model.tokenizer.decode(segment.tokens).startswith("<start>tools:counter_add<end>")  # and no shell
    assert list(turns_of([segment])) == list(map(turn_of, scripts[0].asked, scripts[0].samples))


def test_only_a_run_without_validation_takes_the_whole_taskset_by_default():
    assert config_with().data.train == "taskset" and config_with().reward.functions == []
    assert config_with("data.train=taskset[9:]", "data.eval=taskset[:9]").data.eval == "taskset[:9]"
    with pytest.raises(InputError, match=r"data\.train is required"):
        config_with("data.eval=taskset[:9]")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train=tasks.jsonl", "the tasks come from the taskset"),
        (f"environment.verifiers_python={sys.executable}", "lacks verifiers"),
        pytest.param("data.train=taskset", "has no end", marks=pytest.mark.all),
        pytest.param("environment.verifiers=no-such-taskset", "'no-such-taskset' not found", marks=pytest.mark.all),
        pytest.param("environment.verifiers_args.taskset.scael=1", "scael", marks=pytest.mark.all),
        pytest.param("environment.verifiers_args.id=user-sim", "has 2 without a client", marks=pytest.mark.all),
    ],
    ids=lambda text: text.partition("=")[0],
)
def test_a_mistake_is_refused_as_the_tasks_are_read(override, message):
    config = config_with(override)
    with pytest.raises(InputError, match=message):
        taskset_tasks(config, config.data.train)
