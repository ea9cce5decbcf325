"""Holds the rows of NeMo RL's table for the settings that are irrelevant here, or unsupported."""

from pitstop.importers import shared
from pitstop.importers.nemo_rl.running import DTENSOR, GENERATION, MCORE, MEGATRON, SGLANG, VLLM, engine_of, on_megatron
from pitstop.importers.rules import OFF, Ignore, Refuse, Rule, within

_TRAINERS = f"{DTENSOR} {MEGATRON}"
_ADAM, _AUTOMODEL = f"{MEGATRON}.optimizer", f"{DTENSOR}.automodel_kwargs"

UNUSED: list[Rule] = [
    Ignore([f"{MEGATRON}.*"], "the trainer is not Megatron", lambda settings: not on_megatron(settings)),
    Ignore(
        [f"{DTENSOR}.*", "policy.optimizer.*", "policy.scheduler.*"],
        "the trainer is Megatron, which has its own optimizer",
        on_megatron,
    ),
    Ignore(
        within(GENERATION, "vllm_cfg.* vllm_kwargs.*"),
        "the engine is not vLLM",
        lambda settings: engine_of(settings) != "vllm",
    ),
    Ignore([f"{SGLANG}.*"], "the engine is not SGLang", lambda settings: engine_of(settings) != "sglang"),
    Ignore([f"{MCORE}.*"], "the engine is not Megatron", lambda settings: engine_of(settings) != "megatron"),
    Ignore(within(GENERATION, "trtllm_* dynamo_cfg.*"), "these are for engines that Pitstop does not run"),
    Ignore(["*.env_vars.NRL_*", "env.math.num_workers"], "these are for NeMo RL's own processes"),
    Ignore(
        within(f"{GENERATION}.vllm_kwargs", "moe_backend kernel_config.* kv_cache_memory_bytes"),
        "Pitstop chooses kernels that it can refit, and the size of the KV cache",
    ),
    Refuse(
        [f"{GENERATION}.vllm_kwargs.speculative_config.*", f"{MCORE}.num_speculative_tokens"],
        "speculative decoding",
        changes_result=False,
    ),
]

REFUSED = [
    Refuse(
        [f"{VLLM}.pipeline_parallel_size", f"{SGLANG}.pp_size"],
        "pipeline parallelism inside an engine",
        off=(None, 1),
        changes_result=False,
    ),
    Refuse(
        within("ppo distillation sft dpo rm on_policy_distillation", "*"),
        "NeMo RL's PPO, distillation and supervised trainers",
        off=(None,),
        options=within("value value_loss_fn teacher", "*") + within("loss_fn", "kl_type mixed_kl_* zero_outside_topk"),
        remedy="Pitstop's own are in docs/algorithms.md",
    ),
    Refuse(
        ["env.should_use_nemo_gym", "grpo.max_rollout_turns"],
        "NeMo Gym, and environments of several turns",
        off=(None, False, 1),
        options=["env.nemo_gym.*", "env.should_log_nemo_gym_responses"],
        remedy="see docs/environments.md",
    ),
    Refuse([f"{MEGATRON}.peft.lora_B_init_method"], "LoRA that does not start at zero", off=("zero",)),
    Refuse(["env.math.*"], "another verifier in the math environment", off=(None, {}, "math")),
    Refuse(["env.reward_model.checkpoint_path"], "a reward model's weights from a checkpoint"),
    Refuse(["async_rl.sampler.sample_freshest_first"], "training on the newest samples first"),
    Refuse(
        ["data.use_multiple_dataloader"],
        "a data loader of your own",
        options=within("data", "custom_dataloader num_prompts_per_dataloader"),
    ),
    Refuse(
        within("grpo", "advantage_clip_* invalid_tool_call_advantage malformed_thinking_advantage")
        + within("grpo", "zero_variance_prompt_filtering adv_estimator.reward_weights")
        + within("reward_penalties", "penalize_*"),
        "clipping or replacing advantages, and penalties for a reply's form",
        off=(None, False),
        options=["reward_penalties.token_ids.*"],
    ),
    Refuse(within("loss_fn", "disable_ppo_ratio positive_example_nll_weight"), "REINFORCE's loss, or an added NLL"),
    Refuse(["grpo.stop_at_validation_metric"], "stopping at a validation score", options=["grpo.stop_at_validation_*"]),
    Refuse([f"{GENERATION}.bad_words"], "forbidding words in sampling"),
    Refuse([f"{VLLM}.logprobs_mode"], "an engine's raw logprobs", off=(None, "processed_logprobs")),
    Refuse(
        within(VLLM, "is_mx kv_cache_dtype quantization_ignored_layer_kws num_*_layers_in_bf16"),
        "MXFP8, an FP8 cache, or FP8 in only some layers",
        off=(*OFF, "auto"),
    ),
    Refuse(
        [f"{MEGATRON}.fp8_cfg.enabled", "policy.quant_cfg", *within(GENERATION, "quant_cfg real_quant")],
        "quantised training",
        options=[f"{MEGATRON}.fp8_cfg.*", "policy.quant_*", "policy.disable_modelopt_*", f"{GENERATION}.real_quant_*"],
    ),
    Refuse(
        ["policy.draft.enabled", f"{MEGATRON}.mtp_num_layers"],
        "training a draft model, or multi-token prediction",
        options=["policy.draft.*", f"{MEGATRON}.mtp_*"],
    ),
    Refuse(
        within(MEGATRON, "moe_router_load_balancing_type moe_router_bias_update_rate moe_aux_loss_coeff")
        + within("policy", "hf_config_overrides.*router_aux_loss_coef *.backend.fake_balanced_gate"),
        "balancing an MoE's router",
        off=(*OFF, "none"),
        options=[f"{MEGATRON}.moe_router_enable_expert_bias"],
    ),
    Refuse(within(MCORE, "moe_router_num_groups moe_router_group_topk"), "routing otherwise in the engine"),
    Refuse(
        within("policy", "hf_config_overrides.* tokenizer.chat_template megatron_cfg.model_overrides.*"),
        "changing the model or its template",
        off=(None, {}),
        remedy="make the change in a copy of the model's folder",
    ),
    Refuse(["*.freeze_config.freeze_language_model"], "freezing the language model", options=["*.freeze_config.*"]),
    Refuse([f"{MEGATRON}.scheduler.weight_decay_incr_style"], "a schedule of weight decay", off=("constant",)),
]

IRRELEVANT = [
    Ignore(
        within("policy", "train_micro_batch_size generation_batch_size logprob_*_size offload_optimizer_for_logprob")
        + within("policy", "activation_checkpointing_enabled dynamic_batching.* sequence_packing.*")
        + within("policy", "make_sequence_length_divisible_by dtensor_cfg.moe_parallelizer.*")
        + within(f"{_TRAINERS} {MCORE}", "activation_checkpointing cpu_offload clear_cache_every_n_steps")
        + within(MEGATRON, "recompute_* *offload* empty_unused_memory_level defer_fp32_logits *fused_linear_logprobs*")
        + within(_ADAM, "overlap_cpu_optimizer_d2h_h2d")
        + within(f"{VLLM} {SGLANG} {MCORE}", "gpu_memory_utilization mem_fraction_static buffer_*"),
        shared.MEMORY,
    ),
    Ignore(
        within(MEGATRON, "*_fusion use_fused_* cuda_graph_* attention_backend moe_grouped_gemm moe_enable_deepep")
        + within(MEGATRON, "moe_token_dispatcher_type moe_flex_* moe_hybridep_* moe_shared_expert_overlap")
        + within(_AUTOMODEL, "attn_implementation force_hf use_liger_kernel use_sdpa_patching backend.*")
        + within("policy", "optimizer.kwargs.foreach optimizer.kwargs.fused *.use_triton tokenizer.use_fastokens")
        + within(VLLM, "use_deep_gemm enable_prefix_caching")
        + within(SGLANG, "disable_piecewise_cuda_graph max_running_requests")
        + within(MCORE, "*cuda_graph* block_size_tokens enable_* max_tokens kv_cache_* materialize_* unified_memory_*")
        + within(MCORE, "transformer_impl inference_grouped_gemm_backend"),
        shared.KERNELS,
    ),
    Ignore(
        within(DTENSOR, "tensor_parallel_size custom_parallel_plan")
        + within(f"{MCORE} {MEGATRON}.peft", "expert_model_parallel_size a2a_experimental")
        + within(f"{_TRAINERS} {MCORE}", "sequence_parallel")
        + within(MEGATRON, "expert_tensor_parallel_size num_layers_in_* distributed_data_parallel_config.*")
        + within(_ADAM, "use_distributed_optimizer"),
        shared.LAYOUT,
    ),
    Ignore(
        within(_ADAM, "bf16 fp16 params_dtype use_precision_aware_optimizer")
        + within("policy.optimizer.kwargs", "exp_avg*_dtype master_weights store_param_remainders")
        + within(f"{MEGATRON} {MCORE}", "moe_router_dtype pipeline_dtype peft.lora_dtype"),
        shared.ROUNDING,
    ),
    Ignore(
        within("checkpointing", "model_save_format save_consolidated save_optimizer checkpoint_must_save_by")
        + within(MEGATRON, "checkpoint.* force_reconvert_from_hf converter_type")
        + within("policy", "*refit* *.load_format *.reset_encoder_cache_* *.sglang_cfg.model_path"),
        shared.STORAGE,
    ),
    Ignore(
        [
            "logger.*",
            "async_rl.diagnostics",
            "*.moe_per_layer_logging",
            "grpo.debug_payload_metrics",
            *within(VLLM, "*_logger* use_tqdm"),
        ],
        shared.LOGGING,
    ),
    Ignore(
        within("async_rl", "rollout_failure.* stall_watchdog.* generation_* max_*_prompts max_*_rollouts min_groups_*"),
        "Pitstop has its own bounds on requests in flight, and its own retries and health checks",
    ),
    Ignore([f"{SGLANG}.random_seed"], shared.SEED),
    Ignore(
        [
            "data_plane.*",
            "policy.router_replay.*",
            "*.num_workers",
            "*port_range_*",
            "cluster.segment_size",
            "env.reward_model.*",
            *within(_TRAINERS, "_v2 use_gloo_process_groups"),
            *within(VLLM, "async_engine distributed_executor_backend skip_tokenizer_init cap_max_tokens_to_context"),
            *within(SGLANG, "sglang_*_config.* skip_server_warmup allow_auto_truncate"),
            *within(f"{GENERATION} {VLLM} {MCORE}", "expose_http_server parsers use_async_rollouts"),
            *within("grpo", "skip_reference_policy_* calculate_advantages_on_gpu async_grpo.max_*_failures async_grpo"),
        ],
        "these arrange NeMo RL's own processes",
    ),
    Ignore(
        ["env.*", f"{VLLM}.limit_mm_per_prompt.*", "policy.tokenizer.video.*", "grpo.deduplicate_multimodal_data"],
        "these are for environments and media that no dataset of an imported run has",
    ),
    Ignore(
        [
            *within("data", "dataset_name prompt_file add_system_prompt"),
            "*.sgd_momentum",
            "*.dropout_position",
            _AUTOMODEL,
        ],
        "NeMo RL itself does not read these in a run that can be imported",
    ),
]
