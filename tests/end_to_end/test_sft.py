"""`pitstop train` with `algorithm.name = "sft"`, on real trainers."""

import asyncio
import json
import os
import re
import signal
import subprocess

import pytest
import torch

import pitstop
from tests.support.cluster import MEGATRON_PYTHON
from tests.support.demonstrations import LAYOUTS, trl_trainer, write_project, write_rows
from tests.support.live import Live
from tests.support.models import EOS, load
from tests.support.runs import PITSTOP, rows, train
from tests.support.warm import WARM

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::FutureWarning")]
MEGATRON = f"trainer.backend=megatron trainer.python={MEGATRON_PYTHON}"


@pytest.fixture
def project(tmp_path, model_folder):
    return write_project(tmp_path, model_folder())


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param("trainer.ranks=2", id="fsdp"),
        pytest.param(f"{MEGATRON} trainer.tp=2", id="megatron", marks=pytest.mark.all),
    ],
)
def test_a_run_takes_trls_steps_and_saves_a_model_that_ends_its_turn(project, settings):
    for name in ("config.json", "generation_config.json"):  # as in a base model, whose template ends a turn otherwise
        path = project / "model" / name
        path.write_text(json.dumps(json.loads(path.read_text()) | {"eos_token_id": 256}))
    write_rows(project / "other.jsonl", LAYOUTS["text"])
    sets = ["data.eval.same=rows.jsonl", "data.eval.other=other.jsonl", "eval.every=2", "eval.keep_best=sets/same/loss"]
    result = train(project, "epochs=3", *sets, *settings.split())
    assert result.returncode == 0, result.stderr
    assert [path.name for path in (project / "out/logs").iterdir() if not path.name.startswith("trainer")] == []

    theirs = trl_trainer(project, max_steps=3, learning_rate=3e-3, lr_scheduler_type="constant", logging_steps=1)
    theirs.train()
    metrics, evaluations = rows(project, "metrics"), rows(project, "eval")
    for ours, logged in zip(metrics, theirs.state.log_history[:3], strict=True):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((logged["loss"], logged["grad_norm"]), rel=1e-3)
    trained, best = (load(project / "out" / name).state_dict() for name in ("model", "best"))
    torch.testing.assert_close(trained, theirs.model.state_dict(), atol=3e-4, rtol=0)  # a tenth of one update
    torch.testing.assert_close(best, trained, atol=0, rtol=0)

    assert [row["step"] for row in evaluations] == [0, 2, 3] and [row["epoch"] for row in metrics] == [1, 2, 3]
    assert [row["sets/same/loss"] for row in evaluations[:2]] == pytest.approx([row["loss"] for row in metrics[::2]])
    assert evaluations[0]["tokens"] == metrics[0]["tokens"] + evaluations[0]["sets/other/tokens"]
    assert not [key for key in metrics[0] if re.search("reward|refit|episode|replica|generat", key)]
    for folder in ("model", "best", "checkpoints/step-000003/model"):
        assert json.loads((project / "out" / folder / "generation_config.json").read_text())["eos_token_id"] == [
            256,
            EOS,
        ]


def test_a_run_outlives_its_trainer_and_a_signal_and_ends_as_an_undisturbed_one_does(project):
    settings = ["reward.functions=[]", "rollout.prompts=3", "trainer.lr=1e-3", "trainer.lora_rank=4"]
    with Live(project, *settings, "steps=100000", "checkpoint_every=3", gate=0) as run:
        run.until_said("step      5/")
        run.worker("trainer-0").kill()
        run.until_said("resuming from the checkpoint")
        shown = run.said.count("/100000")
        run.until_said("/100000", times=shown + 2)
        run.process.send_signal(signal.SIGTERM)
        run.finish(128 + signal.SIGTERM)
    steps = int(re.search(r"step (\d+) is saved", run.said)[1]) + 2
    for out in ("out", "calm"):
        result = train(project, *settings, f"steps={steps}", f"out={out}")
        assert result.returncode == 0, result.stderr
    calm = [json.loads(line) for line in (project / "calm/metrics.jsonl").read_text().splitlines()]
    assert [(row["step"], row["loss"]) for row in rows(project, "metrics")] == [
        (row["step"], row["loss"]) for row in calm
    ]
    assert calm[-1]["loss"] < calm[0]["loss"]
    torch.testing.assert_close(*(load(project / out / "model").state_dict() for out in ("out", "calm")), atol=0, rtol=0)


@pytest.mark.all
def test_it_is_rehearsed(project):
    command = [*PITSTOP, "rehearse", "run.toml", "data.eval=rows.jsonl", "eval.keep_best=loss"]
    result = subprocess.run(command, cwd=project, env=os.environ | WARM, capture_output=True, text=True)
    assert result.returncode == 0 and "the rehearsal passed" in result.stdout, result.stderr
    assert "transport" not in result.stdout


@pytest.mark.all
def test_a_loop_of_ones_own_can_weigh_its_rows(project):
    async def loop():
        async with pitstop.start(project / "run.toml") as run:
            [[first], [second]] = await run.rollout(run.tasks[:2])
            await run.forward_backward([first, second], [2.0, 0.0])
            weighted = await run.optim_step(lr=0)
            await run.forward_backward([first], [1.0])
            share = first.sampled_count / (first.sampled_count + second.sampled_count)
            assert weighted == pytest.approx(2 * share * await run.optim_step(lr=0), rel=1e-4)
            assert await run.refit() == 1

    asyncio.run(loop())
