"""`pitstop verify` against real servers, in which each cause is planted by the means that a user has."""

import asyncio
import json
import os
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from pitstop import rpc
from pitstop.backends import find_backend
from pitstop.cli.push import push
from pitstop.config.load import load_config
from pitstop.engines.vllm.adapter import VLLM
from pitstop.errors import WorkerError
from pitstop.fleet.replica import Replica
from pitstop.messages import GenerateRequest, SamplingParams
from pitstop.models.same_model import config_of
from pitstop.models.tensors import read_checkpoint
from pitstop.refit import Publisher
from tests.support.cluster import PYTHONS, ROOT, Cluster
from tests.support.fp8 import ALIGNED
from tests.support.live import wait_for
from tests.support.models import save_model
from tests.support.planted import EPSILON, nudge, planted, verify, with_tensors
from tests.support.rig import PROMPT, Rig, Setup
from tests.support.runs import train, write_project

pytestmark = pytest.mark.slow
CAUSES = ("config", "tokenizer", "template")
IN_CI = [Setup("builtin", 1, "llama"), Setup("sglang", 2, "llama"), Setup("vllm", 1, "llama")]
OTHERS = [Setup(backend, 2, "qwen3_moe") for backend in ("megatron", "sglang", "vllm")]
WEIGHT = "model.layers.1.self_attn.o_proj.weight"  # ranks divide its columns


def label(setup):
    return "-".join(map(str, setup))


@dataclass
class Served:
    """A server that was told to override all it can of the folder `stored`, so that it serves the folder `sound`."""

    rig: Rig
    stored: str
    sound: Path
    causes: tuple[str, ...]

    def verify(self, checkpoint, *options):
        return verify(checkpoint, "--at", self.rig.replica.url, *options, token=self.rig.cluster.token)

    def refit(self, checkpoint, transport="shm"):
        with Publisher(read_checkpoint(str(checkpoint)), transport) as publisher:
            self.rig.follow(publisher.address)
            self.rig.run(self.rig.replica.refit(publisher.publish()))


@pytest.fixture(
    scope="module", params=[*IN_CI, *(pytest.param(each, marks=pytest.mark.all) for each in OTHERS)], ids=label
)
def served(request, model_folder, tmp_path_factory):
    backend, tp, family, _ = request.param
    stored = model_folder(family)
    sound = planted(stored, tmp_path_factory.mktemp("sound") / "model", *CAUSES)
    template, overrides = {"chat_template": f"{sound}/chat_template.jinja"}, {"rms_norm_eps": EPSILON}
    args = {
        "vllm": template | {"tokenizer": str(sound), "hf_overrides": overrides},
        "sglang": template | {"tokenizer_path": str(sound), "json_model_override_args": overrides},
    }.get(backend, {})
    with Cluster(tmp_path_factory.mktemp("logs")) as cluster:
        model, python = stored if args else str(sound), PYTHONS.get(backend)
        replica = cluster.run(cluster.replica(backend, model, python, tp=tp, text=True, args=args))
        yield Served(Rig(request.param, cluster, replica), stored, sound, CAUSES if args else CAUSES[:1])


def test_a_sound_server_that_was_never_refitted_passes(served):
    verdict = served.verify(served.sound, "--logprobs")
    assert verdict.code == 0 and "serves the checkpoint" in verdict.said and "version" not in verdict.said
    same = [subject for subject, outcome in verdict.outcomes.items() if outcome == "same"]
    assert same == ["weights", *served.causes, "logprobs", "cache"]


def test_another_config_tokenizer_or_template_is_named_alone(served, tmp_path):
    words = {
        "config": "rms_norm_eps is 1e-06 in the checkpoint and 2e-06 on the server",
        "tokenizer": "token 61 is '~' on the server, and '^' in the checkpoint",
        "template": "<start>a: ' on the server",
    }
    for cause in served.causes:
        verdict = served.verify(planted(served.stored, tmp_path / cause, *(set(CAUSES) - {cause})))
        assert verdict.code == 1 and verdict.differing == [cause] and words[cause] in verdict.said


def test_one_changed_bit_on_the_last_rank_is_named_with_its_place(served, tmp_path):
    served.refit(with_tensors(served.sound, tmp_path / "nudged", lambda tensors: nudge(tensors[WEIGHT], 5, 60)))
    verdict = served.verify(served.sound)
    served.refit(served.sound)
    where = " on rank 1" if served.rig.setup.tp > 1 else ""
    assert verdict.code == 1 and verdict.differing == ["weights"]
    assert f"tensors differs - {WEIGHT}{where}: one weight differs: [5,60] is " in verdict.said


def test_a_checkpoint_that_does_not_fit_and_a_wrong_token_are_errors(served, tmp_path):
    verdict = served.verify(save_model(tmp_path / "wider", served.rig.setup.family, hidden_size=128))
    assert verdict.code == 2 and "does not fit" in verdict.said and "hidden_size is 128" in verdict.said
    verdict = verify(served.sound, "--at", served.rig.replica.url, token="a-guess")
    assert verdict.code == 2 and "refused the token" in verdict.said


def test_refits_and_requests_go_on_beside_it_and_cause_no_alarm(served, model_folder):
    """The server takes turns between two models, as fast as it can, so most comparisons have a refit in the middle."""
    rig, done = served.rig, threading.Event()
    models = [read_checkpoint(str(folder)) for folder in (served.sound, model_folder(rig.setup.family, 1))]
    live = {name: tensor.clone() for name, tensor in models[0].items()}

    async def train(publisher):
        async with rpc.session() as session:
            client = rpc.Client(session, "engine", rig.replica.url, rig.cluster.token)
            engine = find_backend("engine", rig.setup.backend)(client, 60)
            replica = Replica("engine", rig.replica.url, engine, rig.replica.info, 60)
            await replica.attach(publisher.address)
            while not done.is_set():
                torch._foreach_copy_(list(live.values()), [models[publisher.version % 2][name] for name in live])
                sampling = engine.generate(GenerateRequest(PROMPT, [0, 1], SamplingParams(8)))
                await asyncio.gather(sampling, replica.refit(publisher.publish()))

    with Publisher(live, "shm") as publisher, ThreadPoolExecutor(1) as thread:
        publisher.publish(0)
        training = thread.submit(asyncio.run, train(publisher))
        try:
            wait_for(lambda: publisher.version > 1 or training.done(), "a refit")
            verdicts = [served.verify(served.sound) for _ in range(2)]
        finally:
            done.set()
        training.result()
    served.refit(served.sound)
    for verdict in verdicts:  # version 1 is the checkpoint, version 2 is not, and so on
        version = int(verdict.said.partition("version ")[2].partition(")")[0])
        assert verdict.differing == ([] if version % 2 else ["weights"])
        assert version % 2 or "{0} of {0} tensors differ".format(len(live)) in verdict.said


def test_released_weights_are_not_read(served):
    served.rig.run(served.rig.replica.release())
    verdict = served.verify(served.sound, "--timeout=1")
    served.refit(served.sound)
    assert verdict.code == 3 and "released" in verdict.said


def test_without_the_plugin_logprobs_show_another_model_and_prove_nothing(served, model_folder, tmp_path, monkeypatch):
    if served.rig.setup.backend != "vllm":
        pytest.skip("one engine stands in for the plain servers, which `make test-all` starts")

    async def no_route(*_):
        raise WorkerError("it lacks Pitstop's routes")

    monkeypatch.setattr(VLLM, "info", no_route)
    other = planted(model_folder(served.rig.setup.family, 1), tmp_path / "other", "config")
    assert_judged_by_logprobs(served.verify(served.sound), served.verify(other))


def assert_judged_by_logprobs(sound, other):
    assert sound.code == 3 and "not proven" in sound.said and "but not a few changed weights" in sound.said
    assert sound.outcomes == {"weights": "unknown"} | dict.fromkeys([*CAUSES[1:], "logprobs", "cache"], "same")
    assert other.code == 1 and other.differing == ["tokenizer", "template", "logprobs"]


def test_a_stale_cache_is_found_behind_equal_weights_and_is_left_as_it_is(served, model_folder, monkeypatch):
    rig = served.rig
    if rig.setup.backend == "megatron":
        pytest.skip("it has no prefix cache")
    served.refit(model_folder(rig.setup.family, 1))
    rig.run(rig.generate())
    if rig.setup.backend == "sglang":
        rig.post("/update_weights_from_disk", model_path=str(served.sound), flush_cache=False)
    elif rig.setup.backend == "vllm":
        rig.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": str(served.sound)})
    else:
        monkeypatch.syspath_prepend(ROOT / "tests/support/startup")
        served.refit(served.sound, "saboteur:KeepingPrefixes")
    for _ in range(2):
        verdict = served.verify(served.sound)
        assert verdict.code == 1 and verdict.differing == ["cache"] and "it is stale" in verdict.said


@pytest.mark.all
def test_a_server_that_no_refit_could_use_is_still_read(model_folder, tmp_path):
    with Cluster(tmp_path) as cluster:
        folder, args = planted(model_folder(), tmp_path / "model"), {"enable_mm_global_cache": True}
        replica = cluster.run(cluster.replica("sglang", str(folder), PYTHONS["sglang"], args=args))
        (folder / "next.safetensors").write_text("half written")
        with pytest.raises(WorkerError, match="enable_mm_global_cache"):
            cluster.run(replica.attach("unused"))
        verdicts = [verify(model_folder(seed=seed), "--at", replica.url, token=cluster.token) for seed in (0, 1)]
    assert [verdict.code for verdict in verdicts] == [0, 1]


@pytest.mark.all
def test_tensors_that_the_loader_transforms_are_not_vouched_for(model_folder, tmp_path):
    with Cluster(tmp_path) as cluster:
        replica = cluster.run(cluster.replica("sglang", model_folder("qwen2"), PYTHONS["sglang"], tp=2))
        verdict = verify(model_folder("qwen2"), "--at", replica.url, token=cluster.token)
    assert verdict.code == 3 and "loader transforms them" in verdict.said and verdict.outcomes["logprobs"] == "same"


@pytest.mark.parametrize("backend", ["sglang", "vllm"])
@pytest.mark.all
def test_a_server_in_fp8_is_compared_with_the_quantised_checkpoint(backend, tmp_path, monkeypatch):
    model = save_model(tmp_path / "model", "qwen3", **ALIGNED)
    other = with_tensors(model, tmp_path / "other", lambda tensors: tensors[WEIGHT][5, 200].neg_())
    with Cluster(tmp_path) as cluster:
        replica = cluster.run(cluster.replica(backend, model, PYTHONS[backend], "bfloat16", quantization="fp8"))
        sound, changed = (verify(each, "--at", replica.url, token=cluster.token) for each in (model, other))
        half = with_tensors(model, tmp_path / "half", lambda them: them.update({n: t.half() for n, t in them.items()}))
        monkeypatch.setenv(rpc.TOKEN_VARIABLE, cluster.token)
        push(str(half), [replica.url], "auto", 60)
        assert verify(half, "--at", replica.url, token=cluster.token).code == 0
    assert sound.code == 0 and "once it is quantised" in sound.said
    assert changed.differing == ["weights"] and f"{WEIGHT}: one weight differs: [5,200]" in changed.said


@pytest.mark.parametrize("setup", IN_CI + OTHERS[:1], ids=label)
@pytest.mark.all
def test_a_served_adapter_is_compared_with_the_saved_one(setup, model_folder, tmp_path):
    base = model_folder(setup.family)
    project = write_project(tmp_path, base)
    settings = ["device=cpu", "steps=2", "checkpoint_every=1", "trainer.lora_rank=4", "trainer.lora_targets=o_proj"]
    assert train(project, *settings).returncode == 0
    stored = load_file(project / "out/model/adapter/adapter_model.safetensors")
    factors = {name.removeprefix("base_model.model."): tensor for name, tensor in stored.items()}
    config = load_config(project / "run.toml", settings)
    lora = find_backend("trainer", "fsdp").adapter_of(config.trainer, config_of(base))
    with Cluster(tmp_path) as cluster, Publisher(factors, "shm") as publisher:
        replica = cluster.run(cluster.replica(setup.backend, base, PYTHONS.get(setup.backend), tp=setup.tp, lora=lora))
        cluster.run(replica.attach(publisher.address))
        cluster.run(replica.refit(publisher.publish()))
        asked = [[project / "out"], [project / "out", "--step=1"], [base]]
        newest, earlier, untrained = (verify(*each, "--at", replica.url, token=cluster.token) for each in asked)
    assert newest.code == 0 and earlier.differing == ["weights"] and "o_proj.lora_B.weight" in earlier.said
    assert untrained.outcomes["weights"] == "unknown" and untrained.differing == ["logprobs"]


@contextmanager
def plain_server(backend, model):
    """Starts an engine as its own manual says, with no plugin of Pitstop's."""
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        port = reservation.getsockname()[1]
    module = {
        "vllm": ["tests.support.plain_vllm", "serve", model],
        "sglang": ["sglang.launch_server", "--model-path", model, "--device=cpu", "--skip-server-warmup"],
    }[backend]
    if backend == "sglang":
        module += ["--disable-decode-cuda-graph", "--disable-prefill-cuda-graph", "--sleep-on-idle"]
        module += ["--admin-api-key=admin", "--log-level=warning"]
    env = os.environ | {"SGLANG_PLUGINS": "cpu_rig", "SGLANG_HOST_IP": "127.0.0.1"}
    env |= {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{model}/rendezvous", "VLLM_TARGET_DEVICE": "cpu"}
    command = [PYTHONS[backend], "-m", *module, "--dtype=float32", "--host=127.0.0.1", f"--port={port}"]

    def listening():
        with socket.socket() as probe:
            return server.poll() is not None or not probe.connect_ex(("127.0.0.1", port))

    with subprocess.Popen(command, cwd=ROOT, env=env) as server:
        try:
            wait_for(listening, "the server", 400)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


@pytest.mark.parametrize("backend", ["sglang", "vllm"])
@pytest.mark.all
def test_a_plain_server_is_judged_by_what_it_shows(backend, model_folder, tmp_path):
    sound, other = planted(model_folder(), tmp_path / "sound", *CAUSES), model_folder(seed=1)
    (prompts := tmp_path / "prompts.jsonl").write_text(json.dumps({"prompt": PROMPT}))

    async def post(route, **body):
        async with rpc.session() as session:
            await rpc.Client(session, backend, url, "admin").call_json(route, body, object, 120)

    with plain_server(backend, str(sound)) as url:
        assert_judged_by_logprobs(*(verify(each, "--at", url, token="a-guess") for each in (sound, other)))
        asyncio.run(post("/v1/completions", model=str(sound), prompt=PROMPT, max_tokens=1))
        if backend == "sglang":
            asyncio.run(post("/update_weights_from_disk", model_path=other, flush_cache=False))
        else:
            asyncio.run(post("/collective_rpc", method="reload_weights", kwargs={"weights_path": other}))
        updated = planted(other, tmp_path / "updated", *CAUSES)
        assert verify(updated, "--at", url, "--prompts", prompts, token="a-guess").differing == ["cache"]


def test_bad_input_is_an_error_and_not_a_difference(model_folder, tmp_path):
    model = model_folder()
    (prompts := tmp_path / "prompts").write_text('"fine"\n[1, 2, 100000]\n')
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        for arguments, message in [
            ([model, "--at", url], "cannot reach"),
            ([model, "--at", "localhost:80"], "--at has 'localhost:80': write it as http://host:port"),
            ([tmp_path / "absent", "--at", url], "absent is not a folder"),
            ([tmp_path, "--at", url], "has no config.json"),
            ([model, "--at", url, "--step", 3], "is not a run"),
            ([model, "--at", url, "--prompts", prompts], "line 2 of"),
            ([model, "--at", url, "--prompts", tmp_path / "absent"], "No such file"),
        ]:
            verdict = verify(*arguments, token="a-guess")
            assert verdict.code == 2 and message in verdict.said
