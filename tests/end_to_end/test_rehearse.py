import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from tests.support.cluster import ROOT
from tests.support.episodes import template
from tests.support.models import save_model
from tests.support.runs import PITSTOP, write_project
from tests.support.warm import WARM

pytestmark = pytest.mark.slow
EXAMPLES = ["quickstart", "calculator", "distill", "lora", "ppo", "sft", "megatron-cpu", "sglang-cpu", "vllm-cpu"]
OWN = """
import os, pathlib

def tied(completion):
    return 0.0

def flat(rewards):
    return [0.0] * len(rewards)

def crashes(logprobs):
    if "PITSTOP_ANNOUNCEMENTS" in os.environ:  # in the trainer, and not in the trial before it starts
        print("using", os.environ["STORE"], os.environ["PITSTOP_TOKEN"], flush=True)
        os.abort()
    return -logprobs

def kills_a_replica(completion):
    import psutil
    for process in psutil.process_iter(["cmdline"]):
        words = " ".join(process.info["cmdline"] or ())
        if completion != "42" and os.getcwd() in words and '"seed":1,' in words and "keeper" not in words:
            process.kill()
    return 0.0
"""


@pytest.fixture
def project(tmp_path, model_folder):
    (tmp_path / "own.py").write_text(OWN)
    return write_project(tmp_path, model_folder("qwen3_moe"))


def rehearse(project, *overrides, config="run.toml", env=WARM):
    command = [*PITSTOP, "rehearse", config, "device=cpu", *overrides]
    return subprocess.run(command, cwd=project, env=os.environ | env, capture_output=True, text=True, timeout=500)


def assert_passed(result):
    assert result.returncode == 0 and "failure.md" not in result.stderr, result.stdout + result.stderr
    assert "step 3/3" in result.stdout and "the rehearsal passed" in result.stdout
    assert re.search(r"shm +[\d.]+ GB/s", result.stdout)


def failure_file(result):
    assert result.returncode == 1 and "the rehearsal passed" not in result.stdout, result.stdout + result.stderr
    return Path(result.stderr.split()[-1])


def files_of(folder):
    paths = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return {path: path.is_file() and path.read_bytes() for path in paths}


def test_it_learns_despite_ties_and_leaves_the_run_its_versions_and_its_servers_alone(project):
    for name in ("out/run.json", "out/metrics.jsonl", "versions/version-000001/rank-00000.json"):
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text("the real run's")
    before = files_of(project)
    with socket.create_server(("127.0.0.1", 0)) as server:
        settings = [f"engine.urls=http://127.0.0.1:{server.getsockname()[1]}", "trackers=tensorboard"]
        settings += ["refit.transport=disk", "refit.folder=versions", "reward.functions=own.py:tied"]
        settings += ["rollout.prompts=100000", "rollout.max_tokens=2000", "dtype=bfloat16", "trainer.lr=1e-9"]
        settings += ["data.eval.a=tasks.jsonl", "data.eval.b=tasks.jsonl", "epochs=0.001", "eval.every=50"]
        settings += ["eval.samples=32", "eval.temperature=1", "eval.keep_best=sets/b/pass@32"]
        result = rehearse(project, *settings, env=WARM | {"PITSTOP_TOKEN": "of-the-servers"})
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()

    assert_passed(result)
    assert "validation after step 2" in result.stdout and "with sets/b/pass@8" in result.stdout
    assert re.search(r"disk +[\d.]+ GB/s \(the run's\)", result.stdout) and "cuda_ipc    needs GPUs" in result.stdout
    assert "engine.urls are left alone" in result.stdout and "nothing is sent to tensorboard" in result.stdout
    assert files_of(project) == before


def test_a_crash_leaves_one_file_with_its_cause_and_without_secrets_or_rows(project):
    result = rehearse(project, "algorithm.loss=own.py:crashes", "trainer.env.STORE=swordfish")
    path = failure_file(result)
    text, log = path.read_text(), (path.parent / "run/logs/trainer-0.log").read_text()

    token = re.search(r"using swordfish (\w+)", log)[1]
    for wanted in ("training, after 0 of 3 steps", "trainer-0 was killed by SIGABRT", "using (hidden) (hidden)"):
        assert wanted in text
    assert "engine-0: the CPU of" in text and 'model_type = "qwen3_moe"' in text
    assert "swordfish" not in text and token not in text and "Say x" not in text
    assert not list(path.parent.rglob("*.safetensors")) and not (project / "out").exists()


@pytest.mark.all
def test_steps_without_a_gradient_do_not_pass(project):
    result = rehearse(project, "algorithm.advantage=own.py:flat")
    assert "no step had a finite gradient" in failure_file(result).read_text()


@pytest.mark.all
def test_a_lost_replica_does_not_pass_though_a_run_would_go_on(project):
    result = rehearse(project, "engine.replicas=2", "reward.functions=own.py:kills_a_replica")
    assert "step 3/3" in result.stdout and "giving up on engine-1" in failure_file(result).read_text()


@pytest.mark.all
def test_a_parallel_layout_fits_the_random_model(project):
    real = save_model(project / "real", "qwen3_moe", num_attention_heads=16, num_hidden_layers=6, num_experts=32)
    trainer = ["trainer.backend=megatron", f"trainer.python={ROOT}/.engines/megatron/bin/python"]
    assert_passed(rehearse(project, f"model={real}", *trainer, "trainer.tp=2", "trainer.pp=2", "algorithm.kl=0.1"))


@pytest.mark.gpu
def test_on_a_gpu_it_times_cuda_ipc_and_ends_with_the_memory_plan(project, model_folder):
    result = rehearse(project, "device=cuda", f"model={model_folder('qwen3')}", "cluster.colocate=true")
    assert_passed(result)
    assert re.search(r"cuda_ipc +[\d.]+ GB/s \(the run's\)", result.stdout)
    assert re.search(r"memory +for the real model and batch:\n +GPU 0: peak", result.stdout)


@pytest.mark.parametrize("example", EXAMPLES)
@pytest.mark.all
def test_every_example_that_a_cpu_can_run_passes(example, tmp_path, model_folder):
    """Tests do not reach the hub, so a folder takes the place of each example's model."""
    model = shutil.copytree(model_folder(), tmp_path / "model")
    (model / "chat_template.jinja").write_text(template())
    models = [f"model={model}", *([f"teacher.model={model}"] if example == "distill" else [])]
    assert_passed(rehearse(tmp_path, "out=out", *models, config=ROOT / f"examples/{example}.toml"))
