import asyncio
import json
import signal
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.torch import save_file

from benchmarks.workloads import model_config
from pitstop.algorithms.registry import algorithm_of, check_algorithm
from pitstop.cli.rehearse import rehearse
from pitstop.config.load import config_from_dict, load_config
from pitstop.controller.preflight.plan import make_plan
from pitstop.controller.rehearsal.failure_file import Evidence, write_failure_file
from pitstop.controller.rehearsal.redaction import Redactor
from pitstop.controller.rehearsal.settings import differences, rehearsal_config, ways_of
from pitstop.controller.rehearsal.transport_speed import link_of
from pitstop.errors import PitstopError, TerminatedError, WorkerError
from pitstop.launch.placement import place
from pitstop.models.random_model import write_random_model
from pitstop.protocols import Node
from pitstop.tasks.task import Task
from tests.support.models import byte_tokenizer
from tests.support.runs import write_project

ROW = "Patient Ada Quill's dose\nis 40 mg of naïvecillin"


def config_of(*overrides):
    return config_from_dict({"model": "real", "data.train": "tasks.jsonl"}, overrides)


def rehearsed(*overrides):
    return rehearsal_config(config_of(*overrides), Path("/scratch"), None)


def test_a_huge_step_becomes_a_small_one_that_is_still_valid():
    huge = ["rollout.prompts=4096", "rollout.samples=64", "rollout.max_tokens=32000", "algorithm.name=dapo"]
    config = rehearsed(*huge, "algorithm.mini_batches=64", "algorithm.overlong_tokens=8000", "trainer.warmup_steps=99")
    check_algorithm(config)
    assert (config.steps, config.rollout.prompts, config.rollout.samples, config.rollout.max_tokens) == (3, 4, 8, 32)
    assert algorithm_of(config).overlong_share == 0.25 and config.trainer.warmup_steps == 0


def test_replies_that_never_end_still_give_a_gradient():
    settings = rehearsed("algorithm.mask_truncated=true", "algorithm.truncated_reward=0").algorithm
    assert not settings.mask_truncated and settings.truncated_reward is None


def test_the_layout_stays_and_every_rank_and_replica_gets_work():
    layout = ["trainer.ranks=96", "trainer.tp=2", "trainer.pp=3", "engine.tp=4", "rollout.prompts=512"]
    config = rehearsed(*layout)
    assert (config.trainer.ranks, config.engine.tp, ways_of(config)) == (96, 4, 12)
    assert config.rollout.prompts * config.rollout.samples >= 96
    assert rehearsed(*layout, "engine.replicas=20").rollout.prompts == 20


def test_the_tie_breaker_is_added_to_the_users_rewards_unless_a_teacher_gives_the_signal():
    reward = rehearsed("reward.functions=math,length", "reward.weights=[2.0, 0.5]").reward
    assert reward.functions[:2] == ["math", "length"] and reward.weights == [2.0, 0.5, 1.0]
    assert rehearsed("algorithm.name=distill", "teacher.model=large").reward.functions == []


def test_a_teachers_running_servers_are_replaced_and_the_user_is_told():
    real = config_of("algorithm.name=distill", "teacher.model=large", "teacher.urls=http://127.0.0.1:1")
    config = rehearsal_config(real, Path("/scratch"), None)
    assert (config.teacher.urls, config.teacher.model) == ([], "/scratch/teacher")
    assert any("teacher.urls are left alone" in line for line in differences(real, config))


def test_what_the_memory_plan_chose_for_the_real_size_is_what_gets_rehearsed(tmp_path):
    real = tmp_path / "real"
    model_config("Qwen3-1.7B").save_pretrained(real)
    byte_tokenizer().save_pretrained(real)
    save_file({}, real / "model.safetensors")
    overrides = ["rollout.prompts=32", "rollout.max_tokens=1024", "trainer.micro_batch_tokens=4096"]
    asked = load_config(write_project(tmp_path, real) / "run.toml", [*overrides, "cluster.gpu_memory_gib=48"])
    with closing(make_plan(asked, gpus=1)) as plan:
        config = rehearsal_config(plan.config, tmp_path / "scratch", None)
    write_random_model(str(real), Path(config.model), 1, config.dtype, 0)
    with closing(make_plan(config, gpus=1)) as plan:
        assert plan.config.cluster.colocate and plan.config.trainer.compile and plan.config.dtype == "bfloat16"
    with closing(make_plan(asked.model_copy(update={"model": config.model}), gpus=1)) as plan:
        assert not plan.config.cluster.colocate  # which is what a tiny model would get by itself


def test_a_timeout_that_the_user_gave_is_kept():
    config = rehearsed("engine.timeout_s=3000")
    assert (config.engine.timeout_s, config.trainer.timeout_s) == (3000, 600)


@pytest.mark.parametrize(
    ("overrides", "between"),
    [
        (["trainer.ranks=2"], "from GPU 0 of one to GPU 2 of one"),
        (["trainer.ranks=2", "engine.replicas=2", "engine.tp=2"], "from GPU 0 of one to GPU 1 of two"),
        (["trainer.ranks=2", "engine.tp=2", "cluster.colocate=true"], "from GPU 0 of one to GPU 1 of one"),
        (["cluster.colocate=true"], "within GPU 0 of one"),
    ],
)
def test_transports_are_timed_over_the_longest_link_of_the_layout(overrides, between):
    config = config_of("device=cuda", *overrides)
    placement = place(config, [Node("one", 8, 4), Node("two", 8, 4)])
    assert link_of(SimpleNamespace(config=config, placement=placement)).endswith(between)


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("refused s3cr3t-of-the-shell", "s3cr3t"),
        ("a line that was cut at s3cr3t-of-th", "s3cr3t"),
        ("cannot open swordfish", "swordfish"),
        ("{'PIN': '739'}", "739"),
        ("non-default args: {'served': 'Engine/Argument'}", "Argument"),
        ("it was started with opensesame", "opensesame"),
        ("Authorization: Bearer eyJhbGciOi.J9", "eyJhb"),
        ("ServerArgs(api_key='someone-elses', tp_size=2)", "someone"),
        ("cannot reach https://ada:pw@proxy.example/x", "ada"),
        ("cannot reach https://store.example/x?sig=signed", "signed"),
        ("the run's own is 0123456789abcdef0123456789abcdef", "0123"),
        ("hf_" + "aB3" * 11, "aB3"),
        ("input_ids=[101, 2023, 2003, 1037, 3231, 6251, 1012, 102]", "2023"),
        (f"bad prompt {ROW!r}", "Quill"),
        (json.dumps({"prompt": ROW}), "cillin"),
    ],
)
@pytest.mark.parametrize(
    "args",
    ['{served="Engine/Argument", api_key="opensesame"}', '["--served", "Engine/Argument", "--api-key=opensesame"]'],
    ids=["table", "flags"],
)
def test_secrets_and_rows_are_hidden(text, secret, args):
    tasks = [Task(0, "tasks.jsonl, line 1", ROW, None, {"messages": [{"content": ROW}]})]
    config = config_of(f"engine.args={args}", "engine.env.STORE=swordfish", "trainer.env.PIN=739")
    redacted = Redactor(config, {"WANDB_API_KEY": "s3cr3t-of-the-shell"}, tasks)
    assert secret not in redacted(text) and "(hidden)" in redacted(text)


@pytest.mark.parametrize("key", ["command", "mcp"])
def test_the_options_of_a_program_are_hidden(key):
    redacted = Redactor(config_of(f"environment.{key}=serve --api-key opensesame"), {}, [])
    assert redacted("refused opensesame") == "refused (hidden)"


def test_what_explains_a_failure_is_not_hidden():
    redacted = Redactor(config_of("engine.args.attention_backend=triton"), {"RAY_AUTH_MODE": "token"}, [])
    text = "KeyError: 'lm_head.weight' of shape [8, 128]; wrong token; attention_backend=triton max_tokens=131072"
    assert redacted(text) == text


def test_the_file_has_the_first_exception_of_a_long_log_and_not_the_log_of_rewards(tmp_path):
    evidence = Evidence(config_of("engine.tp=2", "data.system=Our private instructions"), tmp_path, stage="the refit")
    evidence.logs.mkdir(parents=True)
    crash = ["Traceback (most recent call last):", "  File x", "FloatingPointError: the first cause"]
    (evidence.logs / "engine-0.log").write_text("\n".join(["early"] * 500 + crash + ["later"] * 500 + ["last words"]))
    (evidence.logs / "failures.log").write_text("a completion")
    error = WorkerError("engine-0 exited")
    error.__cause__ = ConnectionResetError("by peer")
    text = write_failure_file(evidence, error, asyncio.run).read_text()

    for wanted in ("the refit", "the first cause", "last words", "engine.tp = 2", "\n  torch 2.", "cores: "):
        assert wanted in text
    assert text.index("by peer") < text.index("engine-0 exited")
    assert "early" not in text and "a completion" not in text and "private" not in text


@pytest.mark.parametrize(
    ("row", "clue"),
    [
        ({"question": "Say x", "answer": "Quill"}, "ValueError; {project}/own.py, line 2"),
        ("Quill is not an object", "json_rows.py"),
    ],
    ids=["in a reward", "in the data"],
)
def test_an_error_that_quotes_a_row_reaches_the_user_and_not_the_file(row, clue, tmp_path, model_folder):
    project = write_project(tmp_path, model_folder())
    (project / "tasks.jsonl").write_text(json.dumps(row))
    (project / "own.py").write_text("def number(answer):\n    return int(answer.lower())\n")
    overrides = [f"reward.functions={project}/own.py:number", "reward.retries=0"]
    with pytest.raises(PitstopError, match="Quill") as raised:
        rehearse(load_config(project / "run.toml", overrides))

    text = Path(str(raised.value).split()[-1]).read_text()
    assert "quill" not in text.lower() and clue.format(project=project) in text
    assert "checking the config for the real size" in text


def terminate():
    assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL, "it would end the process at once"
    signal.raise_signal(signal.SIGTERM)


@pytest.fixture
def in_new_folders(tmp_path, model_folder):
    folders = [f"out={tmp_path}/new/runs/one", f"refit.folder={tmp_path}/new/shared/versions", "refit.transport=disk"]
    return load_config(write_project(tmp_path, model_folder()) / "run.toml", ["device=cpu", *folders])


def test_sigterm_before_the_steps_leaves_no_folder(in_new_folders, tmp_path, monkeypatch):
    def write_and_terminate(*arguments):
        write_random_model(*arguments)
        terminate()

    monkeypatch.setattr("pitstop.cli.rehearse.write_random_model", write_and_terminate)
    with pytest.raises(SystemExit, match="143"):
        rehearse(in_new_folders)
    assert not (tmp_path / "new").exists() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_sigterm_while_a_transport_hangs_leaves_the_failures_file_and_no_weights(in_new_folders, tmp_path, monkeypatch):
    async def hangs(*_):
        terminate()
        await asyncio.Event().wait()

    monkeypatch.setattr("pitstop.cli.rehearse.take_steps", lambda *_: None)
    monkeypatch.setattr("pitstop.controller.rehearsal.transport_speed._bytes_a_second", hangs)
    with pytest.raises(TerminatedError):
        rehearse(in_new_folders)
    [left] = (path for path in (tmp_path / "new").rglob("*") if path.is_file())
    assert "timing the transports" in left.read_text() and not (tmp_path / "new/shared").exists()
