import asyncio
import dataclasses
import json
import os
import signal
import time
from pathlib import Path

import psutil
import pytest

from pitstop.config.load import config_from_dict, load_config
from pitstop.errors import InputError
from pitstop.rollout.agent import Access
from pitstop.rollout.environment import Environment
from pitstop.rollout.failures import EpisodeError
from pitstop.rollout.programs.command import CommandAgent
from pitstop.tasks.forks import Nursery
from tests.support.episodes import TASK, Script, model_with, template, turn_of, turns_of
from tests.support.programs import node_agent

ACCESS = Access("http://127.0.0.1:1/v1", "episode-key", "tiny")
# The daemon ignores SIGTERM, and its parent, which led its group, has gone.
DAEMON = """
mkdir -p deep/down; echo "$PWD" > ~/folder
setsid sh -c 'trap "" TERM; sleep 600 & echo $! > ~/daemon'
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    """From a shell script, in which ~ is the test's folder."""
    monkeypatch.setenv("HOME", str(tmp_path))

    def config(script="", **settings):
        (tmp_path / "agent.sh").write_text(script)
        settings = {"command": f"sh {tmp_path}/agent.sh"} | settings
        return config_from_dict({"model": "unused", "data.train": "unused", "environment": settings})

    return config


def reward_of(config, task=TASK):
    return asyncio.run(CommandAgent(config)(task, ACCESS))


def leftovers(home):
    folder, daemon = Path((home / "folder").read_text().strip()).parent, int((home / "daemon").read_text())
    return [each for each, left in ((folder, folder.exists()), (daemon, psutil.pid_exists(daemon))) if left]


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


def test_a_program_gets_the_task_as_text_and_its_own_keys_but_no_secret(config, tmp_path, monkeypatch):
    for name in ("PITSTOP_TOKEN", "OPENAI_API_KEY", "ANTHROPIC_AUTH_TOKEN", "AWS_SECRET_ACCESS_KEY", "HF_TOKEN"):
        monkeypatch.setenv(name, "hush")
    monkeypatch.setenv("SEARCH_API_KEY", "wanted")
    monkeypatch.setenv("MAX_TOKENS", "9")
    task = dataclasses.replace(TASK, prompt="$(touch ~/ran) `touch ~/ran`; 'é\"\n" + "x" * 200_000)
    script = 'cat > ~/task; env > ~/env; ls -A > ~/files; echo 0.5 > "$PITSTOP_REWARD_FILE"'
    assert reward_of(config(script, pass_env=["SEARCH_API_KEY"]), task) == 0.5

    given = json.loads((tmp_path / "task").read_text())
    assert given["messages"] == [{"role": "user", "content": task.prompt}] and not (tmp_path / "ran").exists()
    assert (given["prompt"], given["answer"], given["columns"]) == (task.prompt, "3", {"level": 2})
    variables = (tmp_path / "env").read_text()
    assert "hush" not in variables and (tmp_path / "files").read_text() == ""
    assert set(variables.splitlines()) >= {
        "OPENAI_BASE_URL=http://127.0.0.1:1/v1",
        "ANTHROPIC_BASE_URL=http://127.0.0.1:1",
        "OPENAI_API_KEY=episode-key",
        "ANTHROPIC_API_KEY=episode-key",
        "SEARCH_API_KEY=wanted",
        "MAX_TOKENS=9",
    }


def test_what_a_program_prints_is_no_reward(config):
    assert reward_of(config("echo 1")) is None


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ('echo 1 > "$PITSTOP_REWARD_FILE"; echo broke >&2; exit 3', r"sh agent.sh exited with code 3\n.*\n  \| broke"),
        ("kill -TERM $$", "was ended by signal 15"),
        ('echo nan > "$PITSTOP_REWARD_FILE"', "no finite number .* 'nan"),
        ('echo well done > "$PITSTOP_REWARD_FILE"', "no finite number .* 'well done"),
        ("head -c 20000000 /dev/zero; echo; echo last; exit 1", r"\| last$"),
    ],
)
def test_a_failure_says_how_with_the_end_of_the_output(config, script, message):
    with pytest.raises(EpisodeError, match=message) as failure:
        reward_of(config(script))
    assert len(str(failure.value)) < 5000


def test_a_program_that_exits_leaves_no_daemon_or_folder(config, tmp_path):
    reward_of(config(DAEMON))
    assert leftovers(tmp_path) == []


def test_a_program_that_is_cancelled_leaves_none(config, tmp_path):
    async def cancelled():
        episode = asyncio.create_task(CommandAgent(config(f"{DAEMON}touch ~/up; sleep 600"))(TASK, ACCESS))
        await until((tmp_path / "up").exists)
        assert len(leftovers(tmp_path)) == 2
        episode.cancel()
        await until(lambda: episode.done() and not leftovers(tmp_path))

    asyncio.run(cancelled())


@pytest.mark.parametrize("kill", [lambda fork: fork.kill(), lambda fork: os.kill(fork.pid, signal.SIGKILL)])
def test_a_worker_that_is_killed_leaves_none(config, tmp_path, kill):
    agent = CommandAgent(config(f"{DAEMON}touch ~/up; sleep 600"))

    class Worker:
        async def play(self):
            await agent(TASK, ACCESS)

    async def killed():
        fork = await nursery.fork("worker")
        fork.request("play")
        await until((tmp_path / "up").exists)
        kill(fork)
        await until(lambda: not leftovers(tmp_path))

    nursery = Nursery(lambda _: Worker())
    asyncio.run(killed())
    nursery.close()


def played(config, *scripts):
    environment = Environment(config, model_with(template()))

    async def play():
        return await asyncio.gather(*(environment.play(TASK, each) for each in scripts), return_exceptions=True)

    try:
        return asyncio.run(play())
    finally:
        environment.close()


def test_programs_take_turns_and_each_has_the_whole_time_limit(config, tmp_path):
    script = (
        'echo "$PWD" >> ~/folders; for each in $(cat ~/folders); do ls -d $each; done | wc -l >> ~/counts; sleep 600'
    )
    began = time.monotonic()
    errors = played(config(script, max_programs=1, tool_timeout_s=0.5), None, None)
    assert all("went 0.5 s without a call" in str(error) for error in errors) and time.monotonic() - began > 1
    assert (tmp_path / "counts").read_text().split() == ["1", "1"]


def test_a_node_script_on_the_openai_package_plays_an_episode_of_one_segment(config, tmp_path):
    script = Script(model_with(template()), ["ab 1", "cd 2"])
    [episode] = played(config(command=["node", str(node_agent(tmp_path))]), script)
    assert episode.rewards == {"environment": 4 / 16} and len(episode.segments) == 1
    assert list(turns_of(episode.segments)) == list(map(turn_of, script.asked, script.samples))


def test_paths_in_a_command_are_relative_to_its_file(tmp_path):
    for folder in ("test", "data"):
        (tmp_path / folder).mkdir()
    (tmp_path / "my agent.js").touch()
    command = "bin/run 'my agent.js' test ./data --in=data/ a/b --out=x"
    (tmp_path / "run.toml").write_text(f'model = "m"\ndata.train = "t"\nenvironment.command = "{command}"')
    config = load_config(tmp_path / "run.toml")
    words = ["{}/bin/run", "{}/my agent.js", "test", "{}/data", "--in={}/data", "a/b", "--out=x"]
    assert config.environment.argv == [word.format(tmp_path) for word in words] and config.reward.functions == []
    for override in ("sh -c 'a, b'", """["sh", "-c", "a, b"]"""):
        overridden = load_config(tmp_path / "run.toml", [f"environment.command={override}"])
        assert overridden.environment.argv == ["sh", "-c", "a, b"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"command": "no-such-program"}, "no-such-program, which is not on the PATH"),
        ({"command": "./no-such-program"}, "no-such-program, which does not exist"),
        ({"command": "sh agnet.sh"}, "agnet.sh, which does not exist"),
        ({"command": "~/agent.sh"}, "is not executable"),
        ({"command": "sh 'open"}, "cannot be split"),
        ({"command": "cd there && make"}, "must be one program"),
        ({"pass_env": ["PITSTOP_TOKEN"]}, "cannot pass PITSTOP_TOKEN"),
        ({"pass_env": ["NO_SUCH_KEY=hush"]}, "names NO_SUCH_KEY, which is not set"),
        ({"agent": "agent.py:run"}, "a run has one agent"),
    ],
)
def test_a_mistake_is_refused_before_any_episode(config, settings, message):
    with pytest.raises(InputError, match=message):
        Environment(config(**settings), model_with(template()))
