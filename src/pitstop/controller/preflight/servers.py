"""Checks the servers that a run will start or attach to: its engines, and its teacher's."""

from collections.abc import Sequence
from typing import Any

from pitstop.backends import find_backend
from pitstop.config.schema import Config, EngineConfig, RefitConfig
from pitstop.controller.preflight.quantization import check_quantization
from pitstop.errors import InputError
from pitstop.launch.addresses import host_for
from pitstop.launch.auth import user_token
from pitstop.launch.environment import check_variables
from pitstop.launch.interpreters import check_interpreter, nccl_of, nixl_refusal
from pitstop.models.huggingface import ALL_EXPERTS, ModelInfo, first_count, inspect_model
from pitstop.protocols import ChecksColocation, Engine, KeepsCache, TrainerBackend


def check_servers(settings: EngineConfig, section: str, requires: dict[str, str]) -> None:
    if not settings.urls:
        check_variables(settings.env, section)
        check_interpreter(settings.python, f"{section}.python", requires, settings.env)
        return
    user_token(create=False)
    urls = {url.rstrip("/") for url in settings.urls}
    if len(urls) < len(settings.urls):
        raise InputError(f"{section}.urls names a server twice")
    if settings.replicas not in (1, len(urls)):
        raise InputError(f"{section}.replicas is {settings.replicas}, but {section}.urls names {len(urls)}")


def check_serves(
    engine: type[Engine], settings: EngineConfig, model: ModelInfo, dtype: str, gpus: Sequence[int] = (), nodes: int = 1
) -> None:
    """Raises InputError unless the engine can serve the model with these settings.

    `gpus` are those of its GPUs that are on this machine, and a replica spans so many `nodes`.
    """
    check_wrapper(engine, model)
    _check_layout(engine, settings, model.config)
    engine.check(settings, model.config)
    _check_dtype(engine, settings, model.config, dtype)
    check_quantization(engine, settings, model, dtype, gpus)
    if nodes > 1:
        _check_spans(engine, settings, model.config, nodes)


def check_wrapper(backend: type, model: ModelInfo) -> None:
    """Refuses a multimodal model for a backend that cannot load one, even where it has the family of its decoder."""
    if model.wrapper and not getattr(backend, "loads_wrappers", True):
        raise InputError(
            f"{backend.__name__} cannot load the text model within {model.wrapper.model_type}, which is multimodal; "
            "use the fsdp trainer, and the engine vllm, sglang or builtin"
        )


def _check_layout(engine: type[Engine], settings: EngineConfig, model_config: Any) -> None:
    """Refuses a layout that this engine lacks, or that no engine could run."""
    layout, experts = settings.layout, first_count(model_config, ALL_EXPERTS)
    for key, kind, instead in (("ep", "expert", "remove it"), ("dp", "data", "use engine.replicas")):
        if getattr(layout, key) > 1 and key not in getattr(engine, "parallelisms", ()):
            raise InputError(
                f"the {settings.backend} engine has no {kind} parallelism for engine.{key}; {instead}, or use vllm or "
                "sglang"
            )
    if layout.ep > 1 and not experts:
        raise InputError(f"engine.ep = {layout.ep}, but the model has no experts; use engine.tp or engine.replicas")
    if experts % layout.ep:
        raise InputError(f"engine.ep = {layout.ep} does not divide the model's {experts} experts")
    if layout.ranks % layout.ep:
        raise InputError(f"engine.ep = {layout.ep} does not divide a replica's tp x dp = {layout.ranks} ranks")


def _check_spans(engine: type[Engine], settings: EngineConfig, model_config: Any, nodes: int) -> None:
    cause = f"no node has room for a replica's ranks, so a replica would span {nodes} nodes"
    if not engine.spans_nodes:
        raise InputError(f"{cause}, which this engine cannot; lower engine.tp, or choose another engine.backend")
    is_dense = not first_count(model_config, ALL_EXPERTS)
    if settings.dp > 1 and is_dense and getattr(engine, "dense_dp_needs_one_node", False):
        raise InputError(
            f"{cause}, which {settings.backend} cannot with a dense model's engine.dp; use engine.replicas in its place"
        )


def _check_dtype(engine: type[Engine], settings: EngineConfig, model_config: Any, dtype: str) -> None:
    """Refuses float32 for a model with gated delta nets, if the engine's kernels for those lack it."""
    has_delta_nets = hasattr(model_config, "linear_conv_kernel_dim") and not settings.urls
    if dtype == "float32" and has_delta_nets and getattr(engine, "delta_nets_need_half", False):
        raise InputError(
            f"{settings.backend} cannot run the linear attention of {model_config.model_type} in float32; "
            'set dtype = "bfloat16", or engine.backend = "builtin"'
        )


def check_colocation(engine: type[Engine], config: Config) -> None:
    """Lets the engine refuse settings with which it could not release its GPU memory."""
    if config.device == "cuda" and config.cluster.colocate and issubclass(engine, ChecksColocation):
        engine.check_colocated(config.engine)


def check_in_flight(engine: type[Engine], config: Config) -> None:
    if config.refit.in_flight == "keep" and not issubclass(engine, KeepsCache):
        raise InputError(
            f"the engine {config.engine.backend} has no `commit_keeping`, so its running requests cannot keep their KV "
            'cache; set refit.in_flight = "recompute"'
        )


def check_sampling_masks(engine: type[Engine], trainer: type[TrainerBackend], config: Config) -> None:
    """Refuses to train with top-p or top-k unless the set that the sampler kept reaches the loss."""
    if not (config.trainer.ranks and config.rollout.most_kept):  # an evaluation has no ranks, and needs no set
        return
    keys = " and ".join(
        f"rollout.{key}" for key in config.rollout.model_dump(include={"top_p", "top_k"}, exclude_defaults=True)
    )
    if not getattr(engine, "returns_sampling_masks", False):
        lack = f"the engine {config.engine.backend} does not return that set (`returns_sampling_masks`)"
    elif not getattr(trainer, "uses_sampling_masks", False):
        lack = f"the trainer {config.trainer.backend} does not do that (`uses_sampling_masks`)"
    else:
        return
    raise InputError(
        f"with {keys}, the trainer must renormalise over the tokens that the sampler kept, and {lack}; "
        "remove that setting, or choose another backend"
    )


def check_same_nccl(config: Config) -> None:
    """Refuses engines that NCCL would not join to the trainer. A server that already runs says so when it attaches."""
    trainer, engine = config.trainer, config.engine
    if config.device != "cuda" or engine.urls or (trainer.python, trainer.env) == (engine.python, engine.env):
        return
    trainers = nccl_of(trainer.python, "trainer.python", trainer.env)
    engines = nccl_of(engine.python, "engine.python", engine.env)
    if trainers != engines:
        raise InputError(
            f"transport {config.refit.transport} joins the trainer and the engines by NCCL, which needs one version "
            f"on both sides, but the trainer has {trainers} and the engine has {engines}. Use refit.transport = auto, "
            "which needs no NCCL, or run both roles with the same Python"
        )


def check_nixl_plugin(config: Config) -> None:
    """Tries a plugin other than the default in each role's own Python, for a run whose processes start here."""
    plugin = config.refit.nixl_plugin
    if config.refit.transport != "nixl" or plugin == RefitConfig().nixl_plugin:
        return
    trainer, engine = config.trainer, config.engine
    alike = (trainer.python, trainer.env) == (engine.python, engine.env)
    for role in ("trainer",) if alike or engine.urls else ("trainer", "engine"):
        settings = getattr(config, role)
        if cause := nixl_refusal(settings.python, f"{role}.python", settings.env, plugin):
            raise InputError(f"the {role} cannot use refit.nixl_plugin = {plugin}: {cause}")


def checked_teacher(config: Config, student: ModelInfo, nodes: int) -> tuple[type[Engine] | None, int | None]:
    """Checks the teacher, if there is one, and returns its engine and the most tokens that it takes."""
    if not (name := config.teacher.model):
        return None, None
    engine = find_backend("engine", config.teacher.backend)
    host_for(config.teacher.urls, "teacher.urls")
    if {url.rstrip("/") for url in config.teacher.urls} & {url.rstrip("/") for url in config.engine.urls}:
        raise InputError("teacher.urls and engine.urls name the same server, whose weights the run would replace")
    check_servers(config.teacher, "teacher", engine.requires)
    teacher = inspect_model(name)
    try:
        check_serves(engine, config.teacher, teacher, config.dtype, nodes=nodes)
    except InputError as error:
        raise InputError(f"the teacher: {error}".replace("engine.", "teacher.")) from None
    theirs = teacher.tokenizer.get_vocab()
    if odd := [token for token, index in student.tokenizer.get_vocab().items() if theirs.get(token) != index]:
        raise InputError(
            f"the teacher {name} has another tokenizer: {len(odd):,} of the student's tokens differ, such as "
            f"{min(odd)!r}. It scores the student's token ids, so choose one of the same family"
        )
    multi_turn = config.environment.multi_turn
    if multi_turn and teacher.context and teacher.context < (config.environment.max_tokens or student.context or 0):
        raise InputError(f"the teacher {name} takes {teacher.context} tokens; set environment.max_tokens to no more")
    return engine, teacher.context
