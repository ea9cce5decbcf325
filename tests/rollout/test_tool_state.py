"""Tools whose state is one episode's own: instances of classes, and MCP servers."""

import asyncio
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from pitstop.config.load import load_config
from pitstop.errors import InputError
from pitstop.rollout import episode_tools
from pitstop.rollout.environment import Environment
from pitstop.rollout.episode_tools import RunTools, listed_servers, tool_classes
from pitstop.rollout.failures import EpisodeError
from pitstop.tasks import ToolCall
from pitstop.tasks.forks import Nursery, awaited
from pitstop.tasks.mcp.servers import read_servers
from pitstop.tasks.rewards.reward import close_rewards, load_rewards
from tests.support.cluster import config_for
from tests.support.episodes import TASK, Script, model_with, template

SERVER = Path(__file__).parents[1] / "support/mcp_server.py"
COMMAND = shlex.join([sys.executable, str(SERVER)])
COUNTER = '''
import asyncio, os, signal, subprocess, threading, time
from pathlib import Path

class Counter:
    added = []  # of the class, which samples in one process would share

    def reset(self, level, **row):
        self.level, self.lock, self.large = level, threading.Lock(), bytes(2 << 20)
        return f" Reach {level}."

    def count(self, by: int) -> int:
        """Adds to the count."""
        self.added.append(by)
        self.total = sum(self.added)
        return self.total

    async def wait(self, seconds: float):
        await asyncio.sleep(seconds)

    def misbehave(self, how: str):
        if how == "crash":
            os._exit(3)
        if how == "daemon":
            return [os.getpid(), int(subprocess.check_output("setsid sleep 300 >/dev/null & echo $!", shell=True))]
        if how == "deaf":
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
        time.sleep(300)

    @property
    def reached(self):
        return self.total == self.level

    def get_reward(self):
        return sum(self.added)

    def _mark(self, event):
        with open(Path(__file__).with_name("events"), "a") as file:
            print(event, file=file)

    def __enter__(self): self._mark("open")
    def __exit__(self, *_): self._mark("close")

def reached(environments, **_):
    return [10.0 * each.reached + hasattr(each, "lock") + hasattr(each, "large") for each in environments]
'''


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def results(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


def assert_ended(*pids):
    deadline = time.monotonic() + 30
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def settings_of(**environment):
    return config_for("unused", environment=environment).environment


@pytest.fixture
def counter(tmp_path):
    (tmp_path / "counter.py").write_text(COUNTER)
    return f"{tmp_path}/counter.py:Counter"


@pytest.fixture(scope="module")
def servers():
    return asyncio.run(listed_servers(settings_of(mcp=COMMAND)))


def played(*scripts, servers=(), **settings):
    """Plays an episode of one task for each list of replies, all at once, and returns it or its error."""
    model = model_with(template())
    environment = Environment(config_for("unused", environment=settings), model, servers=servers)

    async def together():
        playing = (environment.play(TASK, Script(model, [*replies, "Done."])) for replies in scripts)
        return await asyncio.gather(*playing, return_exceptions=True)

    try:
        return asyncio.run(together())
    finally:
        environment.close()


def test_samples_of_one_task_have_instances_of_their_own(counter, tmp_path):
    episodes = played(*([call("count", by=n)] * 2 for n in range(1, 5)), tools=[counter], max_instances=2)
    assert list(map(results, episodes)) == [[str(n), str(2 * n)] for n in range(1, 5)]
    assert [episode.rewards for episode in episodes] == [{"environment": 2 * n} for n in range(1, 5)]
    text = model_with(template()).tokenizer.decode(episodes[0].segments[0].tokens)
    assert text.startswith("<start>tools:count,misbehave,wait<end>\n<start>user:Go. Reach 2.<end>")
    assert episodes[0].row(multi_turn=True)["observation"] == " Reach 2."
    events = (tmp_path / "events").read_text().split()
    open_at_once = [events[:n].count("open") - events[:n].count("close") for n in range(9)]
    assert len(events) == 8 and max(open_at_once) <= 2 and open_at_once[-1] == 0

    [reward] = load_rewards(config_for("unused", reward={"functions": [counter.replace(":Counter", ":reached")]}))

    async def scored():
        await reward.check([TASK], with_instances=True)
        return [result.value for result in await reward.score([episodes], print)]

    try:
        assert asyncio.run(scored()) == [10, 0, 0, 0]
    finally:
        close_rewards([reward])


def test_a_slow_method_is_interrupted_and_a_lost_process_costs_only_its_episode(counter, monkeypatch):
    monkeypatch.setattr(episode_tools, "_GRACE_S", 1.5)
    one = call("count", by=1)
    slow, crashed, deaf = played(
        [one, call("misbehave", how="sleep"), call("wait", seconds=300), call("reset"), one],
        [one + call("misbehave", how="crash")],
        [call("misbehave", how="deaf")],
        tools=[counter],
        tool_timeout_s=0.3,
    )
    assert results(slow) == [
        "1",
        "Error: misbehave did not finish within 0.3 s",
        "Error: wait did not finish within 0.3 s",
        "Error: there is no tool 'reset'; the tools are: count, misbehave, wait",
        "2",
    ]
    assert isinstance(crashed, EpisodeError) and "exited with code 3 in a call of misbehave" in str(crashed)
    assert isinstance(deaf, EpisodeError) and "a call of misbehave took more than 0.3 s" in str(deaf)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("def reset(self): 1 / 0", "the class Mine raised ZeroDivisionError: division by zero\n  at .*line 2"),
        ("async def reset(self, **row): return 7", "reset returned 7, not text"),
        ("async def get_reward(self): return 'good'", "Mine.get_reward returned 'good', not a finite number"),
    ],
)
def test_a_class_that_fails_fails_its_episode(play, body, message):
    with pytest.raises(EpisodeError, match=message):
        play(["Done."], f"class Mine:\n    {body}", tools=["Mine", "add"])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("def __init__(self, url): pass", r"calls Mine\(\) with no arguments, but it is missing .* 'url'"),
        ("def add(self): pass", "two tools are named add, of a function and of the class Mine"),
        ("def go(self, where): pass", "the tool go needs a type hint"),
    ],
)
def test_a_class_that_cannot_work_is_refused(environment, body, message):
    with pytest.raises(InputError, match=message):
        environment(f"class Mine:\n    {body}", tools=["Mine", "add"])


def test_the_plan_learns_which_tools_are_classes(counter):
    assert asyncio.run(tool_classes([counter, counter.replace(":Counter", ":reached")])) == {counter: True}


@pytest.mark.parametrize("episodes", [10, pytest.param(2000, marks=pytest.mark.all)])
def test_episodes_leave_no_process_or_descriptor(counter, episodes):
    tools, me = RunTools(settings_of(tools=[counter])), psutil.Process()

    async def episode(name, **arguments):
        async with tools.opened(TASK) as own:
            await own.reset()
            return (await own.run(ToolCall(name, arguments))).text

    async def many():
        started = json.loads(await episode("misbehave", how="daemon"))
        assert_ended(*started)
        async with tools.opened(TASK) as own:  # a process that is killed cannot end what it has started
            await own.reset()
            host, daemon = json.loads((await own.run(ToolCall("misbehave", {"how": "daemon"}))).text)
            await episode("count", by=1)
            assert is_running(daemon)
            os.kill(host, signal.SIGKILL)
            assert_ended(daemon)
        before = me.num_fds()
        assert await asyncio.gather(*(episode("count", by=1) for _ in range(episodes))) == ["1"] * episodes
        assert me.num_fds() <= before

    others = set(me.children(recursive=True))
    try:
        asyncio.run(many())
        assert_ended(*(each.pid for each in set(me.children(recursive=True)) - others))
    finally:
        tools.close()


def test_samples_of_one_task_have_servers_of_their_own(servers, monkeypatch):
    monkeypatch.setenv("PITSTOP_TOKEN", "secret")
    [server] = servers
    assert server.schemas[0]["function"]["description"] == "Adds to the count, and returns it."
    *sound, crashed = played(
        [call("count", by=1), call("count", by="1") + call("look") + call("count", by="many")],
        [call("count", by=5), call("count", by=5) + call("look"), *(call("misbehave", how=x) for x in ("image", ""))],
        [call("misbehave", how="crash")],
        servers=servers,
        mcp=COMMAND,
    )
    first, second = map(results, sound)
    assert (first[:2], second[:2]) == (["1", "2"], ["5", "10"]) and first[3].startswith("Error: ")
    assert second[3:] == [
        "Error: misbehave returned only image content, and the model reads only text",
        "A cat.\n[image content is left out]",
    ]
    seen = [first[2].split(), second[2].split()]
    assert seen[0][2] != seen[1][2]
    for pid, daemon, folder, token, _ in seen:
        assert token == "None" and not Path(folder).exists()
        assert_ended(pid, daemon)
    assert isinstance(crashed, EpisodeError) and "was lost in a call of misbehave" in str(crashed)
    assert "out of luck" in str(crashed)


def _hold_an_episode(servers):
    """Is what a rollout worker does, up to the middle of an episode."""
    _hold_an_episode.opened = RunTools(settings_of(), servers).opened(TASK)
    return awaited(awaited(_hold_an_episode.opened.__aenter__()).run(ToolCall("look"))).text


def test_a_killed_worker_leaves_no_server(servers, tmp_path, monkeypatch):
    monkeypatch.setenv("MINE", "red")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))  # the server's folder stays
    entry = {"command": sys.executable, "args": [str(SERVER)], "env": {"COLOUR": "${MINE}"}}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"counter": entry}}))
    [server] = read_servers([str(tmp_path / "mcp.json")])
    server.schemas.extend(servers[0].schemas)
    nursery = Nursery(lambda _: None)

    async def killed():
        worker = await nursery.fork("worker")
        pid, daemon, _, _, colour = (await worker.request(_hold_an_episode, [server])).split()
        assert colour == "red" and is_running(pid) and is_running(daemon)
        below = [each.pid for each in psutil.Process(worker.pid).children(recursive=True)]
        os.kill(worker.pid, signal.SIGKILL)
        assert_ended(pid, daemon, *below)

    try:
        asyncio.run(killed())
    finally:
        nursery.close()


@pytest.mark.all
def test_episodes_have_sessions_of_their_own_with_a_server_at_a_url():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}/mcp"
    with subprocess.Popen([sys.executable, SERVER, str(port)]) as process:
        try:
            while not psutil.Process(process.pid).net_connections("tcp"):
                assert process.poll() is None
                time.sleep(0.05)
            servers = asyncio.run(listed_servers(settings_of(mcp=url)))
            scripts = (
                [call("count", by=1)] * 2,
                [call("count", by=5), call("misbehave", how="hang"), call("count", by=5)],
            )
            assert list(map(results, played(*scripts, servers=servers, mcp=url, tool_timeout_s=3.0))) == [
                ["1", "2"],
                ["5", "Error: misbehave did not finish within 3 s", "10"],
            ]
        finally:
            process.kill()
    [lost] = played([], servers=servers, mcp=url)
    assert isinstance(lost, EpisodeError) and f"the MCP server 127.0.0.1:{port} did not start" in str(lost)


@pytest.mark.parametrize(
    ("command", "limit_s", "message"),
    [
        ("no-such-program", 60.0, "the MCP server `no-such-program` did not start: .*No such file"),
        ("sh -c 'echo no key >&2'", 60.0, "did not start: .*\n  Its standard error ends:\n    no key"),
        ("sleep 300", 0.3, "`sleep 300` did not start within 0.3 s"),
    ],
)
def test_a_server_that_does_not_start_is_refused(servers, command, limit_s, message):
    with pytest.raises(InputError, match=message):
        asyncio.run(listed_servers(settings_of(mcp=command, tool_timeout_s=limit_s)))


def test_a_server_and_a_class_cannot_share_a_name(servers, counter):
    with pytest.raises(InputError, match="two tools are named count, of the class Counter and of the MCP server `"):
        RunTools(settings_of(tools=[counter]), servers)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({}, "the MCP server mine needs either a `command`, or a `url`"),
        ({"command": "x", "args": "y"}, r"Expected `array`, got `str` - at `\$.args`"),
        ({"type": "sse", "url": "http://127.0.0.1/sse"}, "uses SSE"),
        ({"command": "x", "env": {"KEY": "${NOT_SET_ANYWHERE}"}}, "needs the variable NOT_SET_ANYWHERE"),
        ({"command": "x", "args": ["${PITSTOP_TOKEN}"]}, "no server gets the run's token"),
        ({"command": "x", "disabled": True}, "has no servers"),
    ],
)
def test_a_wrong_file_of_servers_is_refused(tmp_path, entry, message):
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"mine": entry}}))
    with pytest.raises(InputError, match=message):
        read_servers([str(tmp_path / "mcp.json")])


def test_the_files_of_a_command_are_found_beside_what_names_them(tmp_path):
    (tmp_path / "server.py").touch()
    (tmp_path / "run").mkdir()
    (tmp_path / "mcp.json").write_text('{"servers": {"mine": {"command": "uv", "args": ["run", "server.py"]}}}')
    (tmp_path / "run.toml").write_text(
        'model = "m"\ndata.train = "t"\nenvironment.mcp = ["uv run server.py", "mcp.json"]'
    )
    servers = read_servers(load_config(tmp_path / "run.toml").environment.mcp_entries)
    assert [[server.command, *server.args] for server in servers] == [["uv", "run", f"{tmp_path}/server.py"]] * 2
