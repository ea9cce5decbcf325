"""A real run with routing replay: several turns, a stop string, and refits while episodes are under way."""

import pytest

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
