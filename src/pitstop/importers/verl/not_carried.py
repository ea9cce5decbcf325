"""Holds the rows of verl's table for the settings that are irrelevant here, or unsupported."""

from pitstop.importers import shared
from pitstop.importers.rules import OFF, Ignore, Refuse, within
from pitstop.importers.verl.names import (
    ACTOR,
    CORRECTION,
    DISTILL,
    MODEL,
    OPTIM,
    REF,
    ROLLOUT,
    distils,
    has_critic,
    on_megatron,
)

_TRAINED = f"{ACTOR} critic"
_FSDP, _MEGATRON = f"{ACTOR}.fsdp_config critic.fsdp critic.model.fsdp_config", f"{ACTOR}.megatron critic.megatron"
_BACKENDS = f"{_FSDP} {_MEGATRON} {ACTOR}.veomni critic.veomni"
_LAYERS = " ".join(within(_MEGATRON, "override_transformer_config"))
_MODELS, _OPTIMS = f"{MODEL} critic.model", f"{OPTIM} critic.optim"
_TEACHER = "distillation.teacher_models.*"

UNUSED = [
    Ignore(["critic.*"], "the run has no critic", lambda settings: not has_critic(settings)),
    Ignore(["distillation.*"], "the run has no teacher", lambda settings: not distils(settings)),
    Ignore(within(_MEGATRON, "*"), "the trainer is not Megatron", lambda settings: not on_megatron(settings)),
    Ignore(within(_MODELS, "override_config.attn_implementation"), "Pitstop chooses its own attention kernel"),
]

REFUSED = [
    Refuse(
        [f"{ROLLOUT}.pipeline_model_parallel_size"],
        "pipeline parallelism inside an engine",
        off=(None, 1),
        changes_result=False,
    ),
    Refuse(["data.mm_processor_kwargs.*"], "settings for the image processor", remedy="see data.max_image_pixels"),
    Refuse(within("data", "video_key audio_key"), "video or audio in prompts", off=(None, "videos", "audios")),
    Refuse(
        [*within("data", "custom_cls.path sampler.class_path datagen.path"), "trainer.v1.sampler.custom_sampler.path"],
        "a dataset class or a sampler of your own",
        options=["data.custom_cls.*", "data.sampler.*", "data.datagen.*", "trainer.v1.sampler.custom_sampler.*"],
    ),
    Refuse(
        within("data", "train_max_samples val_max_samples"),
        "a random part of the data",
        off=(None, -1),
        remedy="remove this, and name the files as FILE[:N] in the config",
    ),
    Refuse(["data.reward_fn_key"], "another column in place of data_source", off=("data_source",)),
    Refuse(
        within(f"{ROLLOUT}.multi_turn data", "tool_config_path function_tool_path")
        + within(ROLLOUT, "multi_turn.enable agent.agent_loop_config_path agent.custom_async_server.path")
        + within(ROLLOUT, "agent.default_agent_loop"),
        "verl's tools and agent loops",
        off=(*OFF, "single_turn_agent"),
        options=within(ROLLOUT, "multi_turn.* agent.custom_async_server.*"),
        remedy="see docs/environments.md",
    ),
    Refuse(
        ["actor_rollout_ref.hybrid_engine", "trainer.v1.trainer_mode", "async_training.*"],
        "verl's asynchronous trainers",
        off=(True, "sync"),
        options=["rollout.*", *within(ROLLOUT, "nnodes n_gpus_per_node"), "trainer.v1.*"],
        remedy="import the run without them, and set algorithm.max_staleness",
    ),
    Refuse(
        within(CORRECTION, "rollout_rs bypass_mode rollout_is_batch_normalize"),
        "rejection sampling, bypass mode or normalised importance weights",
        options=within(CORRECTION, "rollout_rs_threshold loss_type"),
    ),
    Refuse(["algorithm.use_pf_ppo"], "PF-PPO", options=["algorithm.pf_ppo.*"]),
    Refuse(within(_TRAINED, "shuffle"), "shuffled mini-batches", options=within(_TRAINED, "data_loader_seed")),
    Refuse(within(ROLLOUT, "ignore_eos over_sample_rate"), "sampling past the end of a reply, or oversampling"),
    Refuse([f"{ROLLOUT}.logprobs_mode"], "an engine's raw logprobs", off=("processed_logprobs",)),
    Refuse(within(f"{_MODELS} {ROLLOUT}", "mtp.enable"), "multi-token prediction", options=["*.mtp.*"]),
    Refuse(
        within(
            _LAYERS, "moe_aux_loss_coeff moe_z_loss_coeff moe_router_bias_update_rate moe_router_load_balancing_type"
        ),
        "balancing an MoE's router",
        off=(*OFF, "none"),
        options=within(_LAYERS, "moe_router_enable_expert_bias"),
    ),
    Refuse(
        ["*.qat.enable", *within(_LAYERS, "fp8"), f"{ROLLOUT}.quantization_config_file"],
        "quantised training",
        options=["*.qat.*", *within(_LAYERS, "fp8_*")],
    ),
    Refuse(within(_MODELS, "override_config.*dropout override_config.*_pdrop lora.dropout"), "dropout"),
    Refuse(
        [*within(_MODELS, "custom_chat_template external_lib override_config.*"), f"{REF}.model.path"],
        "changing the model, its template or its reference",
        off=(None, {}),
        remedy="make the change in a copy of the model's folder",
    ),
    Refuse(
        within(_MODELS, "lora_adapter_path lora.adapter_path") + within("critic.model", "lora_rank lora.rank"),
        "starting from an adapter, or LoRA on the critic",
        options=within("critic.model", "lora.* lora_alpha target_modules exclude_modules"),
    ),
    Refuse([f"{MODEL}.lora.lora_B_init_method"], "LoRA that does not start at zero", off=("zero",)),
    Refuse([f"{MODEL}.lora.type"], "DoRA, or LoRA on a vision tower", off=("lora",), options=[f"{MODEL}.lora.*"]),
    Refuse(
        within(_OPTIMS, "optimizer_impl num_cycles zero_indexed_step weight_decay_incr_style"),
        "another optimizer or schedule",
        off=("torch.optim", 0.5, True, "constant"),
        options=within(_OPTIMS, "muon_* lr_wsd_* use_layer_wise_distributed_optimizer"),
    ),
    Refuse(
        ["reward.reward_manager.source", "reward_model.reward_loop_source"],
        "a reward manager of your own",
        off=(None, "register"),
        options=["reward.reward_manager.module.*", "reward_model.reward_loop_*"],
    ),
    Refuse(["trainer.val_only"], "validation alone", remedy="run `pitstop eval` on the config"),
    Refuse(
        ["skip.*.enable", "trainer.default_hdfs_dir", "trainer.checkpoint_callback_class"],
        "cached rollouts, HDFS or checkpoint callbacks",
        options=["skip.*"],
    ),
]

IRRELEVANT = [
    Ignore(
        within(
            f"{_TRAINED} {ROLLOUT} {REF}",
            "*micro_batch_size *micro_batch_size_per_gpu *use_dynamic_bsz *max_token_len_per_gpu",
        )
        + within(_BACKENDS, "*_offload offload_policy reshard_after_forward entropy_* enable_full_shard")
        + within(_MODELS, "enable_gradient_checkpointing enable_activation_offload tiled_mlp.*")
        + within(_LAYERS, "recompute_* deallocate_pipeline_outputs")
        + within(_OPTIMS, "override_optimizer_config.*offload* override_optimizer_config.overlap_cpu_*")
        + within(ROLLOUT, "gpu_memory_utilization free_cache_engine multi_stage_wake_up layered_summon")
        + within(f"{ACTOR} {REF}", "entropy_checkpointing entropy_from_logits_*")
        + ["data.val_batch_size", "algorithm.filter_groups.max_inflight_gen_batches"],
        shared.MEMORY,
    ),
    Ignore(
        within(
            f"{_TRAINED} {REF} {_MODELS} {_BACKENDS}", "use_remove_padding use_torch_compile pad_* use_fused_kernels"
        )
        + within(_MODELS, "use_liger fused_kernel_options.* use_shm")
        + within(_BACKENDS, "*_implementation forward_prefetch full_determinism use_no_sync_*")
        + within(_LAYERS, "*_fusion attention_backend persist_layer_norm moe_grouped_gemm moe_enable_deepep")
        + within(_LAYERS, "moe_token_dispatcher_type moe_shared_expert_overlap use_flash_attn use_fused_*")
        + within(ROLLOUT, "enable_chunked_prefill enable_prefix_caching max_num_batched_tokens cudagraph_capture_sizes")
        + within(ROLLOUT, "scheduling_policy full_determinism disaggregation.* router_config_path")
        + [f"{ACTOR}.use_prefix_grouper", "trainer.balance_batch"],
        shared.KERNELS,
    ),
    Ignore(
        within(_BACKENDS, "wrap_policy.* use_orig_params fsdp_size *_parallel_size turbo_config.* strategy")
        + within(_MEGATRON, "sequence_parallel dynamic_context_parallel max_seqlen_per_dp_cp_rank")
        + within(_MEGATRON, "use_distributed_optimizer use_megatron_fsdp override_ddp_config.*")
        + within(_LAYERS, "num_layers_in_*_pipeline_stage pipeline_*_layout account_for_*_in_pipeline_split")
        + ["critic.strategy", f"{ACTOR}.model_engine", f"{ROLLOUT}.moe_tensor_parallel_size"]
        + within(_TRAINED, "ulysses_sequence_parallel_size")
        + within(REF, "strategy ulysses_sequence_parallel_size fsdp_config.* megatron.* veomni.* torchtitan.*"),
        shared.LAYOUT,
    ),
    Ignore(
        within(_BACKENDS, "model_dtype mixed_precision.reduce_dtype")
        + within("critic.fsdp critic.megatron", "dtype")
        + within(
            _OPTIMS, "use_precision_aware_optimizer *.use_precision_aware_optimizer main_grads_dtype exp_avg*_dtype"
        )
        + within(_LAYERS, "moe_router_dtype"),
        shared.ROUNDING,
    ),
    Ignore(
        within(_MEGATRON, "*mbridge* *dist_checkpointing* dist_ckpt_* distrib_optim_*")
        + within(_TRAINED, "checkpoint.*")
        + within(_OPTIMS, "use_checkpoint_opt_param_scheduler")
        + within("trainer", "resume_from_path del_local_ckpt_after_load max_critic_ckpt_to_keep esi_redundant_time")
        + within(ROLLOUT, "load_format checkpoint_engine.*"),
        shared.STORAGE,
    ),
    Ignore(
        ["*.trust_remote_code"], "no model's own code is run; `pitstop check` refuses a model that transformers lacks"
    ),
    Ignore(
        [
            "*profiler.*",
            "*.overlong_buffer*.log",
            "data.validation_shuffle",
            *within("trainer", "log_val_generations rollout_data_dir validation_data_dir"),
            *within(ROLLOUT, "disable_log_stats trace.* prometheus.* moe_load_balance_metrics_interval"),
            *within(ACTOR, "calculate_entropy calculate_sum_pi_squared"),
        ],
        shared.LOGGING,
    ),
    Ignore([f"{ROLLOUT}.seed", *within(_BACKENDS, "seed")], shared.SEED),
    Ignore(
        [
            "ray_kwargs.*",
            "transfer_queue.*",
            "hydra.*",
            "*._target_",
            "*.nccl_timeout",
            "*.num_workers",
            *within("trainer", "use_v1 use_legacy_worker_impl ray_wait_register_center_timeout"),
            *within(
                "data", "dataloader_num_workers filter_overlong_prompts_workers use_shm return_raw_* return_full_prompt"
            ),
            *within("data", "image_patch_size return_multi_modal_inputs"),
            "*.router_replay.*",
            *within(ROLLOUT, "mode skip_tokenizer_init"),
            *within("reward.reward_model reward_model", "rollout.* enable_resource_pool n_gpus_per_node nnodes"),
            *within(_TEACHER, "inference.* num_replicas key"),
            *within(_BACKENDS, "forward_only"),
        ],
        "these arrange verl's own processes",
    ),
    Ignore(
        [
            "data.truncation",
            "data.tokenizer",
            "distillation.teacher_key",
            "reward_model.model.external_lib",
            *within(ROLLOUT, "do_sample val_kwargs.do_sample"),
            *within(f"{_TRAINED} {REF}", "rollout_n"),
            "critic.grad_clip",
            *within(_OPTIMS, "total_training_steps"),
            *within(f"{ACTOR}.policy_loss", "clip_cov_* kl_cov_ratio ppo_kl_coef dro_beta tau_pos tau_neg"),
            *within(DISTILL, "topk log_prob_min_clamp distillation_loss_coef"),
            "algorithm.gdpo_*",
        ],
        "verl itself does not read these in a run that can be imported",
    ),
    Ignore(
        within(_OPTIMS, "override_optimizer_config") + within(_MEGATRON, "override_mcore_model_config"),
        "these are empty",
    ),
]
