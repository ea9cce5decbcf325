"""Converts how NeMo RL learns: its batches, advantages, losses and optimizer."""

import math

from pitstop.importers import shared
from pitstop.importers.nemo_rl.running import DTENSOR, MEGATRON, on_megatron, reply_tokens
from pitstop.importers.rules import RecipeSettings, Values, same

_ADVANTAGES = {  # by whether the baseline leaves one out, and whether it is divided by the deviation
    (False, False): "centred",
    (False, True): "standardised",
    (True, False): "leave_one_out",
    (True, True): "leave_one_out_standardised",
}
_OPTIMIZERS = ("torch.optim.AdamW", "transformer_engine.pytorch.optimizers.fused_adam.FusedAdam")
_IMPORTANCE = "loss_fn.truncated_importance_sampling"


def batch(settings: RecipeSettings) -> Values:
    """Converts the sizes of a batch and a mini-batch. NeMo RL counts the latter in samples."""
    prompts, samples = settings["grpo.num_prompts_per_step"], settings["grpo.num_generations_per_prompt"]
    keys = ["grpo.num_prompts_per_step", "policy.train_global_batch_size"]
    mini_batches = shared.mini_batches(settings, keys, prompts * samples, settings[keys[1]] or prompts * samples)
    if prompts % mini_batches:
        settings.refuse(keys, "mini-batches that split a prompt's group of samples")
    if mini_batches > 1 and settings["loss_fn.force_on_policy_ratio"]:
        settings.refuse("loss_fn.force_on_policy_ratio", "a ratio of 1 over several updates in a step")
    return {"rollout.prompts": prompts, "rollout.samples": samples, "algorithm.mini_batches": mini_batches}


def advantage(settings: RecipeSettings) -> Values:
    section = "grpo.adv_estimator"
    if settings.choice(f"{section}.name", {"grpo": "grpo", "reinforce_plus_plus": "reinforce++"}) == "reinforce++":
        settings.differs("Whitening takes the sample variance, and counts the episodes that are left out of the loss.")
        centred = settings[f"{section}.minus_baseline"]
        return {"algorithm.name": "reinforce++", "algorithm.advantage": "centred" if centred else None}
    leaves_one_out, divides = _switch(settings, "use_leave_one_out_baseline"), _switch(settings, "normalize_rewards")
    return {
        "algorithm.name": "grpo",
        "algorithm.advantage": _ADVANTAGES[leaves_one_out, divides],
        "algorithm.advantage_eps": 1e-6 if divides else None,
    }


def _switch(settings: RecipeSettings, name: str) -> bool:
    """Returns a switch of the estimator. Recipes tie it to its namesake in `grpo`, which then counts as carried."""
    value = settings[f"grpo.adv_estimator.{name}"]
    return bool(settings[f"grpo.{name}"] if settings.peek(f"grpo.{name}") == value else value)


def loss(settings: RecipeSettings) -> Values:
    by_sequence = settings["loss_fn.sequence_level_importance_ratios"]
    name = "cispo" if settings["loss_fn.use_cispo"] else "gspo" if by_sequence else "clipped"
    masks = settings.peek("grpo.overlong_filtering") or settings.peek("grpo.seq_logprob_error_threshold")
    if masks and not settings["loss_fn.token_level_loss"]:
        settings.differs("Episodes that are left out of the loss still count in its average over sequences.")
    dual = None if name == "cispo" else settings["loss_fn.ratio_clip_c"]
    return {
        "algorithm.loss": name,
        "algorithm.clip_low": min(float(settings["loss_fn.ratio_clip_min"]), 1.0),
        "algorithm.clip_high": float(settings["loss_fn.ratio_clip_max"]),
        "algorithm.dual_clip": dual and float(dual),
        "algorithm.average": "tokens" if settings["loss_fn.token_level_loss"] else "sequences",
    }


def kl(settings: RecipeSettings) -> Values:
    coefficient = float(settings["loss_fn.reference_policy_kl_penalty"])
    if not coefficient:
        return {"algorithm.kl": 0.0}
    if settings["loss_fn.use_kl_in_reward"]:
        settings.refuse("loss_fn.use_kl_in_reward", "NeMo RL's KL in the advantage of each token")
    settings.choice("loss_fn.kl_input_clamp_value", dict.fromkeys((20.0, None)))
    clamp = settings["loss_fn.kl_output_clamp_value"]
    return {
        "algorithm.kl": coefficient,
        "algorithm.kl_in": "loss",
        "algorithm.kl_estimator": settings.choice("loss_fn.reference_policy_kl_type", same("k3", "k2", "k1")),
        "algorithm.kl_clamp": clamp and float(clamp),
        "algorithm.kl_correction": "sampling" if settings["loss_fn.use_on_policy_kl_approximation"] else "current",
    }


def importance(settings: RecipeSettings) -> Values:
    if not settings["loss_fn.use_importance_sampling_correction"]:
        return {"algorithm.importance": "off"}
    level = "sequence" if settings["loss_fn.sequence_level_importance_ratios"] else "token"
    cap = settings[f"{_IMPORTANCE}_ratio"]
    if cap is None:
        return {"algorithm.importance": level, "algorithm.importance_cap": shared.NO_CAP}
    level = settings.choice(f"{_IMPORTANCE}_type", {"tis": level, "icepop": level, "seq-mask-tis": "sequence_mask"})
    floor = settings[f"{_IMPORTANCE}_ratio_min"]
    if settings[f"{_IMPORTANCE}_type"] == "tis":
        if floor:
            settings.refuse(f"{_IMPORTANCE}_ratio_min", "raising small importance weights to a floor")
        return {"algorithm.importance": level, "algorithm.importance_cap": float(cap)}
    bounds = {"algorithm.importance_cap": float(cap), "algorithm.importance_floor": float(floor or 0)}
    return {"algorithm.importance": level, **bounds}


def dynamic_sampling(settings: RecipeSettings) -> Values:
    if not settings["grpo.use_dynamic_sampling"]:
        return {}
    settings.differs(
        "Dynamic sampling replaces tied groups one by one, and they do not count towards an epoch. A step that runs "
        "out of replacements trains on what it has."
    )
    batches = settings["grpo.dynamic_sampling_max_gen_batches"] * settings["grpo.batch_multiplier"]
    return {"algorithm.resamples": math.ceil(batches) - 1}


def scaling(settings: RecipeSettings) -> Values:
    section = "grpo.reward_scaling"
    if not settings[f"{section}.enabled"]:
        return {}
    if (settings[f"{section}.source_min"], settings[f"{section}.source_max"]) != (0, 1):
        settings.refuse([f"{section}.source_min", f"{section}.source_max"], "scaling from another range than 0 to 1")
    return {"algorithm.reward_range": [float(settings[f"{section}.target_{end}"]) for end in ("min", "max")]}


def shaping(settings: RecipeSettings) -> Values:
    section = "grpo.reward_shaping"
    if not settings[f"{section}.enabled"]:
        return {}
    if (share := settings[f"{section}.stop_properly_penalty_coef"]) is not None:
        if share not in (0, 1):
            settings.refuse(f"{section}.stop_properly_penalty_coef", "paying a truncated reply part of its reward")
        return {"algorithm.truncated_reward": None if share else 0.0, "algorithm.overlong_tokens": 0}
    names = ("max_response_length", "overlong_buffer_length", "overlong_buffer_penalty")
    return shared.overlong_penalty(reply_tokens(settings), *(settings[f"{section}.{name}"] for name in names))


def optimizer(settings: RecipeSettings) -> Values:
    if on_megatron(settings):
        section = f"{MEGATRON}.optimizer"
        settings.choice(f"{section}.optimizer", {"adam": None})
        settings.choice(f"{section}.adam_eps", {1e-8: None})
        betas = [settings[f"{section}.adam_beta{number}"] for number in (1, 2)]
        norm = settings["policy.max_grad_norm"]
        norm = settings[f"{section}.clip_grad"] if f"{section}.clip_grad" in settings.given else norm
        for key in (f"{MEGATRON}.scheduler.{end}_weight_decay" for end in ("start", "end")):
            if settings[key] not in (None, settings[f"{section}.weight_decay"]):
                settings.refuse(key, "a weight decay that changes over the run")
        if settings[f"{section}.weight_decay"]:
            settings.differs(shared.DECAY_ON_MEGATRON)
    else:
        section = "policy.optimizer.kwargs"
        settings.choice("policy.optimizer.name", dict.fromkeys(_OPTIMIZERS))
        settings.choice(f"{section}.eps", {1e-8: None})
        betas, norm = settings[f"{section}.betas"], settings["policy.max_grad_norm"]
    return {
        "trainer.lr": float(settings[f"{section}.lr"]),
        "trainer.betas": [float(beta) for beta in betas],
        "trainer.weight_decay": float(settings[f"{section}.weight_decay"]),
        "trainer.max_grad_norm": float(norm or shared.NO_CAP),
    }


def schedule(settings: RecipeSettings) -> Values:
    """Converts the schedule of the learning rate, which NeMo RL too advances once in each step."""
    return _megatron_schedule(settings) if on_megatron(settings) else _torch_schedule(settings)


def _megatron_schedule(settings: RecipeSettings) -> Values:
    section, lr = f"{MEGATRON}.scheduler", settings.peek(f"{MEGATRON}.optimizer.lr")
    name = settings.choice(f"{section}.lr_decay_style", same("constant", "linear", "cosine"))
    if name != "constant" and settings[f"{section}.lr_decay_iters"] not in (None, settings.peek("grpo.max_num_steps")):
        settings.refuse(f"{section}.lr_decay_iters", "a decay that does not end with the run")
    warmup = settings[f"{section}.lr_warmup_iters"]
    return {
        "trainer.schedule": name,
        "trainer.warmup_steps": warmup,
        "trainer.warmup_from": round(settings[f"{section}.lr_warmup_init"] / lr, 12) if warmup and lr else None,
        "trainer.min_lr_ratio": settings[f"{MEGATRON}.optimizer.min_lr"] / lr if name != "constant" and lr else None,
    }


def _torch_schedule(settings: RecipeSettings) -> Values:
    """Converts a list of PyTorch's schedulers: a linear warm-up, if any, and then a constant rate."""
    given = settings["policy.scheduler"] or settings.under("policy.scheduler") or []
    entries = given if isinstance(given, list) else [given]
    stages = [(each["name"].rpartition(".")[2], each.get("kwargs") or {}) for each in entries if "name" in each]
    first_ends = min((step for each in entries for step in each.get("milestones", [])), default=math.inf)
    values: Values = {"trainer.schedule": "constant", "trainer.warmup_steps": 0}
    if stages and stages[0][0] == "LinearLR":
        warmup = {"start_factor": 1 / 3, "end_factor": 1, "total_iters": 5} | stages[0][1]
        if warmup["end_factor"] == 1 and warmup["total_iters"] <= first_ends:
            values["trainer.warmup_steps"] = warmup["total_iters"]
            values["trainer.warmup_from"] = float(warmup["start_factor"])
            del stages[0]
    if any(name != "ConstantLR" or arguments.get("factor") != 1 for name, arguments in stages):
        keys = [key for key in settings.given if key.startswith("policy.scheduler")]
        settings.refuse(keys, "a schedule other than a linear warm-up and then a constant rate; see trainer.schedule")
    return values


def lora(settings: RecipeSettings) -> Values:
    section = f"{MEGATRON}.peft" if on_megatron(settings) else f"{DTENSOR}.lora_cfg"
    if not settings[f"{section}.enabled"]:
        return {}
    if odd := [key for key in (f"{section}.dropout", f"{section}.exclude_modules") if settings[key]]:
        settings.refuse(odd, "dropout in LoRA, or excluding layers from it; list the others in target_modules")
    if on_megatron(settings):
        settings.differs(shared.LORA_ON_MEGATRON)
        adapts_all, start = False, settings[f"{section}.lora_A_init_method"]
    else:
        adapts_all, start = settings[f"{section}.match_all_linear"], settings[f"{section}.lora_A_init"]
    if start not in ("uniform", "kaiming"):
        settings.differs(shared.XAVIER)
    return {
        "trainer.lora_rank": settings[f"{section}.dim"],
        "trainer.lora_alpha": float(settings[f"{section}.alpha"]),
        "trainer.lora_targets": None if adapts_all else shared.lora_targets(settings[f"{section}.target_modules"]),
    }
