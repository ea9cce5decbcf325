"""The pool with real worker and reward processes, on an engine that writes each sample's seed."""

import asyncio
import itertools
import math
import os
import re
import signal
from contextlib import asynccontextmanager
from types import SimpleNamespace

import msgspec
import pytest

from pitstop import concurrency
from pitstop.concurrency import together
from pitstop.errors import InputError, WorkerError
from pitstop.fleet.left_out import LeftOut
from pitstop.fleet.pool import Fleet
from pitstop.fleet.replica import Endpoint, Replica
from pitstop.messages import EngineInfo
from pitstop.rollout.client import WorkerPlan
from pitstop.rollout.failures import TooManyFailuresError, check_failures
from pitstop.rollout.pool import RolloutPool
from pitstop.rollout.prompter import Prompter
from pitstop.tasks.episode import Episode
from pitstop.tasks.rewards.reward import close_rewards, load_rewards
from pitstop.tasks.task import Task
from pitstop.trajectory import Sample
from tests.fleet.test_faults import synchronous
from tests.support.cluster import config_for
from tests.support.episodes import model_with, template
from tests.tasks.test_forks import has_ended

MODEL = model_with(template())
TASKS = [Task(n, f"tasks.jsonl, line {n + 1}", f"Task {n}", "1", {"level": n}) for n in range(4)]
HEADER = """
import asyncio, os, pathlib, time
here = pathlib.Path(__file__).parent

def note(name, text=""):
    with (here / name).open("a") as file:
        print(text, file=file)

def notes(name):
    return (here / name).read_text().splitlines() if (here / name).exists() else []
"""


class Seeds:
    """Is an engine whose samples spell the last digits of their seeds."""

    def __init__(self, client, timeout_s): ...

    async def generate(self, request):
        texts = [str(seed)[-request.params.max_tokens :] for seed in request.seeds]
        tokens = [MODEL.tokenizer.encode(text, add_special_tokens=False) for text in texts]
        return [Sample.of(each, [-1.0] * len(each), [0] * len(each)) for each in tokens]


@pytest.fixture
def world(tmp_path, monkeypatch):
    """From the source of a user's file. Its `play` is the environment, and its `score` is the reward."""
    monkeypatch.setattr(concurrency, "FIRST_PAUSE_S", 0.001)
    numbers = itertools.count()

    @asynccontextmanager
    async def world(source, rollout=None, reward=None, environment=None, model=MODEL, **settings):
        (file := tmp_path / f"mine{next(numbers)}.py").write_text(HEADER + source)
        config = config_for(
            "unused",
            rollout={"prompts": 4, "samples": 4, "max_tokens": 6, "workers": 1} | (rollout or {}),
            reward={"functions": [f"{file}:score"] if "def score" in source else []} | (reward or {}),
            environment=({"function": f"{file}:play"} if "def play" in source else {}) | (environment or {}),
            **settings,
        )
        rewards, said = load_rewards(config), []
        for each in rewards:
            await each.check(TASKS)
        endpoint = Endpoint(Seeds, "engine-0", "", "", 1)
        fleet = Fleet([Replica("engine-0", "", None, EngineInfo(1, "float32"), 1, endpoint=endpoint)], has_weights=True)
        parts = {"fleet": fleet, "teachers": None, "left_out": LeftOut(), "logs": tmp_path, "say": said.append}
        workers = await WorkerPlan.of(config, model)
        pool = RolloutPool(config, prompter=Prompter(config, model), workers=workers, rewards=rewards, **parts)

        def notes(name):
            return (tmp_path / name).read_text().splitlines() if (tmp_path / name).exists() else []

        async def until_noted(name, count=1):
            while len(notes(name)) < count:
                await asyncio.sleep(0.01)

        def step():
            return together(pool.play(task, task.id) for task in TASKS)

        try:
            async with asyncio.timeout(100), pool:
                yield SimpleNamespace(
                    pool=pool, fleet=fleet, plan=workers, said=said, notes=notes, until_noted=until_noted, step=step
                )
        finally:
            close_rewards(rewards)
        assert fleet.replicas[0].load == 0

    return world


def completions(groups):
    return [[episode.completion for episode in group] for group in groups]


def failed(groups):
    return [[episode.failed for episode in group] for group in groups]


PLAY = "async def play(task, session):\n    text = (await session.reply()).text\n"


@synchronous
async def test_episodes_depend_on_their_index_and_not_on_the_workers_which_end_with_the_pool(world):
    found = {}
    for workers in (1, 3):
        async with world(PLAY + "    return os.getpid()", {"workers": workers}) as run:
            groups = await run.step()
            again = await run.pool.play(
                TASKS[1], 2, samples=2, params=msgspec.structs.replace(run.pool.params, max_tokens=3)
            )
        pids = {int(episode.reward) for group in groups for episode in group}
        assert len(pids) == workers and os.getpid() not in pids and all(map(has_ended, pids))
        assert completions([again]) == [[text[-3:] for text in completions(groups)[2][:2]]]
        assert again[0].reward == groups[1][0].reward and again[0].task is TASKS[1]  # a task keeps its worker
        found[workers] = completions(groups)
    assert found[1] == found[3] and len(set(itertools.chain(*found[1]))) == 16


@synchronous
async def test_an_environment_is_played_again_with_the_same_seeds_and_then_fails_alone(world):
    source = """    note("seen", text)
    if text == notes("seen")[0] or notes("seen").count(text) < 3:
        raise ConnectionError(f"no sandbox for {text}")
    return 1"""
    async with world(PLAY + source) as run:
        group = await run.pool.play(TASKS[0], 0)
    assert [episode.status for episode in group] == ["failed", "truncated", "truncated", "truncated"]
    assert math.isnan(group[0].reward) and "ConnectionError: no sandbox" in group[0].error
    assert len(run.notes("seen")) == 12 and len(set(run.notes("seen"))) == 4
    log = "\n".join(run.notes("failures.log"))
    assert log.count("Traceback") == 9 and log.count("an episode of tasks.jsonl, line 1 is left out") == 1
    assert len(run.said) == 1 and "failures.log" in run.said[0]


@synchronous
async def test_a_message_may_be_a_subclass_of_str_that_cannot_be_pickled(world):
    source = """    class Node(str): ...
    session.add("user", Node("found"))
    return 1"""
    async with world(PLAY + source) as run:
        [episode] = await run.pool.play(TASKS[0], 0, samples=1)
    assert episode.reward == 1 and episode.messages[-1] == {"role": "user", "content": "found"}


@synchronous
async def test_an_episode_that_nothing_scores_has_failed(world):
    async with world(PLAY + "    return 1 if task.id else None") as run:
        groups = await run.step()
    assert [all(each) for each in failed(groups)] == [True, False, False, False]
    assert "returned no reward" in groups[0][0].error


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
@synchronous
async def test_a_lost_worker_is_replaced_and_its_groups_are_played_again(world, how):
    source = """    note("began", os.getpid())
    while str(os.getpid()) == notes("began")[0]:
        await asyncio.sleep(0.01)
    return 1"""
    async with world(PLAY + source, cluster={"patience_s": 1.0}) as run:
        playing = asyncio.ensure_future(run.step())
        await run.until_noted("began", 16)
        os.kill(first := int(run.notes("began")[0]), how)
        groups = await playing
    assert [episode.reward for group in groups for episode in group] == [1] * 16 and has_ended(first)
    [said] = run.said
    assert re.match("rollout-0 (was ended by signal 9|has not answered for 1 s).*starting it again", said)


@synchronous
async def test_a_worker_whose_environment_blocks_within_its_limit_is_not_lost(world):
    async with world(
        PLAY + "    time.sleep(0.15)\n    return 1", environment={"tool_timeout_s": 1.0}, cluster={"patience_s": 0.5}
    ) as run:
        assert not any(itertools.chain(*failed(await run.step()))) and not run.said


@pytest.mark.parametrize(("harm", "error"), [("os._exit(3)", "exited with code 3"), ("sum(range(10**15))", "answered")])
@synchronous
async def test_an_episode_that_kills_workers_fails_alone_and_costs_no_worker_again(world, harm, error):
    source = f"""    if task.id == 2:
        note("bad", text)
        if text == notes("bad")[0]:
            {harm}
    return 1"""
    async with world(PLAY + source, environment={"tool_timeout_s": 0.4}, cluster={"patience_s": 0.4}) as run:
        for _ in range(2):
            groups = await run.step()
            assert failed(groups) == [[False] * 4, [False] * 4, [True, False, False, False], [False] * 4]
    assert error in groups[2][0].error and "line 3" in groups[2][0].error
    assert sum("starting it again" in line for line in run.said) == 2


@pytest.mark.parametrize(
    ("harm", "kind", "message"),
    [("os._exit(3)", WorkerError, "rollout-0 cannot start.*code 3"), ("1 / 0", InputError, "ZeroDivisionError")],
)
@synchronous
async def test_a_worker_that_cannot_start_ends_the_run_with_the_cause(world, harm, kind, message):
    with pytest.raises(kind, match=message):
        async with world(f"note('imports')\nif len(notes('imports')) > 1: {harm}\n{PLAY}"):
            pass


@synchronous
async def test_a_cancelled_group_ends_its_environments_which_may_clean_up(world):
    source = """    note("began")
    turn = len(notes("began"))
    try:
        await asyncio.Event().wait()
    finally:
        note("cleaned", await asyncio.sleep(0.05 * turn))"""
    async with world(f"import atexit\natexit.register(note, 'exits')\n{PLAY}{source}") as run:
        playing = asyncio.ensure_future(run.pool.play(TASKS[0], 0))
        await run.until_noted("began", 4)
        await concurrency.cancel(playing)
    assert len(run.notes("cleaned")) == 4 and len(run.notes("exits")) == 2  # with the trial's


@synchronous
async def test_a_replica_has_no_more_episodes_than_its_bound(world):
    source = """    note("events", 1)
    while len(notes("events")) < 8:
        await asyncio.sleep(0.01)
    await asyncio.sleep(0.05)
    note("events", -1)
    return 1"""
    async with world(PLAY + source) as run:
        run.fleet.replicas[0].max_sequences = 9
        await run.step()
        assert max(itertools.accumulate(map(int, run.notes("events")))) == 8
        assert len(await run.pool.play(TASKS[0], 0, samples=10)) == 10


@synchronous
async def test_an_environment_that_loads_a_model_has_one_worker_by_default(world, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    for source, expected in [
        ("", "2 workers"),
        ("import torch\nmodel = torch.nn.Linear(1, 1)\n", "1 worker, since the environment loads a model"),
    ]:
        async with world(source + PLAY, {"workers": None}) as run:
            assert str(run.plan) == expected


BATCHED = """
def score(completions, level):
    note("calls", f"{os.getpid()} {''.join(map(str, level))}")
    if len(notes("calls")) > 1 and (here / "poison").exists() and (here / "poison").read_text() in completions:
        raise ValueError("unreadable")
    return level
"""


@synchronous
async def test_a_batched_reward_gets_the_step_in_order_and_a_bad_completion_costs_only_itself(world, tmp_path):
    slow_first = PLAY + "    await asyncio.sleep(0.3 if task.id == 0 else 0)\n"
    async with world(slow_first + BATCHED, {"workers": 2}, {"batched": ["score"]}) as run:
        groups = await run.step()
        assert [line.split()[1] for line in run.notes("calls")] == ["0", "0000111122223333"]
        assert [[episode.reward for episode in group] for group in groups] == [[n] * 4 for n in range(4)]
        (tmp_path / "poison").write_text(groups[1][2].completion)
        assert list(itertools.chain(*failed(await run.step()))) == [n == 6 for n in range(16)]
    assert len({line.split()[0] for line in run.notes("calls")}) == 1


@pytest.mark.parametrize("max_staleness", [0, 1])
@synchronous
async def test_a_batch_waits_for_no_group_that_is_cancelled_nor_with_staleness_for_a_slow_one(world, max_staleness):
    stuck_first = PLAY + "    note('played')\n    await asyncio.sleep(0 if task.id else 1000)\n"
    settings = {"reward": {"batched": ["score"]}, "algorithm": {"max_staleness": max_staleness}}
    async with world(stuck_first + BATCHED, **settings) as run:
        stuck, quick = (asyncio.ensure_future(run.pool.play(task, task.id)) for task in TASKS[:2])
        await run.until_noted("played", 8)
        if not max_staleness:
            assert not (await asyncio.wait([quick], timeout=0.1))[0]
            stuck.cancel()
        assert [episode.reward for episode in await quick] == [1] * 4
        await concurrency.cancel(stuck)


def test_too_many_failures_name_the_commonest_error():
    def episodes(*errors, sound):
        return [Episode.unplayed(TASKS[0], error) for error in [*errors, *[None] * sound]]

    judge = [
        f"the reward f raised HTTPError: {code}\n  at f.py, line 2: ask()\n  on line {n}"
        for n, code in enumerate([429, 500, 500])
    ]
    errors = ["the reward f returned nan, which is not a finite number"] * 2 + judge
    check_failures(episodes(*errors, sound=45), 0.1)
    check_failures([], 0.0)
    with pytest.raises(TooManyFailuresError, match=r"5 of 49 .*max_failed = 0.1 .* of 3:\n.*HTTPError: 500"):
        check_failures(episodes(*errors, sound=44), 0.1)
    with pytest.raises(TooManyFailuresError, match="5 of 5"):
        check_failures(episodes(*errors, sound=0), 1.0)


@pytest.mark.parametrize("turns", [13, 24], ids=["found at the end", "found on the way"])
@synchronous
async def test_episodes_whose_template_counts_turns_unseen_are_played_again_with_its_prompts(world, turns):
    hurrying = model_with(template("{{ 'Hurry. ' if loop.index > 'a number in disguise' | length }}{{ m.content }}"))
    source = f"""
async def play(task, session):
    note("played")
    for _ in range({turns}):
        await session.reply()
        session.add("user", "On.")
    return 1
"""
    async with world(source, environment={"max_turns": turns, "retries": 0}, model=hurrying) as run:
        group = await run.pool.play(TASKS[0], 0)
        assert len(run.notes("played")) == 8 and not run.said
        for episode, whole in zip(group, await run.pool.play(TASKS[0], 0), strict=True):
            assert [each.tokens.tolist() for each in episode.segments] == [s.tokens.tolist() for s in whole.segments]
            assert hurrying.tokenizer.decode(episode.segments[-1].tokens).count("Hurry.") == 2 * turns - 21
        assert len(run.notes("played")) == 12


@pytest.mark.parametrize("edited", ["mine0.py", "beside.py"])
@synchronous
async def test_a_file_that_is_edited_during_a_run_is_not_what_later_processes_import(world, tmp_path, edited):
    source = """    note('pids', os.getpid())
    return OWN * beside.OWN
def score():
    time.sleep(0.2)
    return OWN * beside.OWN
import beside
OWN = 1
"""
    (tmp_path / "beside.py").write_text("OWN = 1")
    async with world(PLAY + source) as run:
        await run.pool.play(TASKS[0], 0, samples=1)
        (file := tmp_path / edited).write_text(file.read_text().replace("OWN = 1", "OWN = 100"))
        os.kill(int(run.notes("pids")[0]), signal.SIGKILL)
        assert {episode.reward for group in await run.step() for episode in group} == {2}
