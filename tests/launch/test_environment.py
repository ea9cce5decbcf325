"""The variables that workers get: a role's own, the allocator's, the network's, and the hosts that need no proxy."""

import asyncio
import os
import sys
import threading
from contextlib import closing, contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from pitstop.config.load import config_from_dict
from pitstop.controller.preflight.plan import make_plan
from pitstop.controller.rehearsal.redaction import Redactor
from pitstop.errors import InputError
from pitstop.launch.commands import command
from pitstop.launch.environment import network_variables, on_this_node
from pitstop.launch.local import LocalLauncher
from pitstop.messages import EngineSpec, TrainerSpec
from pitstop.refit.ops.allocator import ALLOCATOR_VARIABLES, drop_expandable_segments
from tests.support.cluster import ROOT, SGLANG_PYTHON, config_for

CUDA_CONF, CONF = ALLOCATOR_VARIABLES
EXPANDABLE, SECRET = "expandable_segments:True", "hunter2"
ENGINE = EngineSpec(model="unused", dtype="float32", gpus=[0])
FETCH = """
import sys, urllib.request
from pitstop.announcement import announce
for url in sys.argv[1:]:
    urllib.request.urlopen(url, timeout=20).close()
announce("127.0.0.1", 1)
import time; time.sleep(60)
"""


@pytest.fixture(autouse=True)
def nothing_inherited(monkeypatch):
    for name in list(os.environ):
        if name in ALLOCATOR_VARIABLES or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def plan(model_folder, monkeypatch, tmp_path):
    """Plans a run as if there were two GPUs, and returns its summary."""
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    settings = {"model": model_folder(), "out": tmp_path / "out", "data.train": tmp_path / "tasks.jsonl"}
    (tmp_path / "tasks.jsonl").write_text('{"prompt": "a", "answer": 1}\n')

    def plan(*overrides):
        with closing(make_plan(config_from_dict(settings, overrides))) as made:
            return made.summary

    return plan


def loaded(*overrides, **settings):
    return config_from_dict({"model": "unused", "data.train": "unused"} | settings, overrides)


def trainer_on(gpu, **trainer):
    config = config_for("unused", trainer=trainer)
    return TrainerSpec(config=config, model="unused", rank=0, gpu=gpu, rendezvous="", host="127.0.0.1")


def env_of(spec, own=None, hosts=()):
    return command("worker", None, "module", spec, "token", "1", own, hosts).env


def test_values_come_from_a_table_or_an_override_as_they_were_written():
    overrides = ["engine.env.B=1.10", "engine.env.C=true", "engine.env.D=0x10", "engine.env.E=a=b,c", "engine.env.F="]
    config = loaded(*overrides, "trainer.env={ G = 2 }", engine={"env": {"A": 1, "B": "replaced"}})
    assert config.engine.env == {"A": "1", "B": "1.10", "C": "true", "D": "0x10", "E": "a=b,c", "F": ""}
    assert config.trainer.env == {"G": "2"}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (f"trainer.env=KEY={SECRET}", "trainer.env should be a table"),
        (f"engine.env={{ KEY = ['{SECRET}'] }}", "engine.env.KEY should be text or an integer"),
        ("engine.env={ KEY = true }", "engine.env.KEY should be text or an integer"),
        (f"engine.env={{ 'KEY={SECRET}' = '' }}", r"engine.env has a name, KEY\.\.\., that is not"),
        (f'trainer.env.KEY="{SECRET}\\u0000"', "trainer.env.KEY holds a NUL"),
        (f"trainer.env.PITSTOP_TOKEN={SECRET}", "trainer.env cannot set PITSTOP_TOKEN"),
        ("engine.env.CUDA_VISIBLE_DEVICES=1", "Pitstop places the ranks"),
    ],
)
def test_a_bad_variable_is_refused_without_its_value(plan, override, message):
    with pytest.raises(InputError, match=message) as refusal:
        plan("device=cpu", override)
    assert SECRET not in str(refusal.value)


def test_a_value_reaches_the_environment_and_not_the_command_line():
    spec = trainer_on(None, env={"KEY": SECRET, "HF_HUB_OFFLINE": "0"})
    made = command("worker", None, "module", spec, "token", "1", spec.config.trainer.env)
    assert made.env["KEY"] == SECRET and made.env["HF_HUB_OFFLINE"] == "0"
    assert SECRET not in " ".join([*made.argv, repr(spec), str(spec)])


@pytest.mark.parametrize("role", ["trainer", "engine", "teacher"])
def test_a_rehearsals_failure_file_hides_a_value_that_a_worker_has_printed(role):
    redact = Redactor(loaded(f"{role}.env.ANY={SECRET}"), {}, [])
    assert redact(f"logging in with {SECRET}") == "logging in with (hidden)"


@pytest.mark.parametrize(
    ("spec", "inherited", "own", "expected"),
    [
        (trainer_on(0), {}, {}, EXPANDABLE),
        (trainer_on(None), {}, {}, None),
        (ENGINE, {}, {}, None),
        (trainer_on(0), {CONF: "backend:cudaMallocAsync"}, {}, "backend:cudaMallocAsync"),
        (trainer_on(0), {}, {CUDA_CONF: ""}, ""),
        (ENGINE, {CUDA_CONF: EXPANDABLE}, {CONF: "max_split_size_mb:64"}, "max_split_size_mb:64"),
    ],
)
def test_a_gpu_trainer_gets_expandable_segments_unless_the_user_has_chosen(spec, inherited, own, expected, monkeypatch):
    for name, value in inherited.items():
        monkeypatch.setenv(name, value)
    env = env_of(spec, own)
    assert (env.get(CUDA_CONF), env.get(CONF)) == (expected, expected)


def test_dropping_expandable_segments_keeps_the_other_settings(monkeypatch):
    monkeypatch.setenv(CUDA_CONF, "roundup_power2_divisions:[256:1,>:4], expandable_segments: True")
    monkeypatch.setenv(CONF, EXPANDABLE)
    drop_expandable_segments()
    assert (os.environ[CUDA_CONF], os.environ[CONF]) == ("roundup_power2_divisions:[256:1,>:4]", "")


@pytest.mark.slow
@pytest.mark.parametrize("name", ALLOCATOR_VARIABLES)
def test_a_colocated_sglang_is_refused_expandable_segments(plan, name):
    sglang = ["device=cuda", "engine.backend=sglang", f"engine.python={SGLANG_PYTHON}"]
    with pytest.raises(InputError, match="SGLang cannot release such memory"):
        plan(*sglang, f"engine.env.{name}={EXPANDABLE}", "cluster.colocate=true")
    assert plan(*sglang, f"engine.env.{name}={EXPANDABLE}", "cluster.colocate=false")["engine"].endswith(f"sets {name}")


def with_nccl(folder, role, version):
    """Returns the override that makes a role's Python report that NCCL, since a torch for CPUs has none."""
    (site := folder / role).mkdir(exist_ok=True)
    module = f"types.SimpleNamespace(nccl_version=lambda: {version!r})"
    (site / "sitecustomize.py").write_text(f"import sys, types\nsys.modules['pitstop.refit.ops.nccl'] = {module}")
    return f"{role}.env.PYTHONPATH={site}:{ROOT / 'src'}"


def test_collective_is_refused_between_two_versions_of_nccl_and_is_not_chosen(plan, tmp_path):
    trainer, engine = with_nccl(tmp_path, "trainer", "2.28.9"), with_nccl(tmp_path, "engine", "2.30.7")
    with pytest.raises(InputError, match=r"trainer has 2\.28\.9 and the engine has 2\.30\.7.* refit.transport = auto"):
        plan("device=cuda", "refit.transport=collective", trainer, engine)
    assert plan("device=cuda", trainer, engine)["refit"].startswith("cuda_ipc")
    assert plan("device=cpu", "refit.transport=collective", trainer, engine)["refit"] == "collective"
    same = with_nccl(tmp_path, "engine", "2.28.9")
    assert plan("device=cuda", "refit.transport=collective", trainer, same)["refit"] == "collective"


@contextmanager
def http_server(host="127.0.0.1"):
    """Gives a loopback server's port, and the list of what it has been asked for. As a proxy, it forwards nothing."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(204)
            self.end_headers()

    with HTTPServer((host, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.server_port, asked
        finally:
            server.shutdown()


def test_a_workers_download_goes_through_the_proxy_and_its_calls_to_the_run_do_not(tmp_path, monkeypatch):
    async def run(to_run):
        async with LocalLauncher(tmp_path) as launcher:
            await launcher.start(to_run, 60)

    with (
        http_server() as (proxy_port, proxied),
        http_server() as (port, direct),
        http_server("127.0.0.2") as (outside_port, _),  # stands for a host that is not the run's
    ):
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy_port}")
        download = f"http://127.0.0.2:{outside_port}/kernel"
        argv = [sys.executable, "-c", FETCH, download, f"http://127.0.0.1:{port}/a", f"http://localhost:{port}/b"]
        asyncio.run(run(replace(command("worker", None, "module", ENGINE, "token", "1"), argv=argv)))
    assert proxied == [download] and direct == ["/a", "/b"]


@pytest.mark.parametrize(
    ("inherited", "own", "expected"),
    [
        ({"NO_PROXY": "a, localhost", "no_proxy": ".b"}, {}, "a,localhost,.b,127.0.0.1,::1,node"),
        ({"no_proxy": "*"}, {}, "*"),
        ({"no_proxy": "*"}, {"NO_PROXY": "c"}, "c,localhost,127.0.0.1,::1,node"),
    ],
)
def test_the_runs_hosts_are_added_to_the_users_list(inherited, own, expected, monkeypatch):
    for name, value in inherited.items():
        monkeypatch.setenv(name, value)
    env = env_of(ENGINE, own, ["node"])
    assert env["NO_PROXY"] == env["no_proxy"] == expected


def test_a_node_takes_the_controllers_network_settings_but_keeps_its_own_devices(monkeypatch):
    with monkeypatch.context() as controller:
        for name in ("NCCL_DEBUG", "NCCL_IB_HCA", "NCCL_HOSTID", "UCX_TLS", "UCX_LOG_LEVEL", "UNRELATED"):
            controller.setenv(name, "controller")
        sent = network_variables(), env_of(ENGINE, {"UCX_TLS": "role"})
    for name in ("NCCL_DEBUG", "NCCL_IB_HCA", "no_proxy"):
        monkeypatch.setenv(name, "node")
    env = on_this_node(*sent)
    assert [env["NCCL_DEBUG"], env["UCX_LOG_LEVEL"]] == ["controller", "controller"]
    assert [env["NCCL_IB_HCA"], env["UCX_TLS"]] == ["node", "role"]
    assert env["NO_PROXY"] == "localhost,127.0.0.1,::1,node" and not env.keys() & {"NCCL_HOSTID", "UNRELATED"}
