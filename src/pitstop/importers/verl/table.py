"""Lists what becomes of each of verl's settings. The defaults are those of verl 0.9.1.

`python docs/migrating.py` makes the tables of docs/migrating.md from this.
"""

from pitstop.importers.rules import Carry, Framework, of, within
from pitstop.importers.shared import MEGATRON_LAYERS, megatron_sizes
from pitstop.importers.verl import learning, running
from pitstop.importers.verl.names import (
    ACTOR,
    CORRECTION,
    DISTILL,
    MODEL,
    OPTIM,
    ROLLOUT,
)
from pitstop.importers.verl.not_carried import IRRELEVANT, REFUSED, UNUSED

_CLIPS = {"clip_ratio": 0.2, "clip_ratio_low": 0.2, "clip_ratio_high": 0.2}
_ADAMW = {"optimizer": "AdamW", "betas": [0.9, 0.999], "weight_decay": 0.01, "clip_grad": 1.0}
_SCHEDULE = {"lr_warmup_steps": -1, "lr_warmup_steps_ratio": 0.0, "lr_scheduler_type": "constant", "warmup_style": None}
_SCHEDULE |= {"min_lr_ratio": 0.0, "lr_decay_style": "constant", "lr_decay_steps": None}
_SCHEDULE |= {"lr_warmup_init": 0.0, "min_lr": 0.0}

_CARRIED = [
    Carry(
        of(MODEL, path="~/models/deepseek-llm-7b-chat", tokenizer_path=None, hf_config_path=None)
        | {f"{MODEL}.override_config.max_position_embeddings": None},
        "model tokenizer",
        running.model,
    ),
    Carry(
        of("data", train_files="~/data/rlhf/gsm8k/train.parquet", prompt_key="prompt"),
        "data.train prompt_column",
        running.tasks,
    ),
    Carry(
        {"data.image_key": "images", f"{ACTOR}.freeze_vision_tower": False},
        "data.image_column trainer.freeze_tower",
        running.images,
    ),
    Carry({"data.shuffle": True}, "data.shuffle"),
    Carry({"data.seed": None}, "seed"),
    Carry({"data.apply_chat_template_kwargs.*": None}, "data.template_args", running.template_args),
    Carry(
        of("data", max_prompt_length=512, max_response_length=512, filter_overlong_prompts=False)
        | of(ROLLOUT, prompt_length=None, response_length=None, max_model_len=None)
        | {f"{ROLLOUT}.engine_kwargs.vllm.max_model_len": None},
        "data.max_prompt_tokens rollout.max_tokens environment.max_tokens",
        running.lengths,
    ),
    Carry(
        {"data.train_batch_size": 1024, f"{ACTOR}.ppo_mini_batch_size": 256},
        "rollout.prompts algorithm.mini_batches",
        learning.batch,
    ),
    Carry({f"{ACTOR}.ppo_epochs": 1}, "algorithm.epochs"),
    Carry({f"{ROLLOUT}.n": 1}, "rollout.samples"),
    Carry(of(ROLLOUT, temperature=1.0, top_p=1, top_k=-1), "rollout.temperature top_p top_k", running.sampling),
    Carry(of("trainer", total_epochs=30, total_training_steps=None), "epochs steps", running.length_of_run),
    Carry(
        {"data.val_files": "~/data/rlhf/gsm8k/test.parquet"}
        | of("trainer", test_freq=-1, val_before_train=True)
        | of(f"{ROLLOUT}.val_kwargs", n=1, temperature=0, top_p=1.0, top_k=-1),
        "data.eval eval.*",
        running.validation,
    ),
    Carry(
        of("algorithm", adv_estimator="gae", norm_adv_by_std_in_grpo=True, gamma=1.0, lam=1.0),
        "algorithm.name advantage gamma gae_lambda",
        learning.advantage,
    ),
    Carry(
        {f"{ACTOR}.policy_loss.loss_mode": "vanilla"}
        | of(ACTOR, **_CLIPS, clip_ratio_c=3.0, tau_pos=1.0, tau_neg=1.05),
        "algorithm.loss clip_low clip_high dual_clip",
        learning.loss,
    ),
    Carry(of(ACTOR, loss_agg_mode="token-mean", loss_scale_factor=None), "algorithm.average", learning.average),
    Carry({f"{ACTOR}.entropy_coeff": 0}, "algorithm.entropy"),
    Carry(
        of(ACTOR, use_kl_loss=False, kl_loss_coef=0.001, kl_loss_type="low_var_kl")
        | of("algorithm", use_kl_in_reward=False, kl_penalty="kl")
        | of("algorithm.kl_ctrl", kl_coef=0.001, type="fixed", horizon=10000, target_kl=0.1),
        "algorithm.kl kl_in kl_estimator kl_clamp",
        learning.kl,
    ),
    Carry(
        of(CORRECTION, rollout_is=None, rollout_is_threshold="2.0") | {f"{ROLLOUT}.calculate_log_probs": True},
        "algorithm.importance importance_cap importance_floor",
        learning.importance,
    ),
    Carry(
        of("algorithm.filter_groups", enable=False, metric="reward", max_num_gen_batches=0)
        | {"data.gen_batch_size": None},
        "algorithm.resamples",
        learning.dynamic_sampling,
    ),
    Carry(
        {"critic.optim.lr": 1e-5, "critic.cliprange_value": 0.5, "trainer.critic_warmup": 0}
        | of("critic.optim", **_ADAMW, **_SCHEDULE)
        | of("critic", enable=None, ppo_mini_batch_size=None, ppo_epochs=None, loss_agg_mode=None)
        | of("critic.model", path="~/models/deepseek-llm-7b-chat", tokenizer_path=None, hf_config_path=None)
        | {"critic.loss_scale_factor": None},
        "algorithm.value_lr value_clip value_warmup_steps",
        learning.critic,
    ),
    Carry(
        {"distillation.enabled": False}
        | of(DISTILL, loss_mode="k3", use_policy_gradient=False, use_task_rewards=True, policy_loss_mode="vanilla")
        | of(DISTILL, loss_max_clamp=None, **_CLIPS),
        "algorithm.name",
        learning.distillation,
    ),
    Carry(
        dict.fromkeys(within("distillation.teacher_models.*", "model_path inference.name inference.*_parallel_size"))
        | {"distillation.teacher_models.teacher_model.inference.tensor_model_parallel_size": 2}
        | of("distillation", nnodes=0, n_gpus_per_node=8),
        "teacher.*",
        running.teacher,
    ),
    Carry(
        of("reward.custom_reward_function", path=None, name="compute_score")
        | of("reward.reward_model", enable=False, model_path=None)
        | of("reward.sandbox_fusion", url=None, memory_limit_mb=1024, max_concurrent=64)
        | dict.fromkeys(within("reward.custom_reward_function custom_reward_function", "reward_kwargs.*"))
        | dict.fromkeys(within("custom_reward_function", "path name") + within("reward_model", "enable model.path"))
        | dict.fromkeys(within("sandbox_fusion", "url memory_limit_mb max_concurrent")),
        "reward.functions args",
        learning.reward,
    ),
    Carry(
        {"reward.reward_manager.name": "naive"}
        | dict.fromkeys(
            within(
                "reward.reward_kwargs reward_model.reward_kwargs",
                "max_resp_len overlong_buffer_cfg.enable overlong_buffer_cfg.len overlong_buffer_cfg.penalty_factor",
            )
        )
        | dict.fromkeys(within("reward_model.overlong_buffer", "enable len penalty_factor"))
        | {"reward_model.reward_manager": None},
        "algorithm.overlong_tokens overlong_penalty",
        learning.overlong,
    ),
    Carry(
        of(OPTIM, lr=1e-6, **_ADAMW) | {f"{ACTOR}.grad_clip": 1.0},
        "trainer.lr betas weight_decay max_grad_norm",
        learning.optimizer,
    ),
    Carry(of(OPTIM, **_SCHEDULE), "trainer.schedule warmup_steps warmup_from min_lr_ratio", learning.schedule),
    Carry(
        of(MODEL, lora_rank=0, lora_alpha=16, target_modules="all-linear", exclude_modules=None)
        | of(f"{MODEL}.lora", rank=0, alpha=32, target_modules=[*MEGATRON_LAYERS], exclude_modules=[], merge=False)
        | {f"{MODEL}.lora.lora_A_init_method": "xavier"},
        "trainer.lora_rank lora_alpha lora_targets refit.lora",
        running.lora,
    ),
    Carry(
        {"model_engine": "dp"}
        | of("trainer", nnodes=1, n_gpus_per_node=8)
        | {f"{ACTOR}.strategy": "fsdp", f"{ACTOR}.fsdp_config.fsdp_size": -1}
        | dict.fromkeys([*megatron_sizes(f"{ACTOR}.megatron"), *running.FSDP_CP, *running.FSDP_EP], 1),
        "trainer.backend ranks tp pp ep cp dp_replicate cluster.launcher",
        running.trainer,
    ),
    Carry(
        dict.fromkeys(running.REPLAY_MODES, "disabled") | {f"{ROLLOUT}.enable_rollout_routing_replay": False},
        "trainer.routing_replay",
        running.routing_replay,
    ),
    Carry(
        of(ROLLOUT, name="vllm", tensor_model_parallel_size=2, data_parallel_size=1, expert_parallel_size=1),
        "engine.backend tp dp ep replicas cluster.colocate",
        running.engine,
    ),
    Carry(
        dict.fromkeys(within(f"{ROLLOUT}.engine_kwargs", "vllm.* sglang.* trtllm.*"))
        | of(ROLLOUT, enforce_eager=False, max_num_seqs=256),
        "engine.args",
        running.engine_args,
    ),
    Carry(
        of(ROLLOUT, dtype="bfloat16", quantization=None)
        | {f"{ACTOR}.fsdp_config.dtype": "bfloat16", f"{ACTOR}.megatron.dtype": "bfloat16"}
        | {"trainer.device": "cuda"},
        "dtype device engine.quantization",
        running.precision,
    ),
    Carry({"ray_kwargs.ray_init.runtime_env.env_vars.*": None}, "trainer.env engine.env", running.variables),
    Carry(
        of(
            "trainer", default_local_dir=None, project_name="verl_examples", experiment_name="gsm8k", resume_mode="auto"
        ),
        "out",
        running.folder,
    ),
    Carry(
        of("trainer", save_freq=-1, max_actor_ckpt_to_keep=None),
        "checkpoint_every keep_checkpoints",
        running.checkpoints,
    ),
    Carry({"trainer.logger": ["console", "wandb"]}, "trackers", running.trackers),
]

VERL = Framework("verl", [*UNUSED, *_CARRIED, *REFUSED, *IRRELEVANT])
