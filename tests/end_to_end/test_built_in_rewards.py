"""Trains against a reward model and a judge, and asks a judge on a real server."""

import os
import re

import pytest
import torch

from pitstop.controller.preflight.memory.reward_models import RewardMemory
from pitstop.engines.common.memory import OUTSIDE_TORCH
from pitstop.errors import RewardError
from pitstop.tasks.rewards.model import RewardModel, RewardModelInfo
from tests.end_to_end.test_verify import plain_server
from tests.support.cluster import config_for
from tests.support.judge import judge_server
from tests.support.models import save_reward_model
from tests.support.runs import rows, train, write_project
from tests.tasks.rewards.test_model import PROMPT, alone, batched, near, said
from tests.tasks.rewards.test_rewards import totals

pytestmark = pytest.mark.slow
KEY = "sk-this-must-stay-secret"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_run_learns_what_its_reward_model_pays_for(device, tmp_path, model_folder):
    project, scorer = write_project(tmp_path, model_folder()), save_reward_model(tmp_path / "scorer")
    result = train(project, f"device={device}", "reward.functions=./scorer", "cluster.gpu_memory_gib=14")
    assert result.returncode == 0, result.stderr
    assert f"{scorer}, float32 on {device}" in result.stdout
    assert bool(re.search(r"reward model \d\.\d", result.stdout)) == (device == "cuda")
    metrics = rows(project, "metrics")
    assert metrics[-1]["rewards/scorer"] > metrics[0]["rewards/scorer"] + 0.2
    samples = [row for row in rows(project, "rollouts") if row["task_id"] == 0]

    def encode(tokenizer, reply):
        return tokenizer.apply_chat_template([{"role": "user", "content": samples[0]["prompt"]}, *said(reply)])

    assert [row["reward"] for row in samples] == near(alone(scorer, encode, [r["completion"] for r in samples]), 1e-3)


@pytest.mark.all
def test_a_run_with_a_judge_keeps_its_key_out_of_every_file(tmp_path, model_folder):
    project = write_project(tmp_path, model_folder())
    with judge_server() as server:
        settings = ["reward.functions=judge", f"judge.url={server.url}", "judge.key_variable=MY_KEY", "steps=2"]
        result = train(project, "device=cpu", *settings, env=os.environ | {"MY_KEY": KEY})
    assert result.returncode == 0, result.stderr
    assert f"Bearer {KEY}" in server.headers[-1].values() and 0 < rows(project, "metrics")[0]["rewards/judge"] < 1
    files = [path.read_bytes() for path in project.rglob("*") if path.is_file()]
    assert KEY not in result.stdout + result.stderr and not any(KEY.encode() in file for file in files)


@pytest.mark.all
def test_a_real_server_holds_even_a_random_model_to_a_verdict(model_folder):
    with plain_server("vllm", model_folder()) as url:
        judge = {"url": f"{url}/v1", "args": {"temperature": 1}}
        found = totals(["judge"], ["seven", "</reply><end>"], sections={"judge": judge}, retries=8, timeout_s=200)
        assert set(found) <= {score / 10 for score in range(11)}
        for wrong, cause in [
            ({"model": "other"}, "serves only"),
            ({"url": url}, "usually ends in /v1"),
            ({"args": {"max_tokens": 2}}, "ran out of tokens"),
        ]:
            with pytest.raises(RewardError, match=cause):
                totals(["judge"], sections={"judge": judge | wrong}, retries=0)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_on_a_gpu_scores_are_the_same_and_memory_stays_within_the_plan(dtype, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "head_dim": 128}
    folder = save_reward_model(tmp_path, "qwen3", initializer_range=0.02, **sizes)
    found = batched(folder, gpus=1, device="cuda", dtype=dtype)
    assert found == near(alone(folder), 1e-3 if dtype == "float32" else 0.05)

    info = RewardModelInfo.of(folder, config_for("unused", reward_model={"device": "cuda", "dtype": dtype}), gpus=1)
    replies = ["x" * length for length in range(2000, 0, -25)]
    before = torch.cuda.memory_reserved()
    torch.cuda.reset_peak_memory_stats()
    RewardModel(info)([PROMPT] * len(replies), list(map(said, replies)), print)
    taken, planned = torch.cuda.max_memory_reserved() - before, RewardMemory.of([info], 2048).nbytes - OUTSIDE_TORCH
    print(f"{dtype}: {taken >> 20} MiB taken, {planned >> 20} MiB planned")
    assert planned / 20 < taken <= planned
