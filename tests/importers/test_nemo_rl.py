import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from pitstop.cli.app import app
from pitstop.errors import InputError
from pitstop.importers.conversion import RecipeError, convert
from pitstop.importers.nemo_rl import import_nemo_rl
from pitstop.importers.nemo_rl.data import as_template
from pitstop.importers.nemo_rl.recipe import read_recipe
from pitstop.importers.nemo_rl.table import NEMO_RL
from pitstop.importers.rules import Recipe
from pitstop.tasks.data.dataset import read_tasks
from pitstop.tasks.data.prompt_template import Slot, parse_template
from tests.importers.checks import assert_accounts_for, assert_has, refusal

BASE = """
grpo:
  num_prompts_per_step: 12
  num_generations_per_prompt: 4
  use_leave_one_out_baseline: true
  adv_estimator: {use_leave_one_out_baseline: "${grpo.use_leave_one_out_baseline}"}
  max_val_samples: 100
  val_batch_size: 40
loss_fn: {reference_policy_kl_penalty: 0.5}
policy:
  model_name: owner/model
  tokenizer: {name: "${policy.model_name}"}
  train_global_batch_size: ${mul:${grpo.num_generations_per_prompt}, 6}
  max_total_sequence_length: 600
  optimizer: {kwargs: {lr: 2e-6}}
  scheduler:
    - {name: torch.optim.lr_scheduler.LinearLR, kwargs: {start_factor: 0.25, total_iters: 9}}
    - {name: torch.optim.lr_scheduler.ConstantLR, kwargs: {factor: 1}}
    - milestones: [9]
  megatron_cfg:
    enabled: false
    freeze_moe_router: true
    context_parallel_size: 2
    optimizer: {lr: 4.0e-6}
    scheduler: {lr_warmup_iters: 3, lr_warmup_init: 2.0e-6}
  generation:
    temperature: 0.9
    val_temperature: ${.temperature}
    max_new_tokens: ${policy.max_total_sequence_length}
    vllm_cfg: {tensor_parallel_size: 2, gpu_memory_utilization: 0.5}
data:
  train: {dataset_name: OpenMathInstruct-2}
  default: {prompt_file: prompts/ask.txt, env_name: math}
cluster: {num_nodes: 1, gpus_per_node: 8}
"""
MEGATRON, GENERATION = "policy.megatron_cfg", "policy.generation"


@pytest.fixture
def recipe(tmp_path):
    for folder in ("prompts", "configs/recipes"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "prompts/ask.txt").write_text("Solve {} in \\boxed{{}}")
    (tmp_path / "configs/base.yaml").write_text(BASE)
    (tmp_path / "configs/recipes/run.yaml").write_text("defaults: ../base.yaml\npolicy: {model_name: owner/child}")
    return tmp_path / "configs/recipes/run.yaml"


def test_a_recipes_settings_keep_their_meaning(recipe, tmp_path):
    imported = import_nemo_rl(recipe)
    expected = {
        "model": "owner/child",
        "data.train": ["hf:nvidia/OpenMathInstruct-2:train_1M[:95%]"],
        "data.eval": {"OpenMathInstruct-2": ["hf:nvidia/OpenMathInstruct-2:train_1M[-80:]"]},
        "data.prompt_template": "Solve {problem} in \\boxed{{}}",
        "data.max_prompt_tokens": 599,
        "environment.max_tokens": 600,
        "algorithm.mini_batches": 2,
        "algorithm.advantage": "leave_one_out_standardised",
        "algorithm.average": "tokens",
        "algorithm.kl_correction": "current",
        "algorithm.dual_clip": None,
        "trainer.lr": 2e-6,
        "trainer.weight_decay": 0.01,
        "trainer.warmup_steps": 9,
        "trainer.warmup_from": 0.25,
        "trainer.freeze_router": False,
        "engine.replicas": 4,
        "eval.temperature": 0.9,
        "eval.every": 10,
        "epochs": 1,
        "seed": 42,
    }
    assert_has(imported, expected)
    assert_accounts_for(imported, read_recipe(recipe, []).given, tmp_path)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["+policy.router_replay.enabled=true"], {"trainer.routing_replay": True}),
        ([f"+{GENERATION}.vllm_cfg.expert_parallel_size=8"], {"engine.dp": 4, "engine.ep": 8, "engine.replicas": 1}),
        (
            [f"+{GENERATION}.backend=sglang", f"+{GENERATION}.sglang_cfg={{tp_size:4,dp_size:2,ep_size:4}}"],
            {"engine.tp": 2, "engine.dp": 2, "engine.ep": 4, "engine.replicas": 2},
        ),
        (["+policy.dtensor_cfg={context_parallel_size:4,expert_parallel_size:8}"], {"trainer.cp": 4, "trainer.ep": 8}),
        (
            [f"{MEGATRON}.enabled=true", f"+{MEGATRON}.peft={{enabled:true,dim:4,target_modules:[linear_fc1]}}"],
            {"trainer.cp": 2, "trainer.lora_rank": 4, "trainer.lora_targets": ["gate_proj", "up_proj"]},
        ),
        (["grpo.use_leave_one_out_baseline=false"], {"algorithm.advantage": "standardised"}),
        (["~loss_fn.reference_policy_kl_penalty"], {"algorithm.kl": 0.01}),
        (
            [f"{MEGATRON}.enabled=true"],
            {"trainer.lr": 4e-6, "trainer.warmup_steps": 3, "trainer.warmup_from": 0.5, "trainer.freeze_router": True},
        ),
        (
            [
                f"+{GENERATION}.colocated={{enabled:false,resources:{{gpus_per_node:2}}}}",
                "+grpo.async_grpo={enabled:true,in_flight_weight_updates:true,max_trajectory_age_steps:3}",
            ],
            {"trainer.ranks": 6, "engine.replicas": 1, "algorithm.max_staleness": 3, "refit.in_flight": "keep"}
            | {"algorithm.importance": "off"},
        ),
        (
            [
                f"+{GENERATION}.colocated={{enabled:false,resources:{{gpus_per_node:4}}}}",
                "+async_rl={sampler:{name:windowed,max_staleness_versions:2},max_inflight_prompts:8}",
            ],
            {"algorithm.max_staleness": 2, "refit.in_flight": "keep"},
        ),
        (["+loss_fn.use_importance_sampling_correction=true"], {"algorithm.importance_cap": 1e9}),
        (
            ["+grpo.reward_shaping={enabled:true,max_response_length:500,overlong_buffer_length:100}"]
            + ["+grpo.reward_shaping.overlong_buffer_penalty=1"] * 2,
            {"algorithm.overlong_tokens": 200, "algorithm.overlong_penalty": 2},
        ),
        (
            ["data.train.dataset_name=DeepScaler", "+data.validation={dataset_name:AIME2024,repeat:16}"],
            {"data.eval": {"AIME2024": ["hf:HuggingFaceH4/aime_2024:train"]}, "eval.samples": 16},
        ),
        (
            [f"+{GENERATION}.vllm_cfg.precision=fp8", f"+{GENERATION}.vllm_kwargs={{block_size:32,moe_backend:x}}"],
            {"engine.quantization": "fp8", "engine.args": {"block_size": 32}},
        ),
    ],
)
def test_overrides_apply_before_interpolation(recipe, overrides, expected):
    assert_has(import_nemo_rl(recipe, overrides), expected)


def test_a_file_of_the_users_is_split_into_tasks_that_do_not_overlap(recipe, tmp_path):
    (tmp_path / "t.jsonl").write_text("".join(f'{{"q": "{n}", "output": "{n}"}}\n' for n in range(10)))
    dataset = f"dataset_name:ResponseDataset,data_path:{tmp_path}/t.jsonl,input_key:q,split_validation_size:0.2"
    data = import_nemo_rl(recipe, [f"data.train={{{dataset}}}"]).config.data
    assert [task.answer for task in read_tasks(data.train, data)] == list("01234567")
    assert [task.prompt for task in read_tasks(data.eval, data)] == [f"Solve {n} in \\boxed{{}}" for n in (8, 9)]


def test_a_later_parent_wins_and_a_section_may_replace_the_inherited_one(recipe):
    recipe.with_name("other.yaml").write_text("grpo: {num_prompts_per_step: 6}")
    recipe.write_text("defaults: [../base.yaml, other.yaml]\ndata: {_override_: true, train: {dataset_name: gsm8k}}")
    assert_has(import_nemo_rl(recipe), {"rollout.prompts": 6, "data.prompt_template": None, "data.eval": None})


@pytest.mark.parametrize(
    ("text", "message"),
    [("defaults: run.yaml", "itself"), ("defaults: lost.yaml", "lost.yaml"), ("a: [", "cannot read"), ("- 1", "list")],
)
def test_a_file_that_cannot_be_read_is_named(recipe, text, message):
    recipe.write_text(text)
    with pytest.raises(InputError, match=message):
        import_nemo_rl(recipe)


def test_every_reason_is_given_at_once(recipe):
    wrong = {
        "+grpo.advantage_clip_low=0": "clipping or replacing advantages",
        "+grpo.max_rollout_turns=2": "several turns",
        "+env.should_use_nemo_gym=true": "NeMo Gym",
        "policy.scheduler=[{name:CosineAnnealingLR}]": "a schedule other than",
        "policy.train_global_batch_size=6": "split a prompt's group",
        "data.default.prompt_file=lost.txt": "cannot be read",
        "+env.math.verifier_type=english_multichoice": "another verifier",
        "+env.reward_model.checkpoint_path=/weights": "from a checkpoint",
        "+loss_fn.novel=1": "does not know",
    }
    message = str(refusal(import_nemo_rl, recipe, list(wrong)))
    for override, reason in wrong.items():
        assert reason in message and override.lstrip("+").partition("=")[0] in message


def test_the_command_prints_the_config(recipe):
    overrides = [f"{MEGATRON}.enabled=true", f"+{GENERATION}.vllm_cfg.pipeline_parallel_size=2"]
    done = CliRunner().invoke(app, ["import", "nemo-rl", str(recipe), *overrides])
    assert tomllib.loads(done.stdout)["trainer"]["backend"] == "megatron"
    assert "left out: pipeline parallelism" in done.stderr


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    st.dictionaries(
        st.sampled_from([*NEMO_RL.defaults, "data.default.env_name", "data.train.split_validation_size"]),
        st.sampled_from([None, True, False, 0, 1, 2, -1, 0.5, "", "text", [], [1], [{}], {}]),
        max_size=3,
    )
)
def test_any_settings_give_a_config_or_name_a_reason_and_none_is_dropped(changes):
    settings = {"policy.model_name": "owner/model", "data.train.dataset_name": "OpenMathInstruct-2"} | changes
    try:
        imported = convert(NEMO_RL, Recipe(settings))
    except RecipeError as error:
        assert error.problems and all(key in str(error) + error.account for key in settings)
    else:
        assert sorted([*imported.carried, *imported.irrelevant]) == sorted(settings)
        tomllib.loads(imported.toml)


TEXTS = st.lists(st.sampled_from(["a", " ", "\n", "{{", "}}", "{{}}", "\\boxed{{x}}", ":", "é"])).map("".join)


@settings(derandomize=True, database=None, deadline=None)
@given(TEXTS, st.sampled_from(["{}", "{0}"]), TEXTS)
def test_a_prompt_file_gives_the_text_that_format_does(before, field, after):
    pieces = parse_template(as_template(before + field + after, "problem"))
    assert "".join("{7}" if isinstance(each, Slot) else each for each in pieces) == (before + field + after).format(
        "{7}"
    )
