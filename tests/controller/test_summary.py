"""What `check` says of the tasks."""

import json

import pytest

from pitstop.config.load import load_config
from pitstop.controller.preflight.plan import make_plan
from pitstop.controller.preflight.summary import shown
from pitstop.errors import InputError
from tests.support.cluster import ROOT


@pytest.fixture
def summary(model_folder, tmp_path):
    def summary(row, *overrides, rewards=()):
        (tmp_path / "a.jsonl").write_text(json.dumps(row))
        settings = [f"model={model_folder()}", "device=cpu", f"data.train={tmp_path}/a.jsonl", "data.eval="]
        config = load_config(ROOT / "examples/quickstart.toml", [*settings, "reward.functions=exact", *overrides])
        return make_plan(config, rewards=rewards).summary

    return summary


def test_the_plan_shows_a_prompt_and_the_columns_that_nothing_uses(summary):
    row = {"system": "S", "a": "2", "b": "3", "reward_model": {"ground_truth": "5"}, "Max Words": 1, "id": 7, "x": None}
    lines = summary(row, "data.prompt_template={a}+{b}", rewards=[lambda completion, max_words: 0.0])
    assert (lines["prompt"], lines["unused"]) == ("<start>s:S<end><start>u:2+3<end><start>a:", "id")


def test_the_plan_does_not_claim_to_set_variables_in_a_server_that_already_runs(summary, monkeypatch):
    monkeypatch.setenv("PITSTOP_TOKEN", "of-the-server")
    lines = summary({"prompt": "a", "answer": "1"}, "engine.urls=http://127.0.0.1:1", "engine.env.A=1")
    assert lines["engine"].endswith("; cannot set A in a server that already runs")


def test_the_plan_lists_stops_and_says_if_the_engine_generates_past_them(summary, monkeypatch):
    row, stops = {"prompt": "a", "answer": "1"}, ['rollout.stop=["\\nSee:"]', 'rollout.stop_tokens=[7, "<pad>"]']
    assert "stop" not in summary(row)
    assert summary(row, *stops)["stop"] == '"\\nSee:", token 7, token "<pad>"'
    monkeypatch.delattr("pitstop.engines.serving.client.ServingClient.stops_at_strings")
    assert "the engine generates past stop strings" in summary(row, *stops)["stop"]


def test_the_plan_names_a_replaced_loss_and_the_pass_that_a_kl_in_the_reward_costs(summary):
    settings = ["algorithm.loss=sapo", "algorithm.kl=0.1", "algorithm.kl_in=reward"]
    steps = summary({"prompt": "a", "answer": "1"}, *settings)["steps"]
    assert "of grpo (loss sapo), each" in steps and steps.endswith("one more forward pass for the KL in the reward")


def test_a_system_column_that_the_prompts_own_turn_displaces_is_named(summary):
    chat = [{"role": "system", "content": "Own"}, {"role": "user", "content": "a"}]
    assert summary({"prompt": chat, "system": "Other", "answer": "1"})["unused"] == "system"


def test_a_context_beside_a_prompt_is_refused_unless_a_reward_may_read_it(summary):
    row = {"prompt": "Who?", "context": "Ann did.", "answer": "Ann"}
    with pytest.raises(InputError, match=r"part of each task in 'context'"):
        summary(row)
    assert "unused" not in summary(row, rewards=[lambda completion, context: 0.0])
    assert summary(row, rewards=[lambda completion, **kwargs: 0.0])["unused"].startswith("context (unless read by")


@pytest.mark.parametrize(
    ("column", "reward", "prompt"),
    [
        ({"Context": "Ann did."}, lambda completion, context: 0.0, "Who?"),
        ({"input": "1 2"}, lambda completions, input, **kwargs: [0.0], "Who?"),
        ({"expected": "plot.png"}, lambda completion, expected: 0.0, "Who?"),
        ({"context": "Ann did."}, lambda completion, **kwargs: 0.0, "Ann did. Who?"),
        ({"Body": "Ann did."}, lambda completion, body: 0.0, "Ann did. Who?"),
    ],
)
def test_a_column_that_a_reward_names_is_left_to_it_unless_the_task_needs_it(summary, column, reward, prompt):
    lines = summary({"question": "Who?", "answer": "Ann"} | column, rewards=[reward])
    assert " ".join(lines["prompt"].split()).endswith(f"<start>u:{prompt}<end><start>a:")


def test_a_shown_prompt_cannot_drive_or_flood_the_terminal():
    assert shown("\x1b[2J\\frac\nb") == "\\x1b[2J\\frac\n          b"
    assert "[8,000 characters are not shown here]" in shown("a" * 10_000)


def test_an_engine_that_shares_its_gpu_is_shown_with_its_memory(summary, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    row = {"prompt": "a", "answer": "1"}
    lines = summary(row, "device=cuda", "refit.transport=shm", "cluster.gpu_memory_gib=40")
    assert lines["memory"].startswith("GPU 0: peak ") and " of 40.0 GiB\n" in lines["memory"]
    assert "engine's KV cache" in lines["memory"] and "packed, each prompt once" in lines["passes"]
    assert "memory" not in summary(row)
