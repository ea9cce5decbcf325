"""Trains with a real MCP server over stdio and a class of tools, through the command."""

import shlex
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.episodes import template
from tests.support.runs import rows, train

pytestmark = pytest.mark.slow

CONFIG = """
model = "model"
out = "out"
steps = 2
data = {{ train = "tasks.jsonl" }}
rollout = {{ prompts = 1, samples = 2, max_tokens = 8 }}
environment = {{ function = "game.py:play", tools = ["game.py:Notes"], mcp = "{python} server.py" }}
"""
GAME = '''
from pitstop.tasks import Reply, ToolCall

class Notes:
    kept = []

    def reset(self, hint):
        return hint

    def note(self, text: str) -> int:
        self.kept.append(text)
        return len(self.kept)

    def get_reward(self):
        return sum(map(ord, "".join(self.kept))) % 101

async def play(task, session):
    """A random model writes no calls, so this makes them from its replies."""
    for _ in range(2):
        text = (await session.reply()).text
        await session.call_tools(Reply("", tool_calls=[ToolCall("count", {"by": 3}), ToolCall("note", {"text": text})]))
'''


def test_a_run_trains_with_tools_whose_state_is_each_episodes_own(tmp_path, model_folder):
    shutil.copytree(model_folder(), tmp_path / "model")
    (tmp_path / "model/chat_template.jinja").write_text(template())
    shutil.copy(Path(__file__).parents[1] / "support/mcp_server.py", tmp_path / "server.py")
    (tmp_path / "run.toml").write_text(CONFIG.format(python=shlex.quote(sys.executable)))
    (tmp_path / "game.py").write_text(GAME)
    (tmp_path / "tasks.jsonl").write_text('{"question": "Go.", "hint": " Now."}')

    result = train(tmp_path, "device=cpu")
    assert result.returncode == 0, result.stderr
    assert "Notes.get_reward" in result.stdout and "tools:note,count,look,misbehave" in result.stdout
    samples = rows(tmp_path, "rollouts")
    results = [[each["content"] for each in row["transcript"] if each["role"] == "tool"] for row in samples]
    assert results == [["3", "1", "6", "2"]] * 4 and {row["observation"] for row in samples} == {" Now."}
    assert all(row["logprob_gap/max"] < 1e-3 and row["grad_norm"] > 0 for row in rows(tmp_path, "metrics"))
