import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from typer.testing import CliRunner

from pitstop.cli.app import app
from pitstop.errors import InputError
from pitstop.importers.conversion import RecipeError, convert
from pitstop.importers.rules import Recipe, flattened
from pitstop.importers.verl import import_verl
from pitstop.importers.verl.names import ACTOR, MODEL, OPTIM, ROLLOUT
from pitstop.importers.verl.table import VERL
from tests.importers.checks import assert_accounts_for, assert_has, refusal

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT / ".engines/verl/verl/trainer/config"
GRPO = ["algorithm.adv_estimator=grpo", f"{ROLLOUT}.n=4", f"{MODEL}.path=owner/model"]
SCRIPT = [
    *GRPO,
    "data.train_files=['/data/a b.parquet', \"/data/c.parquet\"]",
    "data.val_files=/data/test.parquet",
    "data.train_batch_size=96",
    "data.max_prompt_length=300",
    "data.max_response_length=1000",
    "data.filter_overlong_prompts=True",
    "data.truncation='error'",
    "+data.apply_chat_template_kwargs={enable_thinking:false}",
    f"{ACTOR}.ppo_mini_batch_size=32",
    f"{ACTOR}.clip_ratio_high=0.3",
    f"{ACTOR}.use_kl_loss=False",
    f"{ACTOR}.kl_loss_coef=0.5",
    f"{ACTOR}.fsdp_config.param_offload=True",
    f"{ACTOR}.ulysses_sequence_parallel_size=2",
    f"{ROLLOUT}.pipeline_model_parallel_size=2",
    f"{OPTIM}.lr=2e-6",
    f"{OPTIM}.lr_warmup_steps=7",
    f"{ROLLOUT}.name=sglang",
    f"{ROLLOUT}.tensor_model_parallel_size=4",
    f"{ROLLOUT}.val_kwargs.n=3",
    f"{ROLLOUT}.val_kwargs.temperature=0.6",
    f"{ROLLOUT}.val_kwargs.top_p=0.7",
    f"++{ROLLOUT}.engine_kwargs.sglang.attention_backend=triton",
    "algorithm.filter_groups.enable=True",
    "algorithm.filter_groups.max_num_gen_batches=6",
    "reward.reward_manager.name=dapo",
    "+reward.reward_kwargs.overlong_buffer_cfg.enable=True",
    "+reward.reward_kwargs.overlong_buffer_cfg.len=200",
    "+reward.reward_kwargs.overlong_buffer_cfg.penalty_factor=0.5",
    "+reward.reward_kwargs.max_resp_len=${data.max_response_length}",
    'trainer.logger=["console","tensorboard"]',
    "trainer.nnodes=2",
    "trainer.test_freq=5",
    "trainer.total_epochs=2",
]


def keys_of(arguments):
    keys = [text.lstrip("+~").partition("=")[0] for text in arguments]
    return [f"{key}.enable_thinking" if key.endswith("template_kwargs") else key for key in keys]


def test_a_scripts_settings_keep_their_meaning(tmp_path):
    imported = import_verl(SCRIPT)
    expected = {
        "data.train": ["/data/a b.parquet", "/data/c.parquet"],
        "data.template_args": {"enable_thinking": False},
        "data.max_prompt_tokens": 300,
        "rollout.prompts": 96,
        "rollout.max_tokens": 1000,
        "algorithm.mini_batches": 3,
        "algorithm.clip_high": 0.3,
        "algorithm.kl": 0,
        "algorithm.resamples": 5,
        "algorithm.overlong_tokens": 200,
        "algorithm.overlong_penalty": 0.5,
        "trainer.ranks": 16,
        "trainer.cp": 2,
        "trainer.warmup_steps": 7,
        "trainer.warmup_from": 0,
        "engine.replicas": 4,
        "engine.args": {"attention_backend": "triton"},
        "cluster.launcher": "ray",
        "cluster.colocate": True,
        "eval.every": 5,
        "eval.samples": 3,
        "eval.top_p": 0.7,
        "trackers": ["tensorboard"],
        "epochs": 2,
    }
    assert_has(imported, expected)
    assert f"{ACTOR}.kl_loss_coef" in imported.irrelevant
    assert [feature.reason for feature in imported.left_out] == ["pipeline parallelism inside an engine"]
    assert_accounts_for(imported, keys_of(SCRIPT), tmp_path)


def test_what_is_not_given_takes_verls_default_and_not_pitstops():
    expected = {
        "algorithm.dual_clip": 3,
        "algorithm.average": "tokens",
        "algorithm.advantage_eps": 1e-6,
        "algorithm.mini_batches": 4,
        "trainer.weight_decay": 0.01,
        "rollout.prompts": 1024,
        "rollout.max_tokens": 512,
        "reward.functions": ["verl"],
        "eval.temperature": 0,
        "checkpoint_every": 0,
        "epochs": 30,
    }
    assert_has(import_verl(GRPO), expected)
    assert_has(import_verl([]), {"algorithm.name": "ppo", "algorithm.gae_lambda": 1, "algorithm.value_clip": 0.5})


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([f"{OPTIM}.lr=1", f"{OPTIM}.lr=3e-5"], {"trainer.lr": 3e-5}),
        ([f"{OPTIM}.lr=1", f"~{OPTIM}.lr"], {"trainer.lr": 1e-6}),
        ([f"{ACTOR}.ppo_mini_batch_size=${{data.train_batch_size}}"], {"algorithm.mini_batches": 1}),
        (["trainer.project_name=a", "trainer.default_local_dir=/x/${trainer.project_name}"], {"out": "/x/a"}),
        (["--config-path", "config", "--config-name=ppo_megatron_trainer.yaml"], {"trainer.backend": "megatron"}),
        (
            ["model_engine=megatron"]
            + [f"{ACTOR}.megatron.{way}" for way in ("tensor_model_parallel_size=2", "expert_model_parallel_size=8")],
            {"trainer.ranks": 8, "trainer.tp": 2, "trainer.ep": 4},
        ),
        ([f"{ACTOR}.fsdp_config.fsdp_size=2"], {"trainer.dp_replicate": 4}),
        (["trainer.val_before_train=False"], {"data.eval": None}),
        ([f"{ROLLOUT}.val_kwargs.do_sample=True", f"{ROLLOUT}.val_kwargs.n=8"], {"eval.samples": 1}),
        (["data.train_files=/data/a.parquet"], {"data.eval": None}),
        (
            ["algorithm.filter_groups={enable:true,max_num_gen_batches:10}", "data.gen_batch_size=3072"],
            {"algorithm.resamples": 29},
        ),
        (
            ["reward_model.overlong_buffer={enable:true,len:100,penalty_factor:0.5,log:false}"],
            {"algorithm.overlong_tokens": 100, "algorithm.overlong_penalty": 0.5},
        ),
        (["algorithm.adv_estimator=gae", "critic.model.fsdp_config.param_offload=True"], {"algorithm.name": "ppo"}),
        ([f"{ROLLOUT}.max_model_len=700"], {"environment.max_tokens": 700}),
        (["trainer.total_training_steps=50", f"{OPTIM}.lr_warmup_steps_ratio=0.1"], {"trainer.warmup_steps": 5}),
        ([f"{MODEL}.lora_rank=8"], {"trainer.lora_rank": 8, "trainer.lora_alpha": 16}),
        (
            ["custom_reward_function.path=/r/mine.py", "+custom_reward_function.reward_kwargs.strict=true"],
            {"reward.functions": ["/r/mine.py:compute_score"], "reward.args": {"compute_score": {"strict": True}}},
        ),
        (
            ["reward.reward_model.enable=True", "reward.reward_model.model_path=owner/judge"],
            {"reward.functions": ["owner/judge"]},
        ),
    ],
)
def test_a_command_line_is_read_as_verl_reads_it(arguments, expected):
    assert_has(import_verl([*GRPO, *arguments]), expected)


def test_a_config_file_of_the_users_lies_between_the_defaults_and_the_overrides(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "defaults: [ppo_trainer, {override model_engine: megatron}, _self_]\n"
        "data: {train_batch_size: 8, max_response_length: 9}"
    )
    imported = import_verl(["-cp", str(tmp_path), "-cn", "mine", *GRPO, "data.train_batch_size=4"])
    assert_has(imported, {"trainer.backend": "megatron", "rollout.prompts": 4, "rollout.max_tokens": 9})


def test_relative_paths_still_lead_to_their_files_from_the_configs_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    written = tomllib.loads(import_verl([*GRPO, "data.train_files=a.parquet"]).toml)
    assert written["data"]["train"] == [str(tmp_path / "a.parquet")]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (
            [f"{ROLLOUT}.data_parallel_size=2", f"{ROLLOUT}.expert_parallel_size=4"],
            {"engine.ep": 4, "engine.replicas": 2},
        ),
        (["model_engine=veomni", f"{ACTOR}.veomni.expert_parallel_size=4"], {"trainer.ep": 4}),
        (["model_engine=megatron", f"{ACTOR}.megatron.context_parallel_size=4"], {"trainer.cp": 4}),
        (["model_engine=megatron", f"{ACTOR}.megatron.router_replay.mode=R3"], {"trainer.routing_replay": True}),
        ([f"{ROLLOUT}.enable_rollout_routing_replay=True"], {"trainer.routing_replay": False}),
        (["model_engine=megatron", f"{MODEL}.lora.rank=8"], {"trainer.lora_rank": 8, "trainer.lora_alpha": 32}),
        (["model_engine=megatron", "data.image_key=images"], {"trainer.backend": "fsdp", "data.image_column": None}),
        (
            [
                "model_engine=megatron",
                "data.image_key=images",
                f"+{ACTOR}.megatron={{tensor_model_parallel_size:4,expert_model_parallel_size:8}}",
            ],
            {"trainer.tp": 1, "trainer.ep": 8},
        ),
        ([f"{MODEL}.lora_rank=8", f"{MODEL}.exclude_modules='.*visual.*'"], {"trainer.lora_rank": 8}),
        (
            ["data.image_key=photos", f"{ACTOR}.freeze_vision_tower=True"],
            {"data.image_column": "photos", "trainer.freeze_tower": True},
        ),
    ],
)
def test_layouts_replay_adapters_and_images_carry_over(arguments, expected):
    assert_has(import_verl([*GRPO, *arguments]), expected)


def test_every_reason_is_given_at_once():
    wrong = {
        f"{ACTOR}.policy_loss.loss_mode=kl_cov": "unsupported: a value other than vanilla",
        f"{ACTOR}.clip_ratio_hihg=0.3": f"did you mean {ACTOR}.clip_ratio_high?",
        "algorithm.rollout_correction.bypass_mode=true": "bypass mode",
        "data.video_key=clips": "video or audio",
        f"{ACTOR}.ppo_mini_batch_size=100": "does not divide",
        "data.max_prompt_length=long": "should be a number",
        f"{ROLLOUT}.temperature=0": "rollout.temperature",
        f"{OPTIM}.betas=7": "makes no sense",
        "trainer.experiment_name=${nowhere}": "cannot be resolved",
        f"+{MODEL}.override_config.tie_word_embeddings=False": "changing the model",
    }
    error = refusal(import_verl, [*GRPO, *wrong])
    for argument, reason in wrong.items():
        assert reason in str(error) and keys_of([argument])[0] in str(error)
    assert f"{ROLLOUT}.n" in error.account


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["critic.model.path=owner/other"], "a critic that differs"),
        ([f"{OPTIM}.weight_decay=0.1"], "a critic whose optimizer differs"),
        ([*GRPO, "trainer.critic_warmup=5"], "without an update"),
        ([*GRPO, f"{ACTOR}.use_kl_loss=True", "algorithm.use_kl_in_reward=True"], "both the loss and the reward"),
        ([*GRPO, f"{OPTIM}.lr_warmup_steps_ratio=0.1"], "whose steps are not known"),
        ([*GRPO, f"{ROLLOUT}.n=1"], "compares the samples of a prompt"),
        ([*GRPO, "model_engine=megatron", f"{MODEL}.lora.rank=8", f"{MODEL}.lora.type=dora"], "DoRA"),
        ([*GRPO, f"{MODEL}.lora.lora_B_init_method=normal"], "does not start at zero"),
        ([*GRPO, f"{MODEL}.lora_rank=8", f"{MODEL}.exclude_modules='.*visual.*|.*mlp.*'"], "excluding layers"),
        (["algorithm.adv_estimator=grpo"], f"use 2 or more\n    {ROLLOUT}.n"),
        ([*GRPO, f"{MODEL}.path=null"], "names no model"),
        ([*GRPO, "data.shuffle=null"], "should not be null"),
        ([*GRPO, "+actor_rollout_ref.ref.model.paht=owner/other"], "does not know"),
        ([*GRPO, f"+{ROLLOUT}.engine_kwargs.vlm.block_size=32"], "does not know"),
        ([*GRPO, "--config-name=other"], "neither ppo_trainer"),
        ([*GRPO, "actor@actor_rollout_ref.actor=other"], "a config group"),
    ],
)
def test_what_would_change_the_result_is_refused(arguments, reason):
    assert reason in str(refusal(import_verl, arguments))


@pytest.mark.parametrize(("text", "message"), [("a=[1", "as key=value"), ("a=1,2", "sweep"), ("-m", "not a setting")])
def test_what_hydra_would_not_run_is_an_error(text, message):
    with pytest.raises(InputError, match=message):
        import_verl([text])


def test_a_secret_is_in_no_comment_and_no_error():
    secret = ["+ray_kwargs.ray_init.runtime_env.env_vars.TOKEN=hush"]
    assert import_verl([*GRPO, *secret]).config.engine.env == {"TOKEN": "hush"}
    function = "+reward.custom_reward_function={path:r.py,reward_kwargs:{bearer:hush}}"
    for other in (function, "reward.sandbox_fusion.url='http://me:hush@127.0.0.1'"):
        error = refusal(import_verl, [*secret, other, "+trainer.wandb_api_key=hush"])
        assert "hush" not in str(error) + error.account


def test_weights_that_verl_would_load_from_elsewhere_are_noted():
    imported = import_verl([*GRPO, "model_engine=megatron", f"{ACTOR}.megatron.use_dist_checkpointing=True"])
    assert any("dist_checkpointing_path" in note for note in imported.differences)


SCALARS = st.sampled_from([None, True, False, 0, 1, 2, -1, 0.5, "", "text", "a\n#b", [], [1], ["x"], {}])


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.dictionaries(st.sampled_from([*VERL.defaults, "odd\nkey", "critic.other"]), SCALARS, max_size=3))
def test_any_settings_give_a_config_or_name_a_reason_and_none_is_dropped(changes):
    recipe = {"algorithm.adv_estimator": "grpo", f"{ROLLOUT}.n": 2} | changes
    try:
        imported = convert(VERL, Recipe(recipe))
    except RecipeError as error:
        assert error.problems
        assert all(key.replace("\n", "\\n") in str(error) + error.account for key in recipe)
    else:
        assert sorted([*imported.carried, *imported.irrelevant]) == sorted(recipe)
        tomllib.loads(imported.toml)


@pytest.mark.skipif(not CONFIGS.is_dir(), reason="verl is not installed in .engines/verl")
@pytest.mark.parametrize("name", ["ppo_trainer", "ppo_megatron_trainer"])
def test_the_table_has_every_setting_of_the_installed_verl_and_its_default(name):
    """Giving every setting at verl's default makes the same config as giving none."""
    generated = OmegaConf.load(CONFIGS / f"_generated_{name}.yaml")
    generated.actor_rollout_ref.rollout.name = generated.reward.reward_model.rollout.name = "vllm"
    theirs = dict(flattened(OmegaConf.to_container(generated, resolve=True)))
    # Giving these says more than their defaults do: that there are images, or that the user wants them.
    for key in ("data.image_key", "trainer.logger", f"{ROLLOUT}.max_num_seqs"):
        assert theirs.pop(key) == VERL.defaults[key]
    differing = {
        key for key, ours in VERL.defaults.items() if ours is not None and str(ours) != str(theirs.get(key, ours))
    }
    megatrons = {"model_engine", f"{ACTOR}.strategy", f"{OPTIM}.optimizer", "critic.optim.optimizer"}
    assert differing - (megatrons if "megatron" in name else set()) == set()
    for chosen in ([], GRPO):
        given_all = convert(
            VERL, Recipe(theirs | dict(flattened(OmegaConf.to_container(OmegaConf.from_dotlist(chosen)))))
        )
        assert given_all.config == import_verl([f"--config-name={name}", *chosen]).config


def test_the_command_prints_only_the_config_and_fails_without_one():
    done = CliRunner().invoke(app, ["import", "verl", "-cn", "ppo_megatron_trainer", *SCRIPT[:3]])
    assert done.exit_code == 0 and tomllib.loads(done.stdout)["trainer"]["backend"] == "megatron"
    done = CliRunner().invoke(app, ["import", "verl", "algorithm.adv_estimator=remax"])
    assert (done.exit_code, done.stdout) == (1, "") and "remax" in done.stderr
    assert "Usage" in CliRunner().invoke(app, ["import", "verl"]).output


@pytest.mark.all
def test_the_count_runs_a_script_without_its_side_effects(tmp_path):
    (tmp_path / "examples").mkdir()
    launch = f"python3 -m verl.trainer.main_ppo {' '.join(GRPO)}"
    (tmp_path / "examples/a.sh").write_text(f"rm -r {json.dumps(str(tmp_path))}\nN=2\n{launch} trainer.nnodes=$N")
    (tmp_path / "examples/b.sh").write_text(f"{launch} data.image_key=images")
    command = [sys.executable, ROOT / "benchmarks/recipes.py", "verl", tmp_path]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "converts: examples/a.sh\nwaits: examples/b.sh\n    images in prompts" in printed
