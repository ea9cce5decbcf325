"""Converts what verl runs on and keeps: its model, data, sampling, validation, GPUs and folder."""

import math
from typing import Any

from pitstop.config.layout import ReplicaLayout
from pitstop.importers import shared
from pitstop.importers.rules import RecipeSettings, Values, same, within
from pitstop.importers.verl.learning import response_length
from pitstop.importers.verl.names import ACTOR, MODEL, ROLLOUT, distils, newest, on_megatron

_ENGINES = same("vllm", "sglang")
_EAGER = {"vllm": "enforce_eager", "sglang": "disable_cuda_graph"}
_SEQUENCES = {"vllm": "max_num_seqs", "sglang": "max_running_requests"}
_CONTEXTS = [f"{ROLLOUT}.max_model_len", f"{ROLLOUT}.engine_kwargs.vllm.max_model_len"]
_TEACHERS, _TP = "distillation.teacher_models", "tensor_model_parallel_size"
_DP, _EP = "data_parallel_size", "expert_parallel_size"
_OTHER_FSDPS = f"{ACTOR}.veomni {ACTOR}.fsdp_config.turbo_config.distributed"

# Each of verl's trainers has names of its own for these.
FSDP_CP = within(f"{ACTOR} {ACTOR}.fsdp_config", "ulysses_sequence_parallel_size")
FSDP_CP += within(_OTHER_FSDPS, "ulysses_parallel_size")
FSDP_EP = within(_OTHER_FSDPS, _EP)
REPLAY_MODES = within(f"{ACTOR} {ACTOR}.megatron {ACTOR}.veomni", "router_replay.mode")


def model(settings: RecipeSettings) -> Values:
    name = settings[f"{MODEL}.path"]
    if not name:
        settings.refuse(f"{MODEL}.path", "a recipe that names no model")
    if on_megatron(settings) and settings.given.get(f"{ACTOR}.megatron.use_dist_checkpointing"):
        settings.differs("The run starts from the weights of `model`, and not from those in dist_checkpointing_path.")
    if settings[f"{MODEL}.hf_config_path"] not in (None, name):
        settings.refuse(f"{MODEL}.hf_config_path", "a config from elsewhere; put it in a copy of the model's folder")
    shared.longer_context(settings, f"{MODEL}.override_config.max_position_embeddings")
    _check_local(settings, f"{MODEL}.path", name)
    return shared.model(name, settings[f"{MODEL}.tokenizer_path"])


def _check_local(settings: RecipeSettings, key: str, value: Any) -> None:
    if "://" in str(value):
        settings.refuse(key, "a file on remote storage; copy it to a folder")


def _files(settings: RecipeSettings, theirs: str) -> list[str]:
    files = settings[theirs] if isinstance(settings[theirs], list) else [settings[theirs]]
    if None in files:
        settings.refuse(theirs, "no file is named")
    _check_local(settings, theirs, files)
    return [shared.path("data.train", file) for file in files]


def tasks(settings: RecipeSettings) -> Values:
    return {"data.train": _files(settings, "data.train_files"), "data.prompt_column": settings["data.prompt_key"]}


def images(settings: RecipeSettings) -> Values:
    if "data.image_key" not in settings.given and not settings[f"{ACTOR}.freeze_vision_tower"]:
        return {}
    column = settings["data.image_key"]  # verl takes data that lacks this column, and so does Pitstop's own default
    return {
        "data.image_column": None if column == "images" else column,
        "trainer.freeze_tower": settings[f"{ACTOR}.freeze_vision_tower"],
    }


def template_args(settings: RecipeSettings) -> Values:
    return {"data.template_args": settings.under("data.apply_chat_template_kwargs") or None}


def lengths(settings: RecipeSettings) -> Values:
    prompt, reply = settings["data.max_prompt_length"], response_length(settings)
    room = settings[f"{ROLLOUT}.prompt_length"] or prompt
    if not settings["data.filter_overlong_prompts"] or room < prompt:
        settings.differs(f"A prompt of over {room} tokens is skipped, and never cut. `pitstop check` counts those.")
    prompt = min(prompt, room) if settings["data.filter_overlong_prompts"] else room
    context = min(filter(None, (settings[key] for key in _CONTEXTS)), default=math.inf)
    return {
        "data.max_prompt_tokens": prompt,
        "rollout.max_tokens": reply,
        "environment.max_tokens": context if context < prompt + reply else None,
    }


def sampling(settings: RecipeSettings) -> Values:
    top_p, top_k = settings[f"{ROLLOUT}.top_p"], settings[f"{ROLLOUT}.top_k"]
    truncation = shared.truncation(settings, "rollout", top_p, top_k)
    if top_p < 1 or truncation["rollout.top_k"]:
        settings.differs("The trainer renormalises over the tokens that top-p and top-k kept. verl's does not.")
    return {"rollout.temperature": float(settings[f"{ROLLOUT}.temperature"]), **truncation}


def validation(settings: RecipeSettings) -> Values:
    every, at_start = settings["trainer.test_freq"], settings["trainer.val_before_train"]
    if every <= 0 and not at_start:
        return {}
    if every <= 0 and "data.train_files" in settings.given and "data.val_files" not in settings.given:
        settings.differs("Nothing is evaluated, since the recipe names no data.val_files. See data.eval.")
        return {}
    if every <= 0 or not at_start:
        settings.differs("The model is evaluated both before the first step and after the last.")
    section = f"{ROLLOUT}.val_kwargs"
    values = {"data.eval": _files(settings, "data.val_files"), "eval.every": max(every, 0)}
    temperature = float(settings[f"{section}.temperature"])  # verl follows it whatever `do_sample` says
    if not temperature:
        return values | {"eval.temperature": 0.0}  # further greedy samples would be the same
    truncation = shared.truncation(settings, "eval", settings[f"{section}.top_p"], settings[f"{section}.top_k"])
    return values | {"eval.samples": settings[f"{section}.n"], "eval.temperature": temperature, **truncation}


def length_of_run(settings: RecipeSettings) -> Values:
    settings.differs("An epoch uses every task. verl leaves out those that do not fill its last batch.")
    return {"epochs": settings["trainer.total_epochs"], "steps": settings["trainer.total_training_steps"]}


def folder(settings: RecipeSettings) -> Values:
    out = settings["trainer.default_local_dir"]
    if not out:
        out = f"checkpoints/{settings['trainer.project_name']}/{settings['trainer.experiment_name']}"
    if settings["trainer.resume_mode"] == "resume_path":
        reason = "resuming from verl's checkpoint; merge it into a Hugging Face folder, and name that as the model"
        settings.refuse("trainer.resume_mode", reason)
    elif settings["trainer.resume_mode"] == "disable":
        settings.differs("If `out` holds this run already, it resumes.")
    return {"out": shared.path("out", out)}


def checkpoints(settings: RecipeSettings) -> Values:
    every = max(settings["trainer.save_freq"], 0)
    keep = settings["trainer.max_actor_ckpt_to_keep"] or shared.KEEP_ALL if every else None
    return {"checkpoint_every": every, "keep_checkpoints": keep}


def trackers(settings: RecipeSettings) -> Values:
    if "trainer.logger" not in settings.given:
        settings.differs("Nothing is sent to Weights & Biases, since the recipe does not ask for that. See trackers.")
        return {}
    names = settings["trainer.logger"]
    names = [names] if isinstance(names, str) else names
    if others := [name for name in names if name not in ("console", "file", "wandb", "tensorboard")]:
        settings.differs(f"Nothing is sent to {' or '.join(others)}.")
    return {"trackers": [name for name in names if name in ("wandb", "tensorboard")]}


def _gpus(settings: RecipeSettings) -> int:
    return settings["trainer.nnodes"] * settings["trainer.n_gpus_per_node"]


def trainer(settings: RecipeSettings) -> Values:
    settings.choice("model_engine", dict.fromkeys(("dp", "megatron", "veomni", "torchtitan")))
    strategies = ("fsdp", "fsdp2", "fsdp_turbo", "megatron", "veomni", "torchtitan")
    if f"{ACTOR}.strategy" in settings.given:  # by default it follows `model_engine`
        settings.choice(f"{ACTOR}.strategy", dict.fromkeys(strategies))
    ranks = _gpus(settings)
    values = {"trainer.ranks": ranks, "cluster.launcher": "ray" if settings["trainer.nnodes"] > 1 else None}
    if on_megatron(settings) and not settings.given.get("data.image_key"):
        return {"trainer.backend": "megatron", **values, **shared.megatron_layout(settings, f"{ACTOR}.megatron", ranks)}
    if on_megatron(settings):
        settings.differs("The trainer is FSDP2, with no tensor or pipeline parallelism, as Megatron takes no images.")
        cp, ep = (settings[f"{ACTOR}.megatron.{way}_parallel_size"] for way in ("context", "expert_model"))
        return {"trainer.backend": "fsdp", **values, "trainer.cp": cp, "trainer.ep": ep}
    for ours, keys in {"trainer.cp": FSDP_CP, "trainer.ep": FSDP_EP}.items():
        values[ours] = shared.above_one(max(settings[key] or 1 for key in keys))
    shards = settings[f"{ACTOR}.fsdp_config.fsdp_size"]
    copies = ranks // shards if 0 < shards < ranks and ranks % shards == 0 else None
    return {"trainer.backend": "fsdp", **values, "trainer.dp_replicate": copies}


def routing_replay(settings: RecipeSettings) -> Values:
    modes = {settings.choice(key, same("disabled", "R2", "R3")) for key in REPLAY_MODES if settings[key]}
    if "R2" in modes:
        settings.differs("The trainer replays the engine's experts, as with R3, and not those of its own first pass.")
    return {"trainer.routing_replay": True} if modes - {"disabled"} else {}


def engine(settings: RecipeSettings) -> Values:
    keys, gpus = within(ROLLOUT, f"{_TP} {_DP} {_EP}"), _gpus(settings)
    tp, dp, ep = (settings[key] or 1 for key in keys)
    layout = ReplicaLayout(tp if keys[0] in settings.given else math.gcd(tp, gpus), dp, ep)
    return {
        "engine.backend": settings.choice(f"{ROLLOUT}.name", _ENGINES),
        **shared.servers(settings, [*keys[:2], "trainer.n_gpus_per_node"], "engine", gpus, layout),
        "cluster.colocate": True,
    }


def engine_args(settings: RecipeSettings) -> Values:
    name = settings.peek(f"{ROLLOUT}.name")
    if name not in _ENGINES:
        return {}
    args = settings.under(f"{ROLLOUT}.engine_kwargs.{name}")
    args.pop("max_model_len", None)
    if settings[f"{ROLLOUT}.enforce_eager"]:
        args[_EAGER[name]] = True
    if f"{ROLLOUT}.max_num_seqs" in settings.given:
        args[_SEQUENCES[name]] = settings[f"{ROLLOUT}.max_num_seqs"]
    return {"engine.args": {name: value for name, value in args.items() if value is not None} or None}


def precision(settings: RecipeSettings) -> Values:
    keys = [f"{ROLLOUT}.dtype", f"{ACTOR}.{'megatron' if on_megatron(settings) else 'fsdp_config'}.dtype"]
    generating, training = (settings.choice(key, shared.DTYPES) for key in keys)
    if generating != training:
        settings.refuse(keys, "a trainer and an engine of different dtypes")
    quantization = settings.choice(f"{ROLLOUT}.quantization", {None: None, "fp8": "fp8"})
    device = settings.choice("trainer.device", {"cuda": None, "cpu": "cpu"})
    return {"device": device, "dtype": training, "engine.quantization": quantization}


def lora(settings: RecipeSettings) -> Values:
    is_megatrons = on_megatron(settings) and settings.peek(f"{MODEL}.lora.rank")
    keys = within(f"{MODEL}.lora", "rank alpha") if is_megatrons else within(MODEL, "lora_rank lora_alpha")
    keys += within(f"{MODEL}.lora" if is_megatrons else MODEL, "target_modules exclude_modules")
    if not settings[keys[0]]:
        return {}
    rank, alpha, targets, excluded = (settings[key] for key in keys)
    if isinstance(targets, str) and targets != "all-linear":
        settings.refuse(keys[2], "a pattern of LoRA's layers; list their names")
    patterns = excluded.split("|") if excluded and isinstance(excluded, str) else excluded or []
    if any("visual" not in pattern for pattern in patterns):  # Pitstop leaves the vision tower out anyway
        settings.refuse(keys[3], "excluding layers from LoRA; list the others in target_modules")
    if settings.given.get("data.image_key") and not patterns:
        settings.differs("LoRA adapts only the decoder, and the vision tower is frozen.")
    if is_megatrons:
        settings.differs(shared.LORA_ON_MEGATRON)
        if settings[f"{MODEL}.lora.lora_A_init_method"] != "kaiming":
            settings.differs(shared.XAVIER)
    return {
        "trainer.lora_rank": rank,
        "trainer.lora_alpha": float(alpha),
        "trainer.lora_targets": shared.lora_targets(targets) if isinstance(targets, list) else None,
        "refit.lora": "merged" if settings[f"{MODEL}.lora.merge"] else None,
    }


def teacher(settings: RecipeSettings) -> Values:
    if not distils(settings):
        return {}
    named = [key for key in settings.given if key.startswith(f"{_TEACHERS}.") and key.endswith(".model_path")]
    if len(named) != 1:
        settings.refuse(named or _TEACHERS, "distillation from several teachers, or from none")
        return {}
    servers = named[0].replace("model_path", "inference")
    backend = newest(settings, f"{ROLLOUT}.name", f"{servers}.name")
    size = newest(settings, f"{_TEACHERS}.teacher_model.inference.{_TP}", f"{servers}.{_TP}")
    dp, ep = (settings[key] if key in settings.given else 1 for key in within(servers, f"{_DP} {_EP}"))
    gpus = settings["distillation.nnodes"] * settings["distillation.n_gpus_per_node"]
    return {
        "teacher.model": shared.path("model", settings[named[0]]),
        "teacher.backend": settings.choice(backend, _ENGINES),
        **shared.servers(
            settings, [size, "distillation.nnodes"], "teacher", gpus, ReplicaLayout(settings[size], dp, ep)
        ),
    }


def variables(settings: RecipeSettings) -> Values:
    values = {name: str(value) for name, value in settings.under("ray_kwargs.ray_init.runtime_env.env_vars").items()}
    if not values:
        return {}
    settings.differs(
        "The config holds the values of env_vars, secrets too. They reach the trainer and the engines; export those "
        "that a reward or a tracker needs."
    )
    return {"trainer.env": values, "engine.env": values}
