"""Lists what becomes of each of NeMo RL's settings. The defaults are those of its code at commit 7ea279abf.

Where that has none, they are PyTorch's or those of its first example. `python docs/migrating.py` makes the tables of
docs/migrating.md from this.
"""

from pitstop.importers.nemo_rl import data, learning, running
from pitstop.importers.nemo_rl.not_carried import IRRELEVANT, REFUSED, UNUSED
from pitstop.importers.nemo_rl.running import DTENSOR, GENERATION, MCORE, MEGATRON, SGLANG, VLLM
from pitstop.importers.rules import Carry, Framework, of, within
from pitstop.importers.shared import megatron_sizes

_ADAM = f"{MEGATRON}.optimizer"
_LORA = {"dim": 8, "alpha": 32, "target_modules": [], "enabled": False, "exclude_modules": [], "dropout": 0.0}

_CARRIED = [
    Carry(
        dict.fromkeys(within("policy", "model_name tokenizer.name hf_config_overrides.max_position_embeddings")),
        "model tokenizer",
        running.model,
    ),
    Carry(
        dict.fromkeys(within("data", "train.* default.* validation.* train validation")),
        "data.train prompt_template prompt_column answer_column system",
        data.tasks,
    ),
    Carry({"data.shuffle": True}, "data.shuffle"),
    Carry({"grpo.seed": 42}, "seed"),
    Carry({"policy.tokenizer.chat_template_kwargs.*": None}, "data.template_args", running.template_args),
    Carry(
        {"policy.max_total_sequence_length": 512, f"{GENERATION}.max_new_tokens": None}
        | dict.fromkeys(["data.max_input_seq_length", f"{VLLM}.max_model_len"])
        | dict.fromkeys([f"{SGLANG}.context_length", f"{MCORE}.max_model_len"]),
        "data.max_prompt_tokens rollout.max_tokens environment.max_tokens",
        running.lengths,
    ),
    Carry(
        of("grpo", num_prompts_per_step=32, num_generations_per_prompt=16)
        | {"policy.train_global_batch_size": None, "loss_fn.force_on_policy_ratio": False},
        "rollout.prompts samples algorithm.mini_batches",
        learning.batch,
    ),
    Carry(of(GENERATION, temperature=1.0, top_p=1.0, top_k=None), "rollout.temperature top_p top_k", running.sampling),
    Carry(of(GENERATION, stop_strings=None, stop_token_ids=None), "rollout.stop stop_tokens", running.stops),
    Carry(of("grpo", max_num_epochs=1, max_num_steps=1_000_000), "epochs steps", running.length_of_run),
    Carry(
        of("grpo", val_period=10, max_val_samples=256, val_num_generations_per_prompt=1, val_batch_size=256)
        | of("grpo", val_at_start=False, val_at_end=False, val_start_at=-1)
        | of(GENERATION, val_temperature=None, val_top_p=None, val_top_k=None)
        | of("checkpointing", metric_name=None, higher_is_better=True),
        "data.eval eval.*",
        data.validation,
    ),
    Carry(
        {"env.math.math_verify_impl": "hf_math_verify", "env.reward_model.model_name": None}
        | {"env.reward_model.reward_model_cfg.reward_model_type": "bradley_terry"},
        "reward.functions",
        data.reward,
    ),
    Carry(
        of("grpo.adv_estimator", name="grpo", use_leave_one_out_baseline=True, normalize_rewards=True)
        | {"grpo.adv_estimator.minus_baseline": True}
        | of("grpo", use_leave_one_out_baseline=True, normalize_rewards=True),
        "algorithm.name advantage",
        learning.advantage,
    ),
    Carry(
        of("loss_fn", ratio_clip_min=0.2, ratio_clip_max=0.2, ratio_clip_c=None, token_level_loss=True)
        | of("loss_fn", sequence_level_importance_ratios=False, use_cispo=False),
        "algorithm.loss clip_low clip_high dual_clip average",
        learning.loss,
    ),
    Carry(
        of("loss_fn", reference_policy_kl_penalty=0.01, reference_policy_kl_type="k3")
        | of("loss_fn", use_on_policy_kl_approximation=False, use_kl_in_reward=False)
        | of("loss_fn", kl_output_clamp_value=10.0, kl_input_clamp_value=20.0),
        "algorithm.kl kl_estimator kl_correction kl_clamp",
        learning.kl,
    ),
    Carry(
        {"loss_fn.use_importance_sampling_correction": False}
        | {f"loss_fn.truncated_importance_sampling_{name}": None for name in ("type", "ratio", "ratio_min")},
        "algorithm.importance importance_cap importance_floor",
        learning.importance,
    ),
    Carry({"grpo.overlong_filtering": False}, "algorithm.mask_truncated"),
    Carry({"grpo.seq_logprob_error_threshold": None}, "algorithm.mask_mismatch"),
    Carry(
        of("grpo", use_dynamic_sampling=False, dynamic_sampling_max_gen_batches=10, batch_multiplier=1),
        "algorithm.resamples",
        learning.dynamic_sampling,
    ),
    Carry(
        of("grpo.reward_scaling", enabled=False, target_min=0.0, target_max=1.0, source_min=0.0, source_max=1.0),
        "algorithm.reward_range",
        learning.scaling,
    ),
    Carry(
        of("grpo.reward_shaping", enabled=False, overlong_buffer_length=None, stop_properly_penalty_coef=None)
        | of("grpo.reward_shaping", overlong_buffer_penalty=None, max_response_length=None),
        "algorithm.overlong_tokens overlong_penalty truncated_reward",
        learning.shaping,
    ),
    Carry(
        of("grpo.async_grpo", enabled=False, max_trajectory_age_steps=1, in_flight_weight_updates=False)
        | {"grpo.async_grpo.recompute_kv_cache_after_weight_updates": False}
        | of("async_rl.sampler", name="in_order", max_lookahead_versions=1, max_staleness_versions=1)
        | {"async_rl.recompute_kv_cache_after_weight_updates": False},
        "algorithm.max_staleness refit.in_flight",
        running.staleness,
    ),
    Carry(
        of("policy.optimizer.kwargs", lr=1e-3, betas=[0.9, 0.999], weight_decay=0.01, eps=1e-8)
        | {"policy.optimizer.name": "torch.optim.AdamW", "policy.max_grad_norm": 1.0}
        | of(_ADAM, lr=5e-6, adam_beta1=0.9, adam_beta2=0.999, weight_decay=0.01, clip_grad=None)
        | of(_ADAM, optimizer="adam", adam_eps=1e-8)
        | of(f"{MEGATRON}.scheduler", start_weight_decay=None, end_weight_decay=None),
        "trainer.lr betas weight_decay max_grad_norm",
        learning.optimizer,
    ),
    Carry(
        {"policy.scheduler": None}
        | of(f"{MEGATRON}.scheduler", lr_decay_style="constant", lr_warmup_iters=0, lr_warmup_init=0.0)
        | {f"{MEGATRON}.scheduler.lr_decay_iters": None, f"{_ADAM}.min_lr": 0.0, "policy.scheduler.*": None},
        "trainer.schedule warmup_steps warmup_from min_lr_ratio",
        learning.schedule,
    ),
    Carry({f"{MEGATRON}.freeze_moe_router": False}, "trainer.freeze_router", running.router),
    Carry({"policy.router_replay.enabled": False}, "trainer.routing_replay"),
    Carry(
        of(f"{DTENSOR}.lora_cfg", **_LORA, match_all_linear=False, lora_A_init="xavier")
        | of(f"{MEGATRON}.peft", **_LORA, lora_A_init_method="xavier"),
        "trainer.lora_rank lora_alpha lora_targets",
        learning.lora,
    ),
    Carry(
        of("cluster", num_nodes=1, gpus_per_node=1)
        | {f"{MEGATRON}.enabled": False, f"{DTENSOR}.enabled": True}
        | dict.fromkeys([*megatron_sizes(MEGATRON), *within(DTENSOR, "context_parallel_size expert_parallel_size")], 1),
        "trainer.backend ranks tp pp ep cp cluster.launcher",
        running.trainer,
    ),
    Carry(
        {f"{GENERATION}.backend": "vllm", f"{VLLM}.tensor_parallel_size": 1, f"{GENERATION}.colocated.enabled": True}
        | of(f"{GENERATION}.colocated.resources", num_nodes=None, gpus_per_node=None)
        | of(VLLM, expert_parallel_size=1, enable_expert_parallel=False)
        | of(SGLANG, tp_size=1, dp_size=1, ep_size=1)
        | {f"{MCORE}.tensor_model_parallel_size": None},
        "engine.backend tp dp ep replicas cluster.colocate",
        running.engine,
    ),
    Carry(
        {f"{GENERATION}.vllm_kwargs.*": None, f"{VLLM}.enforce_eager": False, f"{SGLANG}.disable_cuda_graph": False},
        "engine.args",
        running.engine_args,
    ),
    Carry(
        {"policy.precision": "bfloat16", f"{VLLM}.precision": None, f"{SGLANG}.dtype": None},
        "dtype engine.quantization",
        running.precision,
    ),
    Carry(
        dict.fromkeys(within(f"{DTENSOR} {MEGATRON} {VLLM}", "env_vars.*")), "trainer.env engine.env", running.variables
    ),
    Carry(
        of("checkpointing", checkpoint_dir="results/grpo", save_period=10, keep_top_k=None, enabled=True),
        "out checkpoint_every keep_checkpoints",
        running.checkpoints,
    ),
    Carry(
        of("logger", wandb_enabled=False, tensorboard_enabled=False, mlflow_enabled=False, swanlab_enabled=False),
        "trackers",
        running.trackers,
    ),
]

NEMO_RL = Framework("NeMo RL", [*UNUSED, *_CARRIED, *REFUSED, *IRRELEVANT])
