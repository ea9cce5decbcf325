"""`pitstop train`, end to end."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
import transformers

from pitstop.config.load import load_config
from pitstop.refit import load_published
from tests.support.cluster import MEGATRON_PYTHON, ROOT, SGLANG_PYTHON, Cluster
from tests.support.live import is_alive
from tests.support.models import load, save_model
from tests.support.runs import PITSTOP, assert_learned, rows, train, write_project
from tests.support.tensors import assert_same_bits
from tests.support.warm import WARM

pytestmark = pytest.mark.slow
GSM8K = ROOT.parent / "shared/data/gsm8k/train.jsonl"
SGLANG = ["engine.backend=sglang", f"engine.python={SGLANG_PYTHON}"]
ENGINE = "pitstop.engines.builtin.server"


@pytest.fixture
def project(tmp_path, model_folder):
    return write_project(tmp_path, model_folder())


def assert_failed(result, *phrases):
    assert result.returncode == 1 and result.stderr.startswith("error: ") and result.stderr.count("\n") < 20
    assert all(phrase in result.stderr for phrase in phrases), result.stderr


def test_a_run_on_two_ranks_and_two_replicas_learns_and_leaves_its_folder(project, model_folder):
    result = train(project, "device=cpu", "trainer.ranks=2", "engine.replicas=2", "checkpoint_every=5")
    assert_learned(project, result, "shm")
    assert "\x1b" not in result.stdout and "step 8/8" in result.stdout and "shm (chosen by auto)" in result.stdout

    rollouts = rows(project, "rollouts")
    assert len(rollouts) == 8 * 4 * 8 and {row["task_id"] for row in rollouts} == {0, 1, 2}
    assert all(set(row["versions"]) == {row["step"] - 1} and row["prompt"].startswith("Say") for row in rollouts)
    assert sum(row["advantage"] for row in rollouts[:8]) == pytest.approx(0, abs=1e-6)
    before, after = rows(project, "eval")
    assert (before["step"], after["step"]) == (0, 8) and after["reward/mean"] > before["reward/mean"]
    assert load_config(project / "out/config.toml").trainer.ranks == 2

    saved = project / "out/model"
    model, tokenizer = load(saved), transformers.AutoTokenizer.from_pretrained(saved)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    scores = []
    for length in range(3):
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": "Say " + "x" * length}], add_generation_prompt=True, return_tensors="pt"
        )["input_ids"]
        text = tokenizer.decode(
            model.generate(prompt, max_new_tokens=8)[0, prompt.shape[1] :], skip_special_tokens=True
        )
        scores.append(sum(character.isascii() and character.isalpha() for character in text) / 8)
    assert sum(scores) / 3 == pytest.approx(after["reward/mean"])
    halfway = load(project / "out/checkpoints/step-000005/model").lm_head.weight
    assert not torch.equal(halfway, model.lm_head.weight) and not torch.equal(
        halfway, load(model_folder()).lm_head.weight
    )

    assert_failed(train(project, "seed=1"), "already holds a run", "seed was 0")
    assert "already taken its 8 steps" in train(project).stdout
    assert rows(project, "rollouts") == rollouts


@pytest.mark.all
def test_one_megatron_rank_trains_with_offload_beside_two_colocated_replicas(project):
    trainer = ["trainer.backend=megatron", f"trainer.python={MEGATRON_PYTHON}", "trainer.offload=true"]
    result = train(
        project, "device=cpu", *trainer, "engine.replicas=2", "cluster.colocate=true", "refit.transport=disk"
    )
    assert_learned(project, result, "disk")
    assert sorted(path.name for path in (project / "out/published").iterdir()) == ["version-000007", "version-000008"]
    assert_same_bits(load_published(project / "out/published/version-000008"), load(project / "out/model").state_dict())


@pytest.mark.all
def test_a_run_learns_on_sglang_over_nixl_and_leaves_no_shared_memory(project):
    before = set(Path("/dev/shm").iterdir())
    assert_learned(project, train(project, "device=cpu", *SGLANG, "refit.transport=nixl", warm=False), "nixl")
    deadline = time.monotonic() + 10
    while left := [path for path in set(Path("/dev/shm").iterdir()) - before if is_abandoned(path)]:
        assert time.monotonic() < deadline, left


def is_abandoned(path):
    """Other tests' servers may be running."""
    with suppress(OSError):
        inode = f" {path.stat().st_ino} "
        for maps in Path("/proc").glob("[0-9]*/maps"):
            with suppress(OSError):
                if any(inode in line and "/dev/shm/" in line for line in maps.read_text().splitlines()):
                    return False
        return True


@pytest.mark.parametrize(
    "trainer", [["trainer.ranks=2"], ["trainer.backend=megatron", f"trainer.python={MEGATRON_PYTHON}", "trainer.tp=2"]]
)
def test_two_ranks_send_deltas_once_for_two_replicas(project, trainer):
    refit = ["engine.replicas=2", "refit.transport=nixl", "refit.delta=on"]
    result = train(
        project, "device=cpu", "dtype=bfloat16", "steps=4", "data.eval=", "trainer.lr=1e-6", *trainer, *refit
    )
    assert result.returncode == 0, result.stderr
    dense = 2 * sum(parameter.numel() for parameter in load(project / "out/model").parameters())
    for row in rows(project, "metrics"):
        assert 0 < row["refit/bytes"] == 2 * row["refit/relayed"] < dense / 10


def test_a_run_attaches_to_a_running_server_and_stops_if_that_computes_another_model(project, tmp_path):
    other = save_model(tmp_path / "other", rms_norm_eps=0.05)
    with Cluster(tmp_path) as cluster:
        url = cluster.clients[cluster.run(cluster.replica("builtin", other)).name].url
        attach = {"env": os.environ | {"PITSTOP_TOKEN": cluster.token}}
        assert_failed(train(project, "device=cpu", f"engine.urls={url}", **attach), "another config", "rms_norm_eps")
        assert_learned(project, train(project, "device=cpu", f"engine.urls={url}", f"model={other}", **attach), "shm")


def test_an_engine_that_computes_something_else_from_the_right_weights_stops_the_run(project):
    result = train(project, "device=cpu", "data.eval=", "refit.transport=saboteur:Miscomputing")
    assert_failed(result, "step 1", "engine-0's logprobs differ", "The cause: it computes another model")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("refit.transport=saboteur:Overwriting", ["step 1", "has changed its weights", "in model.norm.weight"]),
        pytest.param(
            "refit.transport=saboteur:KeepingPrefixes environment.function=once.py:once",
            ["step 2", "a stale cache"],
            marks=pytest.mark.all,
        ),
    ],
)
def test_a_failed_logprob_check_names_its_cause(project, settings, words):
    (project / "once.py").write_text(
        "async def once(task, session):\n    await session.reply()\n"
    )  # it fills the cache
    result = train(project, "device=cpu", "data.eval=", "reward.functions=rewards.py:letters", *settings.split())
    assert_failed(result, "engine-0's logprobs differ", *words)


@pytest.mark.skipif(not GSM8K.exists(), reason="needs GSM8K in ../shared")
def test_gsm8k_trains_as_it_is(project):
    result = train(
        project, f"data.train={GSM8K}", "data.eval=", "reward.functions=math", "steps=3", "rollout.samples=2"
    )
    assert result.returncode == 0, result.stderr
    assert "7,473, with 7,473 distinct" in result.stdout and len(rows(project, "metrics")) == 3


def test_a_reward_that_turns_nan_passes_max_failed_and_the_run_saves_and_stops(project):
    result = train(project, "reward.functions=rewards.py:sours", "reward.concurrency=1")
    assert_failed(result, "of 32 episodes failed", "rewards.py:sours returned nan", "tasks.jsonl, line")
    assert len(rows(project, "metrics")) == 1 and (project / "out/checkpoints/step-000001").exists()


def test_an_engine_that_fails_to_start_is_reported_with_its_log(project):
    result = train(project, "device=cpu", *SGLANG, "engine.args.no_such_flag=true")
    assert_failed(result, "engine-0 exited", "engine-0.log", "--no-such-flag")


def test_check_prints_the_plan_and_creates_nothing(project):
    command = [*PITSTOP, "check", "run.toml"]
    result = subprocess.run(command, cwd=project, env=os.environ | WARM, capture_output=True, text=True)
    assert result.returncode == 0 and "3, with 3 distinct prompts" in result.stdout
    assert not (project / "out").exists()
    assert_failed(train(project, "rollout.sample=2"), "did you mean rollout.samples")


@pytest.mark.parametrize(
    "victim",
    [pytest.param("ctrl-c", marks=pytest.mark.all), "controller", pytest.param("engine", marks=pytest.mark.all)],
)
def test_however_a_run_ends_it_leaves_no_process(project, victim):
    arguments = [*PITSTOP, "train", "run.toml", "steps=100000", "cluster.restarts=0"]
    if victim != "engine":
        arguments += ["reward.functions=rewards.py:hangs", "reward.concurrency=1"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with psutil.Popen(
        arguments, cwd=project, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **options
    ) as run:
        try:
            line = next(line for line in run.stdout if line.startswith("step " if victim == "engine" else "hanging"))
            workers = run.children(recursive=True)
            assert victim == "engine" or psutil.Process(int(line.split()[1])) in workers
            if victim == "ctrl-c":
                os.killpg(run.pid, signal.SIGINT)
            elif victim == "controller":
                run.kill()
                psutil.wait_procs(workers, timeout=10)
                assert not any(map(is_alive, workers))
            else:
                next(w for w in workers if w.cmdline()[:4] == [sys.executable, "-P", "-m", ENGINE]).kill()
            _, errors = run.communicate(timeout=60)
        finally:
            if run.poll() is None:
                run.kill()
    assert len(workers) >= 4 and not any(map(is_alive, workers)) and run.returncode != 0
    expected = {"ctrl-c": "interrupted\n", "controller": "", "engine": "error: engine-0 was killed by SIGKILL"}
    assert expected[victim] in errors and "pitstop/" not in errors.replace(str(project), "")
