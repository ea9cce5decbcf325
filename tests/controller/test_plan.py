"""What is refused before any process starts."""

import shutil
import sys
from pathlib import Path

import pytest

from pitstop.config.load import load_config
from pitstop.controller.preflight.plan import make_plan
from pitstop.engines.builtin.adapter import Builtin
from pitstop.errors import PitstopError
from pitstop.models.huggingface import inspect_model
from pitstop.run_folder import RunFolder
from tests.support.cluster import PYTHONS, ROOT
from tests.support.models import FAMILIES, byte_tokenizer, save_model


@pytest.fixture
def plan(model_folder):
    base = [f"model={model_folder()}", "device=cpu"]
    return lambda *overrides: make_plan(load_config(ROOT / "examples/quickstart.toml", [*base, *overrides]))


def test_the_plan_counts_distinct_prompts_and_says_what_auto_chose(plan, tmp_path):
    (tmp_path / "tasks.jsonl").write_text('{"prompt": "a", "answer": 1}\n' * 5 + '{"prompt": "bb", "answer": 1}\n')
    summary = plan(f"data.train={tmp_path}/tasks.jsonl").summary
    assert summary["tasks"].startswith("6, with 2 distinct prompts") and summary["refit"] == "shm (chosen by auto)"


def test_another_models_tokenizer_renders_the_prompts_and_is_saved_with_the_model(plan, model_folder, tmp_path):
    other, saved = byte_tokenizer(), tmp_path / "saved"
    other.chat_template = other.chat_template.replace("<start>", "<start>other ")
    other.save_pretrained(tmp_path / "other")
    made = plan(f"tokenizer={tmp_path / 'other'}")
    assert "<start>other " in made.summary["prompt"]
    shutil.copytree(model_folder(), saved)
    RunFolder(made.config, made.model.tokenizer).complete(saved)
    assert inspect_model(str(saved)).tokenizer.chat_template == other.chat_template

    file = tmp_path / "other/tokenizer.json"
    file.write_text(file.read_text().replace('"a":', '"ab":'))
    with pytest.raises(PitstopError, match="is not the model's: 1 tokens differ, such as 'a'"):
        plan(f"tokenizer={tmp_path / 'other'}")


def test_a_reply_may_share_the_models_whole_context_with_its_prompt_if_the_config_says_so(plan):
    assert plan("rollout.max_tokens=2048", "environment.max_tokens=2048").context == 2048


def test_the_plan_says_what_running_requests_do_and_refuses_an_engine_that_cannot_keep_their_cache(plan, monkeypatch):
    assert "requests keep their KV cache" in plan("refit.in_flight=keep", "algorithm.max_staleness=1").summary["refit"]
    monkeypatch.setattr(Builtin, "commit_keeping", None)
    with pytest.raises(PitstopError, match="has no `commit_keeping`"):
        plan("refit.in_flight=keep", "engine.backend=tests.support.crashing:Crashing")


def test_a_teacher_is_refused_in_a_dtype_that_its_engine_lacks(plan, model_folder):
    teacher = f"model={model_folder('qwen3_next')}", "backend=vllm", f"python={PYTHONS['vllm']}"
    with pytest.raises(PitstopError, match=r"the teacher: vllm cannot run .* in float32; .* or teacher\.backend"):
        plan("algorithm.name=distill", *(f"teacher.{each}" for each in teacher))


def test_routing_replay_is_refused_where_the_engines_experts_would_not_reach_the_routers(plan, tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "phimoe", {"num_local_experts": 4})
    moe, other = (f"model={save_model(tmp_path / family, family)}" for family in ("qwen3_moe", "phimoe"))
    assert "4 bytes a token" in plan(moe, "trainer.routing_replay=true").summary["routing"]
    for settings, message in [
        ([], "has no experts"),
        ([other], "the routers of phimoe"),
        ([moe, "engine.backend=megatron", f"engine.python={PYTHONS['megatron']}"], "megatron does not return them"),
        ([moe, "engine.backend=vllm", f"engine.python={PYTHONS['vllm']}", "refit.in_flight=keep"], "would go stale"),
    ]:
        with pytest.raises(PitstopError, match=message):
            plan(*settings, "trainer.routing_replay=true")


def test_top_p_gets_a_bound_and_is_refused_with_a_backend_that_would_not_renormalise(plan, monkeypatch):
    assert plan("rollout.top_p=0.8").summary["sampling"].startswith("top-p 0.8 and top-k 512 (rollout.top_k, by")
    monkeypatch.delattr("pitstop.trainers.fsdp.adapter.Fsdp.uses_sampling_masks")
    with pytest.raises(PitstopError, match=r"with rollout\.top_k, .* the trainer fsdp does not"):
        plan("rollout.top_k=20")
    monkeypatch.delattr("pitstop.engines.serving.client.ServingClient.returns_sampling_masks")
    with pytest.raises(PitstopError, match=r"with rollout\.top_p, .* the engine builtin does not return that set"):
        plan("rollout.top_p=0.8")
    assert (
        "sampling"
        not in plan("eval.top_p=0.8", "eval.temperature=1", f"data.eval={ROOT}/examples/addition/eval.jsonl").summary
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.train=/no/tasks.jsonl"], "cannot read the tasks in /no/tasks.jsonl"),
        (["model=/no/model"], "the model folder /no/model does not exist"),
        (["model=nobody/nothing"], "the model nobody/nothing is not a folder here, and the hub did not give it"),
        (["engine.backend=sglnag"], "unknown engine 'sglnag'; choose from builtin, megatron, sglang"),
        (["trainer.backend=no_such:Trainer"], "cannot load the trainer no_such:Trainer"),
        (["engine.backend=sglang", "engine.python=/no/python"], "engine.python = /no/python cannot be run"),
        (["engine.tp=2"], "no tensor parallelism"),
        (["engine.args.speed=11"], "unknown key engine.args.speed"),
        (["refit.transport=cuda_ipc"], "needs the weights on a GPU; use shm"),
        (["refit.transport=disk", "refit.mode=streamed"], "cannot stream"),
        (["refit.delta=on", "refit.mode=streamed"], "the streamed mode takes none"),
        (["rollout.samples=1"], "grpo compares the samples of a prompt"),
        (["algorithm.mini_batches=5"], "more than the 4 rollout.prompts"),
        (["algorithm.overlong_tokens=17"], "more than rollout.max_tokens"),
        (["algorithm.gae_lambda=0.5"], "algorithm.gae_lambda has no effect with grpo"),
        (["algorithm.name=ppo", "algorithm.advantage=a.py:b"], "algorithm.advantage has no effect with ppo"),
        (["algorithm.loss=/no/own.py:loss"], "the loss file /no/own.py does not exist"),
        (["reward.functions=[]"], "grpo learns from rewards"),
        (["algorithm.max_staleness=1", "cluster.colocate=true"], "cannot generate ahead"),
        (["algorithm.name=distill"], "distill needs teacher.model"),
        (["teacher.model=m"], "grpo has no teacher"),
        (["algorithm.name=distill", "teacher.model=/no/teacher"], "the model folder /no/teacher does not exist"),
        (["algorithm.name=distill", "teacher.model=m", "rollout.temperature=0.7"], "needs rollout.temperature = 1"),
        (["out=/dev/null/run"], "/dev/null is a file"),
        (["rollout.max_tokens=2040"], "80 prompts are too long: .*train.jsonl, line 1"),
        (["engine.urls=http://127.0.0.1:1"], "PITSTOP_TOKEN"),
        (["engine.urls=127.0.0.1:1"], "write it as http://host:port"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(plan, overrides, message, monkeypatch):
    monkeypatch.delenv("PITSTOP_TOKEN", raising=False)
    with pytest.raises(PitstopError, match=message):
        plan(*overrides)


@pytest.mark.parametrize(
    ("override", "message"), [("engine.tp=3", "does not divide 4 heads"), ("engine.args.port=1", "cannot set --port")]
)
def test_sglangs_own_limits_are_checked(plan, override, message, monkeypatch):
    monkeypatch.setenv("PITSTOP_TOKEN", "key")
    with pytest.raises(PitstopError, match=message):
        plan("engine.backend=sglang", "engine.urls=http://127.0.0.1:1", override)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [("model.safetensors", "version https://git-lfs", "Git LFS"), ("generation_config.json", "{", "bad generation")],
)
def test_a_damaged_model_folder_is_refused(plan, model_folder, tmp_path, file, content, message):
    (shutil.copytree(Path(model_folder()), tmp_path / "model") / file).write_text(content)
    with pytest.raises(PitstopError, match=message):
        plan(f"model={tmp_path}/model")


def test_nccl_is_refused_where_an_engine_shares_the_trainers_gpu(plan, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    with pytest.raises(PitstopError, match=r"cannot join two processes on one GPU.* use cuda_ipc"):
        plan("device=cuda", "refit.transport=collective")


def test_a_plugin_that_nixl_lacks_is_refused_only_where_nixl_would_use_it(plan):
    with pytest.raises(PitstopError, match=r"the trainer cannot use refit.nixl_plugin = efa: NIXL has no plugin"):
        plan("device=cpu", "refit.transport=nixl", "refit.nixl_plugin=efa")
    assert plan("device=cpu", "refit.nixl_plugin=efa").config.refit.transport == "shm"


def test_an_interpreter_without_the_engine_is_named(plan):
    with pytest.raises(PitstopError, match=f"{sys.executable} lacks sglang.*set engine.python"):
        plan("engine.backend=sglang")


def test_a_teacher_must_read_the_students_tokens_and_have_room_for_them(plan, tmp_path):
    teacher = save_model(tmp_path, max_position_embeddings=64)
    distill = ["algorithm.name=distill", f"teacher.model={teacher}"]
    assert plan(*distill).summary["teacher"].endswith("on builtin, 1 replica, tp 1")
    with pytest.raises(PitstopError, match=r"leave no room .* 64 tokens"):
        plan(*distill, "rollout.max_tokens=60")
    with pytest.raises(PitstopError, match=r"the teacher: .* use teacher.replicas"):
        plan(*distill, "teacher.tp=2")
    tokenizer = tmp_path / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace("<pad>", "<gap>"))
    with pytest.raises(PitstopError, match="another tokenizer: 1 of the student's tokens differ, such as '<pad>'"):
        plan(*distill)
