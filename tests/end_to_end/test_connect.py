"""`pitstop.connect` in this process, and vLLM's factory against `vllm serve`. test_serve.py has the other engines."""

import asyncio
import http.client
import json
import math
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import peft
import pytest
import torch

import pitstop
from pitstop.concurrency import event_loop_on_a_thread
from pitstop.messages import GenerateRequest, SamplingParams
from pitstop.refit import Publisher
from pitstop.trajectory import NO_VERSION, Sample
from tests.support import connect_checks
from tests.support.cluster import ROOT, VLLM_PYTHON, Cluster
from tests.support.fp8 import ALIGNED
from tests.support.live import wait_for
from tests.support.models import logprobs_of, random_model
from tests.support.ranks import run_cases
from tests.support.scripts import Script
from tests.support.warm import WARM

pytestmark = pytest.mark.slow
PROMPT = list(range(40, 110))
REQUEST = GenerateRequest(PROMPT, [0], SamplingParams(max_tokens=16))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("logs")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def replica(cluster, model_folder):
    return cluster.run(cluster.replica("builtin", model_folder(seed=1)))


@pytest.fixture(autouse=True)
def token(cluster, monkeypatch):
    monkeypatch.setenv("PITSTOP_TOKEN", cluster.token)


@pytest.fixture
def serves(cluster):
    def serves(replica, model):
        [sample] = cluster.run(replica.engine.generate(REQUEST))
        with torch.no_grad():
            return bool((logprobs_of(model, PROMPT, sample.tokens) - torch.tensor(sample.logprobs)).abs().max() < 1e-3)

    return serves


def refit(url, weights, publishing=None, **options):
    with Publisher(weights, **publishing or {}) as publisher, pitstop.connect(url, publisher, **options) as servers:
        return servers.refit(publisher.publish())


def test_it_works_inside_an_event_loop_and_across_cells(replica, serves, cluster, monkeypatch):
    monkeypatch.delenv("PITSTOP_TOKEN")
    model = random_model(seed=2)

    async def cell(call):
        return call()

    with Publisher(model) as publisher:
        servers = asyncio.run(cell(lambda: pitstop.connect(replica.url + "/", publisher, token=cluster.token)))
        result = asyncio.run(cell(lambda: servers.refit(publisher.publish())))
        servers.close()
        with pytest.raises(pitstop.PitstopError, match="closed"):
            servers.refit(publisher.publish())
    assert result.version == 1 and result.servers[replica.url].transport == "shm" and serves(replica, model)


def test_a_call_works_after_one_was_interrupted():
    with event_loop_on_a_thread() as run:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
            run(asyncio.sleep(60))
        assert run(asyncio.sleep(0.01, "done")) == "done"


def with_value(value, dtype=torch.float32):
    model = random_model(seed=5).to(dtype)
    model.model.norm.weight.data[3] = value
    return model


def test_a_model_that_does_not_fit_is_refused_and_the_old_weights_serve(replica, serves, model_folder):
    refit(replica.url, good := random_model(seed=4))
    rope = random_model(rope_parameters={"rope_type": "default", "rope_theta": 5e5})
    half = {"dtype": torch.float16}
    for weights, publishing, options, cause in [
        (rope, {}, {}, "rope_theta is 500000.0"),
        (rope.state_dict(), {}, {"config": model_folder("qwen3")}, "model_type is 'qwen3'"),
        (random_model(intermediate_size=96).state_dict(), {}, {}, r"mlp\.gate_proj\.weight"),
        (good.state_dict() | {"extra": torch.ones(2)}, {}, {}, "no place for the trainer's extra"),
        (with_value(math.nan), {}, {}, "a NaN or an infinity in model.norm.weight"),
        (with_value(1e5), half, {}, "a NaN or an infinity in model.norm.weight"),
        (with_value(1e5), half | {"mode": "streamed"}, {}, "a NaN or an infinity in model.norm.weight"),
        (with_value(1e39, torch.float64), {}, {}, "model.norm.weight would be infinite in its dtype, float32"),
        (random_model(**ALIGNED), {"quantization": "fp8"}, {}, "it does not generate in FP8"),
        (peft.get_peft_model(random_model(), peft.LoraConfig()), {}, {}, "wrapped by peft"),
        (random_model(), {}, {"token": "guess"}, "refused the token"),
        (random_model(), {}, {"in_flight": "abort"}, "in_flight must be"),
    ]:
        with pytest.raises(pitstop.PitstopError, match=cause):
            refit(replica.url, weights, publishing, **options)
    assert serves(replica, good)


def test_what_was_published_is_judged_and_sent_whatever_the_model_holds_now(replica, serves):
    model = with_value(math.nan)
    with Publisher(model) as publisher, pitstop.connect(replica.url, publisher) as servers:
        with pytest.raises(pitstop.PitstopError, match=r"call refit\(publisher.publish\(\)\)"):
            servers.refit(0)
        version = publisher.publish()
        model.model.norm.weight.data[3] = 1
        with pytest.raises(pitstop.PitstopError, match="a NaN"):
            servers.refit(version)
        version = publisher.publish()
        model.model.norm.weight.data[3] = math.nan
        servers.refit(version)
    assert serves(replica, with_value(1))


def test_a_publisher_on_loopback_is_refused_for_servers_elsewhere(monkeypatch):
    monkeypatch.setattr("pitstop.launch.addresses.route_to", lambda host: ("192.0.2.7", "192.0.2.8"))
    monkeypatch.setattr("pitstop.api.connect.replica_at", None)  # nothing may be sent
    with pytest.raises(pitstop.PitstopError, match=r'host="192\.0\.2\.7"'):
        refit("http://elsewhere.invalid:8000", random_model())


def test_the_manuals_recipe_for_peft_serves_the_adapted_model(replica, serves):
    model = peft.get_peft_model(random_model(seed=6), peft.LoraConfig(init_lora_weights=False)).eval()
    page = (ROOT / "docs/own_trainer.md").read_text()
    recipe = page.partition("## LoRA")[2].partition("```python")[2].partition("```")[0]
    exec(recipe, {"model": model, "urls": replica.url, "pitstop": pitstop, "Publisher": Publisher})
    assert serves(replica, model) and not serves(replica, random_model(seed=6))


def test_a_lost_server_holds_back_no_other_and_is_attached_again_when_it_is_back(
    replica, serves, cluster, model_folder
):
    other, model = cluster.run(cluster.replica("builtin", model_folder(seed=1))), random_model(seed=7)
    with Publisher(model) as publisher, pitstop.connect([other.url, replica.url], publisher) as servers:
        cluster.run(other.process.stop())
        with pytest.raises(pitstop.ServersError, match=f"1 of 2 servers did not take version 1:\n{other.url}") as error:
            servers.refit(publisher.publish())
        assert list(error.value.failures) == [other.url] and list(error.value.refitted) == [replica.url]
        assert serves(replica, model)

        port = int(other.url.rpartition(":")[2])
        other = cluster.run(cluster.replica("builtin", model_folder(seed=1), port=port))
        refit(replica.url, random_model(seed=8))  # and another publisher has taken this one over
        assert all(server.attach_s for server in servers.refit().servers.values())
        assert serves(other, model) and serves(replica, model)


def test_two_ranks_end_alike_and_neither_is_left_waiting(replica, serves, tmp_path):
    cases = {check.__name__: {"url": replica.url} for check in connect_checks.CHECKS}
    problems = run_cases(sys.executable, connect_checks.__name__, 2, "cpu", cases, tmp_path)
    assert not any(problems.values()), next(filter(None, problems.values()))
    assert serves(replica, random_model(seed=9))


def completion(port):
    body = {"prompt": PROMPT, "max_tokens": 16, "logprobs": 0, "ignore_eos": True}
    body |= {"return_token_ids": True, "return_weight_versions": True}
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        [choice] = json.load(connection.getresponse())["choices"]
    versions = np.full(16, NO_VERSION)
    for span in choice["weight_versions"]:
        if span["version"].isdecimal():
            versions[span["start"] : span["end"]] = int(span["version"])
    return Sample.of(choice["token_ids"], choice["logprobs"]["token_logprobs"], versions)


@pytest.mark.all
def test_vllms_factory_refits_two_ranks_of_a_server_that_vllm_started(model_folder, tmp_path):
    with socket.socket() as reservation:  # never listens, so the server can bind it too
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        port, model = reservation.getsockname()[1], model_folder(seed=1)
        command = [VLLM_PYTHON, "-m", "tests.support.plain_vllm", "serve", model, "--host=127.0.0.1", f"--port={port}"]
        command += ['--weight-transfer-config={"backend":"pitstop"}', "--dtype=float32", "--tensor-parallel-size=2"]

        def answers():
            assert server.poll() is None
            with suppress(ConnectionError):
                return completion(port)

        with subprocess.Popen(command, cwd=ROOT, env=os.environ | WARM) as server, ThreadPoolExecutor() as thread:
            try:
                samples = [wait_for(answers, "vLLM", 500)]
                script = Script(
                    model, tmp_path, [f"http://127.0.0.1:{port}"], 2, 2, ["--factory", "--whole"], dict(os.environ)
                )
                running = thread.submit(script.run)
                while not running.done():
                    samples.append(completion(port))
                running.result()
                script.check([*samples, completion(port)], REQUEST)
            finally:
                server.terminate()
