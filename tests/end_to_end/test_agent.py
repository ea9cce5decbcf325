"""Trains and evaluates a plain agent on the `openai` client, with top-p and a stop string, through the command."""

import json

import pytest

from tests.support.runs import rows, train

pytestmark = [pytest.mark.slow, pytest.mark.all]

AGENT = """
from openai import OpenAI

def run(task, base_url, api_key, model):
    messages, letters = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": task.prompt}], 0
    with OpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(2):
            reply = client.chat.completions.create(model=model, messages=messages, temperature=0.1, stop="e")
            messages += [reply.choices[0].message, {"role": "user", "content": "Again."}]
            letters += sum(map(str.isalpha, reply.choices[0].message.content or ""))
    return letters
"""
CONFIG = """
model = "{model}"
out = "out"
steps = 2
data = {{ train = "tasks.jsonl", eval = "tasks.jsonl" }}
rollout = {{ prompts = 2, samples = 3, max_tokens = 12, top_p = 0.9, workers = 2 }}
environment = {{ agent = "agent.py:run" }}
"""


def test_an_agent_trains_and_is_evaluated_and_the_log_tells_once_of_its_temperature(tmp_path, model_folder):
    (tmp_path / "agent.py").write_text(AGENT)
    (tmp_path / "run.toml").write_text(CONFIG.format(model=model_folder()))
    (tmp_path / "tasks.jsonl").write_text("\n".join(json.dumps({"prompt": prompt}) for prompt in ("One.", "Two.")))
    result = train(tmp_path)
    assert result.returncode == 0, result.stderr
    print(result.stdout, result.stderr)
    assert (result.stdout + result.stderr).count("the agent asks for temperature = 0.1") == 1
    assert [row["logprob_gap/max"] < 1e-3 for row in rows(tmp_path, "metrics")] == [True, True]
    assert {row["episode/turns"] for row in rows(tmp_path, "eval")} == {2}
    assert {len(row["transcript"]) for row in rows(tmp_path, "rollouts")} == {3}
