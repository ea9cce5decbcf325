"""Converts what NeMo RL runs on and keeps: its model, lengths, sampling, GPUs and folder."""

from pitstop.config.layout import ReplicaLayout
from pitstop.importers import shared
from pitstop.importers.rules import RecipeSettings, Values, same

DTENSOR, MEGATRON, GENERATION = "policy.dtensor_cfg", "policy.megatron_cfg", "policy.generation"
VLLM, SGLANG, MCORE = f"{GENERATION}.vllm_cfg", f"{GENERATION}.sglang_cfg", f"{GENERATION}.mcore_generation_config"
_CONTEXTS = {"vllm": f"{VLLM}.max_model_len", "sglang": f"{SGLANG}.context_length"}
_CONTEXTS |= {"megatron": f"{MCORE}.max_model_len"}
_NOT_PASSED_ON = ("moe_backend", "kernel_config", "kv_cache_memory_bytes", "speculative_config")  # the table says why


def on_megatron(settings: RecipeSettings) -> bool:
    return bool(settings.peek(f"{MEGATRON}.enabled"))


def engine_of(settings: RecipeSettings) -> str:
    return str(settings.peek(f"{GENERATION}.backend"))


def model(settings: RecipeSettings) -> Values:
    name = settings["policy.model_name"]
    if not name:
        settings.refuse("policy.model_name", "a recipe that names no model")
    elif " " in name and not name.startswith(("/", ".", "~")):
        settings.differs("`model` is the recipe's placeholder. Name your own copy of the model.")
    shared.longer_context(settings, "policy.hf_config_overrides.max_position_embeddings")
    return shared.model(name, settings["policy.tokenizer.name"])


def template_args(settings: RecipeSettings) -> Values:
    return {"data.template_args": settings.under("policy.tokenizer.chat_template_kwargs") or None}


def _context(settings: RecipeSettings) -> int:
    engines = [_CONTEXTS[engine_of(settings)]] if engine_of(settings) in _CONTEXTS else []
    return min(filter(None, (settings[key] for key in ["policy.max_total_sequence_length", *engines])))


def reply_tokens(settings: RecipeSettings) -> int:
    return min(settings[f"{GENERATION}.max_new_tokens"] or _context(settings), _context(settings))


def lengths(settings: RecipeSettings) -> Values:
    """Converts the limits on tokens. In NeMo RL a prompt and its reply share one, and a longer prompt leaves less."""
    context, reply = _context(settings), reply_tokens(settings)
    prompt = min(settings["data.max_input_seq_length"] or context, context) - 1
    settings.differs(f"A prompt of over {prompt} tokens is skipped. In NeMo RL it takes a place in its batch, masked.")
    return {
        "data.max_prompt_tokens": prompt,
        "rollout.max_tokens": reply,
        "environment.max_tokens": context if prompt + reply > context else None,
    }


def sampling(settings: RecipeSettings) -> Values:
    return {
        "rollout.temperature": float(settings[f"{GENERATION}.temperature"]),
        **shared.truncation(settings, "rollout", settings[f"{GENERATION}.top_p"], settings[f"{GENERATION}.top_k"]),
    }


def stops(settings: RecipeSettings) -> Values:
    return {
        "rollout.stop": settings[f"{GENERATION}.stop_strings"] or None,
        "rollout.stop_tokens": settings[f"{GENERATION}.stop_token_ids"] or None,
    }


def length_of_run(settings: RecipeSettings) -> Values:
    settings.differs("An epoch uses every task. NeMo RL leaves out those that do not fill its last batch.")
    return {"epochs": min(settings["grpo.max_num_epochs"], 1_000_000), "steps": settings["grpo.max_num_steps"]}


def staleness(settings: RecipeSettings) -> Values:
    if any(key.startswith("async_rl.") for key in settings.given):
        return _single_controller(settings)
    section = "grpo.async_grpo"
    if not settings[f"{section}.enabled"]:
        return {}
    in_flight = settings[f"{section}.in_flight_weight_updates"]
    if not in_flight:
        settings.differs("A refit does not wait for running requests; they go on with the new weights.")
    keeps = in_flight and not settings[f"{section}.recompute_kv_cache_after_weight_updates"]
    return {
        "algorithm.max_staleness": settings[f"{section}.max_trajectory_age_steps"],
        "refit.in_flight": "keep" if keeps else "recompute",
    }


def _single_controller(settings: RecipeSettings) -> Values:
    """Converts the sampler of NeMo RL's newer asynchronous trainer, which bounds how far generation runs ahead."""
    bounds = {"in_order": "lookahead"} | dict.fromkeys(("windowed", "ready_first", "weight_fifo"), "staleness")
    versions = settings[f"async_rl.sampler.max_{settings.choice('async_rl.sampler.name', bounds)}_versions"]
    if versions:
        settings.differs("A batch takes the earliest groups that have finished. None is too old, and none is dropped.")
    keeps = versions and not settings["async_rl.recompute_kv_cache_after_weight_updates"]
    return {"algorithm.max_staleness": versions, "refit.in_flight": "keep" if keeps else "recompute"}


def _gpus(settings: RecipeSettings) -> tuple[int, int]:
    """Returns the trainer's GPUs and the engines'. Engines that are not colocated take theirs from the cluster's."""
    nodes, each = settings["cluster.num_nodes"], settings["cluster.gpus_per_node"]
    if settings[f"{GENERATION}.colocated.enabled"]:
        return nodes * each, nodes * each
    section = f"{GENERATION}.colocated.resources"
    engines = (settings[f"{section}.num_nodes"] or 1) * (settings[f"{section}.gpus_per_node"] or each)
    if engines >= nodes * each:
        settings.refuse([f"{section}.num_nodes", f"{section}.gpus_per_node"], "engines that leave the trainer no GPU")
    return max(nodes * each - engines, 1), engines


def trainer(settings: RecipeSettings) -> Values:
    ranks = _gpus(settings)[0]
    values = {"trainer.ranks": ranks, "cluster.launcher": "ray" if settings["cluster.num_nodes"] > 1 else None}
    if not settings[f"{MEGATRON}.enabled"]:
        if not settings[f"{DTENSOR}.enabled"]:
            settings.refuse([f"{DTENSOR}.enabled", f"{MEGATRON}.enabled"], "a recipe that enables no trainer")
        cp, ep = (shared.above_one(settings[f"{DTENSOR}.{way}_parallel_size"]) for way in ("context", "expert"))
        return {"trainer.backend": "fsdp", **values, "trainer.cp": cp, "trainer.ep": ep}
    return {"trainer.backend": "megatron", **values, **shared.megatron_layout(settings, MEGATRON, ranks)}


def router(settings: RecipeSettings) -> Values:
    return {"trainer.freeze_router": settings[f"{MEGATRON}.freeze_moe_router"]} if on_megatron(settings) else {}


def engine(settings: RecipeSettings) -> Values:
    name = settings.choice(f"{GENERATION}.backend", same("vllm", "sglang", "megatron"))
    megatron = MCORE if settings.peek(f"{MCORE}.tensor_model_parallel_size") else MEGATRON
    sizes = {"vllm": f"{VLLM}.tensor_parallel_size", "sglang": f"{SGLANG}.tp_size"}
    key = sizes.get(name, f"{megatron}.tensor_model_parallel_size")
    return {
        "engine.backend": name,
        **shared.servers(settings, [key], "engine", _gpus(settings)[1], _layout(settings, name, settings[key])),
        "cluster.colocate": bool(settings[f"{GENERATION}.colocated.enabled"]),
    }


def _layout(settings: RecipeSettings, engine: str, tp: int) -> ReplicaLayout:
    """Returns a server's layout. vLLM's EP spans several groups of `tp` ranks, and SGLang's `tp` spans its groups."""
    if engine == "vllm":
        ep = max(settings[f"{VLLM}.expert_parallel_size"], tp if settings[f"{VLLM}.enable_expert_parallel"] else 1)
        return ReplicaLayout(tp, max(1, ep // tp), ep)
    if engine == "sglang":
        dp = settings[f"{SGLANG}.dp_size"]
        return ReplicaLayout(tp // dp, dp, settings[f"{SGLANG}.ep_size"])
    return ReplicaLayout(tp)


def engine_args(settings: RecipeSettings) -> Values:
    args: Values = {}
    if engine_of(settings) == "sglang" and settings[f"{SGLANG}.disable_cuda_graph"]:
        args["disable_cuda_graph"] = True
    if engine_of(settings) == "vllm":
        args = settings.under(f"{GENERATION}.vllm_kwargs", but=_NOT_PASSED_ON)
        if settings[f"{VLLM}.enforce_eager"]:
            args["enforce_eager"] = True
    return {"engine.args": {name: value for name, value in args.items() if value is not None} or None}


def precision(settings: RecipeSettings) -> Values:
    dtype = settings.choice("policy.precision", shared.DTYPES)
    key = {"vllm": f"{VLLM}.precision", "sglang": f"{SGLANG}.dtype"}.get(engine_of(settings))
    quantization = key and settings.choice(key, {settings["policy.precision"]: None, None: None, "fp8": "fp8"})
    return {"dtype": dtype, "engine.quantization": quantization}


def variables(settings: RecipeSettings) -> Values:
    tables = {"trainer.env": MEGATRON if on_megatron(settings) else DTENSOR}
    tables |= {"engine.env": VLLM} if engine_of(settings) == "vllm" else {}
    found = {ours: settings.under(f"{theirs}.env_vars", but=["NRL_"]) for ours, theirs in tables.items()}
    return {ours: {name: str(value) for name, value in each.items()} or None for ours, each in found.items()}


def checkpoints(settings: RecipeSettings) -> Values:
    values = {"out": shared.path("out", settings["checkpointing.checkpoint_dir"])}
    if not settings["checkpointing.enabled"]:
        return values | {"checkpoint_every": 0}
    keep = settings["checkpointing.keep_top_k"] or shared.KEEP_ALL
    return values | {"checkpoint_every": settings["checkpointing.save_period"], "keep_checkpoints": keep}


def trackers(settings: RecipeSettings) -> Values:
    if others := [name for name in ("mlflow", "swanlab") if settings[f"logger.{name}_enabled"]]:
        settings.differs(f"Nothing is sent to {' or '.join(others)}.")
    return {"trackers": [name for name in ("tensorboard", "wandb") if settings[f"logger.{name}_enabled"]]}
