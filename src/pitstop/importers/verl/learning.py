"""Converts what verl learns from and how: its batches, advantages, losses, rewards and optimizer."""

import math

from pitstop.importers import shared
from pitstop.importers.rules import RecipeSettings, Values, matches, same
from pitstop.importers.verl.names import (
    ACTOR,
    CORRECTION,
    DISTILL,
    MODEL,
    OPTIM,
    ROLLOUT,
    distils,
    has_critic,
    newest,
    on_megatron,
)

_ESTIMATORS = {
    "grpo": ("grpo", "standardised"),
    "grpo_vectorized": ("grpo", "standardised"),
    "rloo": ("grpo", "leave_one_out"),
    "rloo_vectorized": ("grpo", "leave_one_out"),
    "gae": ("ppo", None),
    "reinforce_plus_plus": ("reinforce++", None),
    "reinforce_plus_plus_baseline": ("reinforce++", "centred"),
}
_LOSSES = {"vanilla": "clipped"} | same("gspo", "cispo", "dppo_tv", "dppo_kl", "sapo")
_AVERAGES = {
    "token-mean": "tokens",
    "seq-mean-token-mean": "sequences",
    "seq-mean-token-sum": "sum",
    "seq-mean-token-sum-norm": "constant",
}
_KL = {"kl": "k1", "mse": "k2", "low_var_kl": "k3", "k1": "k1", "k2": "k2", "k3": "k3", "abs": "abs"}
_KL |= {"kl+": "k1+", "k1+": "k1+", "mse+": "k2", "k2+": "k2", "low_var_kl+": "k3+", "k3+": "k3+"}
_OLDER_REWARDS = ("reward_model.*", "custom_reward_function.*", "sandbox_fusion.*")
_DAPO_BUFFER = "reward_model.overlong_buffer"  # in the scripts of verl's DAPO recipe, whose manager is `dapo`
_UNLIMITED_RESAMPLES = 100


def response_length(settings: RecipeSettings) -> int:
    return settings[newest(settings, "data.max_response_length", f"{ROLLOUT}.response_length")]


def batch(settings: RecipeSettings) -> Values:
    """Converts the sizes of a batch and a mini-batch, which verl both counts in prompts."""
    keys = ["data.train_batch_size", f"{ACTOR}.ppo_mini_batch_size"]
    prompts, mini_batch = settings[keys[0]], settings[keys[1]]
    mini_batch = mini_batch if keys[1] in settings.given else min(mini_batch, prompts)
    return {
        "rollout.prompts": prompts,
        "algorithm.mini_batches": shared.mini_batches(settings, keys, prompts, mini_batch),
    }


def advantage(settings: RecipeSettings) -> Values:
    if distils(settings):
        return {}
    name, ours = settings.choice("algorithm.adv_estimator", _ESTIMATORS)
    if ours == "standardised" and not settings["algorithm.norm_adv_by_std_in_grpo"]:
        ours = "centred"
    return {
        "algorithm.name": name,
        "algorithm.advantage": ours,
        "algorithm.advantage_eps": 1e-6 if ours == "standardised" else None,
        "algorithm.gamma": None if ours else float(settings["algorithm.gamma"]),
        "algorithm.gae_lambda": float(settings["algorithm.lam"]) if name == "ppo" else None,
    }


def loss(settings: RecipeSettings) -> Values:
    if distils(settings):
        return {}
    name = settings.choice(f"{ACTOR}.policy_loss.loss_mode", _LOSSES)
    if name == "sapo":
        low, high = 1 / settings[f"{ACTOR}.tau_neg"], 1 / settings[f"{ACTOR}.tau_pos"]
    else:
        low, high = _clips(settings, ACTOR)
    dual = float(settings[f"{ACTOR}.clip_ratio_c"]) if name in ("clipped", "dppo_tv", "dppo_kl") else None
    return {"algorithm.loss": name, "algorithm.clip_low": low, "algorithm.clip_high": high, "algorithm.dual_clip": dual}


def _clips(settings: RecipeSettings, section: str) -> tuple[float, float]:
    low, high = (settings[f"{section}.clip_ratio_{side}"] for side in ("low", "high"))
    low, high = (float(settings[f"{section}.clip_ratio"] if each is None else each) for each in (low, high))
    return min(low, 1.0), high  # no ratio is below 0


def average(settings: RecipeSettings) -> Values:
    key = f"{ACTOR}.loss_agg_mode"
    if settings.peek(f"{ACTOR}.policy_loss.loss_mode") == "sapo" and not distils(settings):
        has_other_terms = settings.peek(f"{ACTOR}.use_kl_loss") or settings.peek(f"{ACTOR}.entropy_coeff")
        if has_other_terms and settings[key] != "seq-mean-token-mean":
            settings.refuse(key, "a KL or entropy term that is averaged otherwise than SAPO's loss, over sequences")
        return {"algorithm.average": "sequences"}
    ours = settings.choice(key, _AVERAGES)
    if ours == "constant":
        factor = settings[f"{ACTOR}.loss_scale_factor"]
        if factor is None:
            settings.differs("The loss is divided by rollout.max_tokens, and not by the length of a padded batch.")
        elif factor != response_length(settings):
            settings.refuse(f"{ACTOR}.loss_scale_factor", "a divisor of the loss other than the response length")
    return {"algorithm.average": ours}


def kl(settings: RecipeSettings) -> Values:
    in_loss = settings[f"{ACTOR}.use_kl_loss"] and settings[f"{ACTOR}.kl_loss_coef"]
    in_reward = settings["algorithm.use_kl_in_reward"] and settings["algorithm.kl_ctrl.kl_coef"]
    if not (in_loss or in_reward):
        return {"algorithm.kl": 0.0}
    if in_loss and in_reward:
        settings.refuse([f"{ACTOR}.use_kl_loss", "algorithm.use_kl_in_reward"], "a KL in both the loss and the reward")
    if in_reward:
        settings.choice("algorithm.kl_ctrl.type", {"fixed": None})
    estimator = settings.choice(f"{ACTOR}.kl_loss_type" if in_loss else "algorithm.kl_penalty", _KL)
    return {
        "algorithm.kl": float(in_loss or in_reward),
        "algorithm.kl_in": "loss" if in_loss else "reward",
        "algorithm.kl_estimator": estimator,
        "algorithm.kl_clamp": 10.0 if estimator.startswith("k3") else None,
    }


def importance(settings: RecipeSettings) -> Values:
    level = settings.choice(f"{CORRECTION}.rollout_is", {None: "off", "token": "token", "sequence": "sequence"})
    if level == "off" or not settings[f"{ROLLOUT}.calculate_log_probs"]:
        return {"algorithm.importance": "off"}
    floor, _, cap = str(settings[f"{CORRECTION}.rollout_is_threshold"]).rpartition("_")
    return {
        "algorithm.importance": level,
        "algorithm.importance_cap": float(cap),
        "algorithm.importance_floor": float(floor) if floor else None,
    }


def dynamic_sampling(settings: RecipeSettings) -> Values:
    if not settings["algorithm.filter_groups.enable"]:
        return {}
    metric = settings.choice("algorithm.filter_groups.metric", same("reward", "acc", "score", "seq_reward", None))
    if metric not in ("score", "seq_reward"):
        settings.differs("Dynamic sampling compares a group's rewards, before any overlong penalty.")
    batches = settings["algorithm.filter_groups.max_num_gen_batches"]
    settings.differs(
        "Groups that dynamic sampling replaces do not count towards an epoch. A step that runs out of replacements "
        "trains on what it has."
    )
    if batches <= 0:
        return {"algorithm.resamples": _UNLIMITED_RESAMPLES}
    prompts = settings.peek("data.train_batch_size")
    return {"algorithm.resamples": math.ceil(batches * (settings["data.gen_batch_size"] or prompts) / prompts) - 1}


def critic(settings: RecipeSettings) -> Values:
    """Converts PPO's critic, which in Pitstop starts from the actor's model and is updated as the actor is."""
    if not has_critic(settings):
        if settings["trainer.critic_warmup"] > 1:
            settings.refuse("trainer.critic_warmup", "steps without an update, in a run that has no critic")
        return {}
    if settings["critic.enable"] is False:
        settings.refuse("critic.enable", "GAE without a critic")
    twins = {f"critic.model.{name}": f"{MODEL}.{name}" for name in ("path", "tokenizer_path", "hf_config_path")}
    for name in ("ppo_mini_batch_size", "ppo_epochs", "loss_agg_mode", "loss_scale_factor"):
        twins[f"critic.{name}"] = f"{ACTOR}.{name}"
    for theirs, actors in twins.items():
        if theirs in settings.given and settings[theirs] not in (None, settings.peek(actors)):
            settings.refuse([theirs, actors], "a critic that differs in this from the actor")
    for theirs in (key for key in settings.defaults if key.startswith("critic.optim.") and key != "critic.optim.lr"):
        actors = theirs.replace("critic", ACTOR, 1)
        if settings[theirs] != settings.peek(actors):
            settings.refuse([theirs, actors], "a critic whose optimizer differs from the actor's in more than its rate")
    settings.differs("The critic starts from the actor's model, and its head starts at zero and not at random.")
    return {
        "algorithm.value_lr": float(settings["critic.optim.lr"]),
        "algorithm.value_clip": float(settings["critic.cliprange_value"]),
        "algorithm.value_warmup_steps": max(0, settings["trainer.critic_warmup"] - 1),
    }


def distillation(settings: RecipeSettings) -> Values:
    if not settings["distillation.enabled"]:
        return {}
    wanted = {"loss_mode": ("k1", "kl"), "use_policy_gradient": (True,), "use_task_rewards": (False,)}
    wanted |= {"policy_loss_mode": ("vanilla",)}
    if odd := [f"{DISTILL}.{name}" for name, values in wanted.items() if settings[f"{DISTILL}.{name}"] not in values]:
        settings.refuse(odd, "distillation other than by the policy gradient of k1, without task rewards")
    low, high = _clips(settings, DISTILL)
    clamp = settings[f"{DISTILL}.loss_max_clamp"]
    return {
        "algorithm.name": "distill",
        "algorithm.clip_low": low,
        "algorithm.clip_high": high,
        "algorithm.dual_clip": 3.0,
        "algorithm.kl_clamp": clamp and float(clamp),
    }


def reward(settings: RecipeSettings) -> Values:
    if any(matches(key, _OLDER_REWARDS) and value is not None for key, value in settings.given.items()):
        settings.differs("Rewards follow the recipe's older names too, which verl 0.9.1's main_ppo no longer reads.")
    section = "reward.custom_reward_function"
    if any(settings.given.get(f"custom_reward_function.{name}") for name in ("path", "name")):
        section = "custom_reward_function"
    file = settings[f"{section}.path"]
    has_model = settings[newest(settings, "reward.reward_model.enable", "reward_model.enable")]
    if file:
        if has_model:
            settings.refuse(f"{section}.path", "a reward function that calls verl's reward model; see reward `judge`")
        name = settings[f"{section}.name"] or "compute_score"
        place = file.removeprefix("file://")
        place = place.removeprefix("pkg://").replace("/", ".") if place.startswith("pkg://") else place
        arguments = settings.under(f"{section}.reward_kwargs")
        function = shared.path("reward.functions", f"{place}:{name}")
        return {"reward.functions": [function], "reward.args": {name: arguments} if arguments else None}
    if has_model:
        key = newest(settings, "reward.reward_model.model_path", "reward_model.model.path")
        if not settings[key]:
            settings.refuse(key, "the reward model is not named")
        settings.differs("The reward model runs in one process on the controller's machine, and not in servers.")
        return {"reward.functions": [shared.path("model", settings[key])]}
    sandbox = "sandbox_fusion" if settings.given.get("sandbox_fusion.url") else "reward.sandbox_fusion"
    if url := settings[f"{sandbox}.url"]:
        settings.differs("The reward is verl's own function, which needs `pip install --no-deps verl`.")
        arguments = {"sandbox_fusion_url": url, "memory_limit_mb": settings[f"{sandbox}.memory_limit_mb"] or 1024}
        return {
            "reward.functions": ["verl.utils.reward_score:default_compute_score"],
            "reward.args": {"default_compute_score": arguments},
            "reward.concurrency": settings[f"{sandbox}.max_concurrent"],
        }
    settings.differs(
        "The reward `verl` asks for the same form of answer and pays the same as verl does for each data_source, but "
        "accepts more ways to write a formula. With verl installed, verl.utils.reward_score:default_compute_score is "
        "its own."
    )
    return {"reward.functions": ["verl"]}


def overlong(settings: RecipeSettings) -> Values:
    manager = newest(settings, "reward.reward_manager.name", "reward_model.reward_manager")
    older = any(key.startswith("reward_model.reward_kwargs.") for key in settings.given)
    section = "reward_model.reward_kwargs" if older else "reward.reward_kwargs"
    is_dapo = settings.choice(manager, {"naive": False, "prime": False, "batch": False, "dapo": True})
    if settings[f"{_DAPO_BUFFER}.enable"] and (is_dapo or manager not in settings.given):
        buffer, factor = (settings[f"{_DAPO_BUFFER}.{name}"] for name in ("len", "penalty_factor"))
        return shared.overlong_penalty(response_length(settings), settings["data.max_response_length"], buffer, factor)
    if not (is_dapo and settings[f"{section}.overlong_buffer_cfg.enable"]):
        return {"algorithm.overlong_tokens": 0}
    buffer, factor = (settings[f"{section}.overlong_buffer_cfg.{name}"] for name in ("len", "penalty_factor"))
    return shared.overlong_penalty(response_length(settings), settings[f"{section}.max_resp_len"], buffer, factor)


def optimizer(settings: RecipeSettings) -> Values:
    settings.choice(f"{OPTIM}.optimizer", dict.fromkeys(("AdamW", "adamw", "adam")))
    if on_megatron(settings) and settings[f"{OPTIM}.weight_decay"]:
        settings.differs(shared.DECAY_ON_MEGATRON)
    if on_megatron(settings) and settings[f"{OPTIM}.betas"] != settings.defaults[f"{OPTIM}.betas"]:
        settings.differs("AdamW takes the recipe's betas, which verl 0.9.1 does not pass on to Megatron.")
    norm = settings[f"{OPTIM}.clip_grad"]
    if f"{OPTIM}.clip_grad" not in settings.given and settings[f"{ACTOR}.grad_clip"] != norm:
        norm = settings[f"{ACTOR}.grad_clip"]
        settings.differs("The gradient is clipped as actor.grad_clip says, which verl 0.9.1 no longer reads.")
    return {
        "trainer.lr": float(settings[f"{OPTIM}.lr"]),
        "trainer.betas": [float(beta) for beta in settings[f"{OPTIM}.betas"]],
        "trainer.weight_decay": float(settings[f"{OPTIM}.weight_decay"]),
        "trainer.max_grad_norm": float(norm),
    }


def schedule(settings: RecipeSettings) -> Values:
    """Converts the schedule of the learning rate, which verl too advances once in each step."""
    lr, steps = settings.peek(f"{OPTIM}.lr"), settings.peek("trainer.total_training_steps")
    if on_megatron(settings):
        name = settings.choice(f"{OPTIM}.lr_decay_style", same("constant", "linear", "cosine"))
        decay = settings[f"{OPTIM}.lr_decay_steps"] or steps
        if name != "constant" and decay != steps:
            settings.refuse(f"{OPTIM}.lr_decay_steps", "a decay that does not end with the run")
        steps = decay
        start = lr and settings[f"{OPTIM}.lr_warmup_init"] / lr
        floor = None if name == "constant" else lr and settings[f"{OPTIM}.min_lr"] / lr
    else:
        key = newest(settings, f"{OPTIM}.lr_scheduler_type", f"{OPTIM}.warmup_style")
        name, start = settings.choice(key, same("constant", "cosine")), 0.0
        floor = None if name == "constant" else settings[f"{OPTIM}.min_lr_ratio"]
    warmup = settings[f"{OPTIM}.lr_warmup_steps"] or 0
    if warmup <= 0:
        ratio = settings[f"{OPTIM}.lr_warmup_steps_ratio"]
        if ratio and not steps:
            reason = "a warm-up as a share of a run whose steps are not known; give lr_warmup_steps"
            settings.refuse(f"{OPTIM}.lr_warmup_steps_ratio", reason)
        warmup = int(ratio * steps) if ratio and steps else 0
    return {
        "trainer.schedule": name,
        "trainer.warmup_steps": warmup,
        "trainer.warmup_from": float(start) if warmup else None,
        "trainer.min_lr_ratio": float(floor) if floor else None,
    }
