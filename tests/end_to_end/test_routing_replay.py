"""A real run with routing replay: several turns, a stop string, and refits while episodes are under way."""

import json

import pytest

from tests.end_to_end import test_images
from tests.engines.test_in_flight import ON_GPU
from tests.engines.test_routing import WIDER
from tests.support.models import save_model
from tests.support.runs import rows, train, write_project

pytestmark = pytest.mark.slow
GAME = """
async def play(task, session):
    for _ in range(3):
        await session.reply(stop=list("aeiouAEIOU"))
        session.add("user", "Again")
"""


def test_a_run_replays_through_turns_stop_strings_and_refits(tmp_path, model_folder):
    """In float32, experts that were a token or a layer out of place would fail the logprob check."""
    project = write_project(tmp_path, model_folder("glm4_moe"))
    (project / "game.py").write_text(GAME)
    settings = ["device=cpu", "steps=3", "trainer.routing_replay=true", "rollout.samples=4", "rollout.prompts=2"]
    result = train(project, *settings, "environment.function=game.py:play", "algorithm.max_staleness=1")
    assert result.returncode == 0, result.stderr
    assert "the policy takes the engine's experts: 4 bytes a token" in result.stdout + result.stderr
    assert [row["logprob_gap/max"] < 1e-3 for row in rows(project, "metrics")] == [True] * 3


@pytest.mark.all
def test_an_agent_that_shows_images_replays_with_top_p_and_a_value_model(tmp_path, model_folder):
    (tmp_path / "run.toml").write_text(test_images.CONFIG.format(model=model_folder("qwen3_5_moe")))
    (tmp_path / "seeing.py").write_text(test_images.CODE)
    test_images.write_tasks(tmp_path / "train.parquet", 0)
    settings = ["environment.agent=seeing.py:agent", "rollout.samples=2", "rollout.top_p=0.9", "algorithm.name=ppo"]
    result = train(tmp_path, *test_images.RL, *settings, "data.eval=''", "steps=2", "trainer.routing_replay=true")
    assert result.returncode == 0, result.stderr
    for row in rows(tmp_path, "metrics"):
        assert (row["episode/turns"], row["episode/failed"]) == (2, 0) and row["logprob_gap/max"] < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize(("trainer", "engine"), [("fsdp", "vllm"), ("megatron", "builtin")])
def test_a_compiled_trainer_replays_a_colocated_engine(trainer, engine, tmp_path):
    project = write_project(tmp_path, save_model(tmp_path / "model", "qwen3_moe", **WIDER))
    args = ON_GPU[engine] | ({"enforce_eager": True} if engine == "vllm" else {"cache_mb": 256})
    settings = [f"engine.args.{key}={json.dumps(value)}" for key, value in args.items()]
    settings += [f"trainer.backend={trainer}", f"engine.backend={engine}", "cluster.colocate=true", "trainer.lr=1e-4"]
    result = train(project, *settings, "steps=3", "trainer.compile=true", "trainer.routing_replay=true")
    assert result.returncode == 0, result.stderr
    print(gaps := [row["logprob_gap/mean"] for row in rows(project, "metrics")])
    assert max(gaps) < 0.03
