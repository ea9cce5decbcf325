"""`pitstop serve` and `pitstop push`, as commands, with three engines at once."""

import asyncio
import http.client
import http.server
import json
import math
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from pitstop import rpc
from pitstop.backends import find_backend
from pitstop.cli import app
from pitstop.concurrency import together
from pitstop.messages import GenerateRequest, SamplingParams
from pitstop.trajectory import NO_VERSION
from tests.support.cluster import SGLANG_PYTHON, VLLM_PYTHON
from tests.support.models import load, logprobs_of, random_model, save_model
from tests.support.runs import PITSTOP, train, write_project
from tests.support.scripts import Script
from tests.support.warm import WARM

pytestmark = pytest.mark.slow
HOST = "127.0.0.2"  # loopback, but not the default
PROMPT = list(range(40, 110))
REQUEST = GenerateRequest(PROMPT, [0, 1], SamplingParams(max_tokens=24, temperature=0.7))
ENGINES = {
    "builtin": ["max_running=8"],
    "sglang": ["--python", SGLANG_PYTHON],
    "vllm": ["--python", VLLM_PYTHON, "max_model_len=512"],
}


@dataclass
class Servers:
    model: str
    scratch: Path  # their TMPDIR
    env: dict[str, str]
    processes: dict[str, subprocess.Popen]
    urls: dict[str, str]
    token: str

    def push(self, checkpoint, *options):
        command = [*PITSTOP, "push", str(checkpoint), *(options or ["--to", *self.urls.values()])]
        result = subprocess.run(command, env=self.env | WARM, capture_output=True, text=True, timeout=200)
        assert self.token not in result.stdout + result.stderr
        return result

    def under_load(self, work):
        """Returns what `work` does, and each engine's samples from before it to after it. A failed request raises."""

        async def ask(engine, working):
            samples = []
            while not working.done():
                samples += await engine.generate(REQUEST)
                await asyncio.sleep(0.2)  # leaves the cores to the work, while the other clients keep the engine busy
            return samples + await engine.generate(REQUEST)

        async def run():
            async with rpc.session() as session:
                clients = [rpc.Client(session, name, url, self.token) for name, url in self.urls.items()]
                engines = [find_backend("engine", client.name)(client, 120) for client in clients]
                first = await together(engine.generate(REQUEST) for engine in engines)
                working = asyncio.ensure_future(asyncio.to_thread(work))
                rest = await together(together(ask(engine, working) for _ in range(2)) for engine in engines)
                samples = [before + one + other for before, (one, other) in zip(first, rest, strict=True)]
                return await working, dict(zip(self.urls, samples, strict=True))

        return asyncio.run(run())

    def status(self, name, route, body):
        connection = http.client.HTTPConnection(self.urls[name].removeprefix("http://"), timeout=120)
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        with closing(connection):
            connection.request("POST", route, json.dumps({"model": self.model} | body), headers)
            return connection.getresponse().status

    def post(self, name, route, body):
        async def call():
            async with rpc.session() as session:
                return await rpc.Client(session, name, self.urls[name], self.token).call_json(route, body, Any, 120)

        return asyncio.run(call())


@pytest.fixture(scope="module")
def servers(model_folder, tmp_path_factory):
    state, model = tmp_path_factory.mktemp("state"), model_folder(seed=1)
    with ExitStack() as stack:
        # Not under tmp_path: vLLM makes sockets in it, and their paths must be short.
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        env = os.environ | {"XDG_STATE_HOME": str(state), "PITSTOP_TOKEN": "", "OMP_NUM_THREADS": "1"}
        processes, urls = {}, {}
        for name, options in ENGINES.items():
            reservation = stack.enter_context(socket.socket())  # never listens, so the server can bind it too
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.bind((HOST, 0))
            port = reservation.getsockname()[1]
            urls[name] = f"http://{HOST}:{port}"
            command = [*PITSTOP, "serve", model, f"--engine={name}", f"--host={HOST}", f"--port={port}", "--device=cpu"]
            command += options
            process = subprocess.Popen(command, env=env | {"TMPDIR": str(scratch)}, stdout=subprocess.PIPE, text=True)
            processes[name] = stack.enter_context(process)
            stack.callback(process.terminate)
        said = {name: "".join(process.stdout.readline() for _ in range(3)) for name, process in processes.items()}
        assert all(said[name].endswith(f"serving at {url}\n") for name, url in urls.items()), said
        token = (state / "pitstop/token").read_text().strip()
        assert token not in "".join(said.values())
        yield Servers(model, scratch, env, processes, urls, token)


def assert_sampled_from(models, samples):
    """`models` has each version's weights."""
    for sample in samples:
        for version in set(sample.versions):
            with torch.no_grad():
                expected = logprobs_of(models[version], PROMPT, sample.tokens, REQUEST.params.temperature)
            gaps = (expected - torch.tensor(sample.logprobs)).abs()
            assert gaps[torch.tensor(sample.versions) == version].max() < 1e-3


def version_pushed(result, transport):
    assert result.returncode == 0, result.stderr
    line = rf"\((\w+)\): version (\d+), ([\d,]+) bytes over {transport}, stalled [\d,]+ ms"
    engines, versions, sizes = zip(*re.findall(line, result.stdout), strict=True)
    assert sorted(engines) == sorted(ENGINES) and len(set(versions)) == 1
    model_bytes = sum(parameter.nbytes for parameter in random_model().parameters())
    assert all(model_bytes <= int(size.replace(",", "")) < 1.03 * model_bytes for size in sizes)
    return int(versions[0])


def test_two_pushes_under_load_fail_no_request_and_change_every_server(servers, tmp_path):
    models = {NO_VERSION: load(servers.model)}
    first, second = random_model(seed=2), random_model(seed=3)
    first.save_pretrained(tmp_path / "first", max_shard_size="100KB")
    second.save_pretrained(tmp_path / "second")
    extras = {
        "lm_head.weight": second.lm_head.weight.detach().clone(),
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.zeros(8),
    }
    file = tmp_path / "second/model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(file).items()} | extras, file)
    bare = {name.removeprefix("model."): tensor.clone() for name, tensor in load_file(file).items()}  # as GPT-2's are
    save_file(bare, file)
    each = [part for url in servers.urls.values() for part in ("--to", url)]

    for model, transport, work in [
        (first, "shm", lambda: servers.push(tmp_path / "first")),
        (second, "nixl", lambda: servers.push(tmp_path / "second", *each, "--transport", "nixl")),
    ]:
        result, samples = servers.under_load(work)
        earlier, version = max(models), version_pushed(result, transport)
        assert version > earlier
        models[version] = model
        for some in samples.values():
            assert set(some[0].versions) == {earlier} and set(some[-1].versions) == {version}
            assert_sampled_from(models, some)

    # A saved model keeps its source's MTP layer. vLLM's loader skips one only in the families that have them.
    save_file(bare | {"model.layers.2.eh_proj.weight": torch.zeros(4, 8)}, file)
    result = servers.push(tmp_path / "second", "--to", servers.urls["builtin"], servers.urls["sglang"])
    assert result.returncode == 0, result.stderr


def test_training_scripts_refit_every_server_through_connect_under_load(servers, tmp_path):
    """The second script's versions begin at 1 again, with other weights."""
    for ranks, steps, options in [(1, 3, []), (2, 2, ["--mode=streamed", "--in-flight=keep"])]:
        script = Script(servers.model, tmp_path / str(ranks), servers.urls.values(), ranks, steps, options, servers.env)
        for samples in servers.under_load(script.run)[1].values():
            script.check(samples, REQUEST, spanning=not options)
        assert all(line["bytes"] > 3 * 360_000 and line["stall_s"] > 0 for line in script.lines if "version" in line)


@pytest.mark.all
def test_two_sharded_ranks_refit_vllm_through_its_own_factory_under_load(servers, tmp_path):
    env = servers.env | {"PITSTOP_TOKEN": servers.token}  # for the script's own calls
    script = Script(servers.model, tmp_path, [servers.urls["vllm"]], 2, 2, ["--factory"], env)
    servers.push(servers.model, "--to", *script.urls)  # so that no earlier version has one of the script's numbers
    alone = replace(servers, urls={"vllm": servers.urls["vllm"]})
    script.check(alone.under_load(script.run)[1]["vllm"], REQUEST)


def with_config(model, folder, **settings):
    """Copies a model, and changes its config. None removes a setting."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text()) | settings
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not None}))
    return folder


def with_value(model, folder, value, dtype=torch.float32):
    shutil.copytree(model, folder)
    tensors = {name: tensor.to(dtype) for name, tensor in load_file(f"{model}/model.safetensors").items()}
    tensors["model.norm.weight"][3] = value
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_a_checkpoint_that_would_compute_something_else_is_refused_and_the_old_weights_serve(
    servers, model_folder, tmp_path
):
    harmless = {"rope_parameters": None, "rope_theta": 10000, "transformers_version": "4.44.0", "eos_token_id": [1, 2]}
    version = version_pushed(servers.push(with_config(model_folder(seed=4), tmp_path / "old", **harmless)), "shm")
    other = model_folder(seed=2)
    for checkpoint, cause, times in [
        (with_value(other, tmp_path / "nan", math.nan), "a NaN or an infinity in model.norm.weight", 1),
        (with_value(other, tmp_path / "huge", 1e39, torch.float64), "model.norm.weight would be infinite", 3),
        (with_config(other, tmp_path / "rope", rope_parameters={"rope_theta": 1e6}), "rope_theta is 1000000.0", 3),
    ]:
        assert refusal("push", checkpoint, "--to", *servers.urls.values(), token=servers.token).count(cause) == times
    for some in servers.under_load(lambda: None)[1].values():
        assert_sampled_from({version: load(model_folder(seed=4))}, some)


def test_a_run_does_not_attach_to_a_server_with_another_config(servers, tmp_path):
    project = write_project(tmp_path, with_config(servers.model, tmp_path / "model", rms_norm_eps=1e-3))
    result = train(project, "device=cpu", f"engine.urls={servers.urls['builtin']}", env=servers.env)
    assert result.returncode == 1 and "rms_norm_eps is 0.001 in the checkpoint and 1e-06 on the server" in result.stderr


@pytest.mark.parametrize("name", ["sglang", "vllm"])
def test_requests_that_would_kill_a_server_get_400(servers, name):
    completion = {"prompt": [1, 2], "max_tokens": 4}
    chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}
    settings = [{"temperature": 1e-40}, {"temperature": 1e40}, {"repetition_penalty": "1e-40"}]
    asked = [("/v1/completions", completion | {"prompt": bad}) for bad in ([10**6], [259], [-1], [[1], [10**6]])]
    asked += [("/v1/completions", completion | each) for each in settings]
    asked += [("/v1/chat/completions", chat | each) for each in settings]
    if name == "sglang":
        asked.append(("/generate", {"input_ids": [10**6]}))
        asked.append(("/generate", {"input_ids": [1], "sampling_params": {"temperature": 1e-40}}))
        asked.append(("/v1/completions", completion | {"seed": 5}))  # this build has no kernel for it
    else:
        asked.append(("/v1/completions", completion | {"allowed_token_ids": [258], "min_tokens": 2}))
    for route, body in asked:
        assert servers.status(name, route, body) == 400, body
    assert servers.status(name, "/v1/completions", completion | {"temperature": 1e-7}) == 200


def test_a_checkpoint_that_does_not_fit_is_refused_by_name_and_the_old_weights_serve(servers, model_folder, tmp_path):
    version = version_pushed(servers.push(model_folder(seed=4)), "shm")
    larger = with_config(save_model(tmp_path / "a", intermediate_size=256), tmp_path / "b", intermediate_size=128)
    result, samples = servers.under_load(lambda: servers.push(larger))
    assert result.returncode == 1 and "3 of 3 servers did not take" in result.stderr
    for name, some in samples.items():
        assert re.search(rf"\({name}\): failed: .*model\.layers\.0\.mlp\.\w+_proj\.weight", result.stderr)
        assert_sampled_from({version: load(model_folder(seed=4))}, some)


@pytest.mark.parametrize("name", ENGINES)
def test_clients_may_send_text(servers, name):
    body = {"model": servers.model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}
    reply = servers.post(name, "/v1/chat/completions", body)
    assert reply["usage"]["prompt_tokens"] == len("<u:Hello><a:") and reply["usage"]["completion_tokens"] > 0
    assert isinstance(reply["choices"][0]["message"]["content"], str)


def refusal(*arguments, token="guess"):
    result = CliRunner().invoke(app, list(map(str, arguments)), env={"PITSTOP_TOKEN": token})
    assert result.exit_code == 1 and isinstance(result.exception, SystemExit), result.exception
    return result.stderr


def test_push_needs_the_token(servers):
    for url in servers.urls.values():
        assert "refused the token" in refusal("push", servers.model, "--to", url)


def test_a_stop_signal_leaves_no_process_and_no_file(servers):
    workers = [w for process in servers.processes.values() for w in psutil.Process(process.pid).children(True)]
    shared = {Path(m.path) for worker in workers for m in worker.memory_maps() if m.path.startswith("/dev/shm/")}
    for process, stop in zip(servers.processes.values(), (signal.SIGINT, signal.SIGTERM, signal.SIGINT), strict=True):
        process.send_signal(stop)
    assert [process.wait(60) for process in servers.processes.values()] == [0, 0, 0]
    assert workers and not any(worker.is_running() for worker in workers)
    assert not any(path.exists() for path in shared)
    assert [path.name for path in servers.scratch.iterdir() if "inductor" not in path.name] == []


class NotAnEngine(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_error(404)

    do_POST = do_GET


def test_bad_input_to_push_is_named(model_folder, tmp_path):
    model = model_folder()
    with http.server.HTTPServer(("127.0.0.1", 0), NotAnEngine) as other, socket.socket() as closed:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{other.server_port}"
        for arguments, message in [
            ([model, "--to", url], "is none of the engines"),
            ([model, "--to", f"http://127.0.0.1:{closed.getsockname()[1]}"], "cannot reach"),
            ([model, "--to", "localhost:80"], "--to has 'localhost:80': write it as http://host:port"),
            ([model, "--to", url, "--transport", "pigeon"], "unknown transport 'pigeon'"),
            ([tmp_path / "absent", "--to", url], "absent is not a folder"),
        ]:
            assert message in refusal("push", *arguments)
        other.shutdown()


def test_bad_input_to_serve_is_named_before_a_start(model_folder, tmp_path):
    model = model_folder()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, message in [
            ([model, "--engine", "vlm"], "unknown engine 'vlm'"),
            ([model, "--engine", "vllm"], "lacks vllm==0.33.0; set --python to another Python"),
            ([model, "--engine", "vllm", "--python", VLLM_PYTHON, "--tp", 3], "does not divide 4 heads"),
            ([model, "--engine", "sglang", "--python", SGLANG_PYTHON, "port=1"], "cannot set --port"),
            ([model, "max_running"], "write key=value"),
            ([model, "--port", taken.getsockname()[1]], "Address already in use"),
            ([tmp_path / "absent"], "does not exist"),
        ]:
            assert message in refusal("serve", *arguments)
