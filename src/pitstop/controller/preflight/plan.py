"""Checks a config against its data, model, backends and cluster, and makes the plan of the run."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from pitstop.algorithms.custom import try_custom_functions
from pitstop.algorithms.registry import check_algorithm
from pitstop.backends import find_backend
from pitstop.config.schema import Config, EvalConfig, TrainerConfig
from pitstop.controller.preflight.context_parallel import check_context_parallel
from pitstop.controller.preflight.demonstrations import fitting_rows, marked_text
from pitstop.controller.preflight.evaluation import check_evaluation, eval_settings, evaluation_lines
from pitstop.controller.preflight.images import images_line, with_images
from pitstop.controller.preflight.length import epochs_line, with_steps
from pitstop.controller.preflight.lora import LoraChoice, choose_lora, with_lora_experts
from pitstop.controller.preflight.memory import MemoryPlan, Workload, measured_memory, plan_memory
from pitstop.controller.preflight.prompts import fitting_tasks
from pitstop.controller.preflight.quantization import as_trained
from pitstop.controller.preflight.routing import check_routing_replay
from pitstop.controller.preflight.servers import (
    check_colocation,
    check_in_flight,
    check_nixl_plugin,
    check_same_nccl,
    check_sampling_masks,
    check_servers,
    check_serves,
    check_wrapper,
    checked_teacher,
)
from pitstop.controller.preflight.summary import shown, summary
from pitstop.controller.preflight.unused_columns import unused_columns
from pitstop.controller.preflight.vision import check_vision, largest_image
from pitstop.errors import InputError
from pitstop.fleet.left_out import LeftOut
from pitstop.fleet.pool import Fleet
from pitstop.launch.addresses import host_for
from pitstop.launch.environment import check_variables
from pitstop.launch.interpreters import check_interpreter
from pitstop.launch.placement import Assignment, Placement, place, this_machine
from pitstop.messages import LoraSpec
from pitstop.models.huggingface import ModelInfo, inspect_model
from pitstop.models.tensors import check_fits
from pitstop.protocols import Engine, Launcher, Node, TrainerBackend
from pitstop.refit import RefitError, transports
from pitstop.refit.net.hosts import LOOPBACK, is_loopback
from pitstop.refit.publisher import check_options
from pitstop.report.trackers import check_trackers
from pitstop.rollout.client import WorkerPlan, workers_by_cores
from pitstop.rollout.demonstrations import DemonstrationPool, Demonstrations
from pitstop.rollout.episode_tools import tool_classes
from pitstop.rollout.pool import RolloutPool
from pitstop.rollout.programs.verifiers import taskset_tasks
from pitstop.rollout.prompter import Prompter
from pitstop.run_folder import RunFolder, check_writable
from pitstop.tasks.data.dataset import read_tasks
from pitstop.tasks.forks import Nursery
from pitstop.tasks.rewards.function import Source
from pitstop.tasks.rewards.model import RewardModelInfo
from pitstop.tasks.rewards.reward import Reward, close_rewards, load_rewards, parameters_of
from pitstop.tasks.task import Task

Pool = RolloutPool | DemonstrationPool


@dataclass(frozen=True)
class Plan:
    """Holds all that is loaded and decided for a run before its trainer and engines start.

    It also holds the processes in which rewards were tried, and those that fork more. `close` ends them.
    """

    config: Config  # with its device, dtype and transport resolved, and the choices of the memory plan
    trainer: type[TrainerBackend]
    engine: type[Engine] | None  # sft has none
    teacher: type[Engine] | None
    launcher: type[Launcher]
    placement: Placement
    memory: MemoryPlan | None  # a run on CPUs has none
    adapter: LoraSpec | None  # if the engines serve one
    host: str
    model: ModelInfo
    prompter: Prompter | Demonstrations
    workers: WorkerPlan
    tasks: list[Task]
    eval_tasks: list[Task]
    eval: EvalConfig  # with its defaults filled in
    context: int  # the most tokens that a request can come to
    rewards: list[Reward]
    reward_parameters: set[str]  # every name that they take
    summary: dict[str, str]  # for the user to read
    has_class: bool = False  # among its tools; that gets every column of a task

    def run_folder(self) -> RunFolder:
        end_of_turn = self.prompter.renderer.end_of_turn if isinstance(self.prompter, Demonstrations) else None
        return RunFolder(self.config, self.model.tokenizer, end_of_turn)

    def pool(self, fleet: Fleet, teachers: Fleet | None, logs: Path, say: Callable[[str], None]) -> Pool:
        """Returns what turns the run's tasks into episodes."""
        if isinstance(self.prompter, Demonstrations):
            return DemonstrationPool(self.config, self.workers, say)
        return self.rollout_pool(fleet, teachers, logs, say)

    def rollout_pool(self, fleet: Fleet, teachers: Fleet | None, logs: Path, say: Callable[[str], None]) -> RolloutPool:
        """Returns the run's pool. A plan can have only one, since leaving that ends the workers' nursery."""
        assert isinstance(self.prompter, Prompter)
        return RolloutPool(
            self.config,
            prompter=self.prompter,
            workers=self.workers,
            rewards=self.rewards,
            fleet=fleet,
            teachers=teachers,
            left_out=LeftOut(self.tasks, say),
            logs=logs,
            say=say,
        )

    def close(self) -> None:
        self.workers.nursery.close()
        close_rewards(self.rewards)


def make_plan(
    asked: Config, run: Callable[[Coroutine], Any] = asyncio.run, rewards: Sequence[Source] = (), gpus: int = 0
) -> Plan:
    """Returns the plan, or raises InputError for the first thing that cannot work.

    The quick checks come first. Call it before the run has its lock, sockets and threads, since it forks.
    `run` should use the training's event loop: an async function among `rewards` may bind a client to it.

    `rewards` follow those that `reward.functions` names, and displace its default. With `gpus`, the plan is for a
    machine that has so many, and is only for reading.
    """
    with ExitStack() as on_error:
        plan = _plan(asked, run, rewards, gpus, on_error)
        on_error.pop_all()
    return plan


def _plan(
    asked: Config, run: Callable[[Coroutine], Any], rewards: Sequence[Source], gpus: int, on_error: ExitStack
) -> Plan:
    classes = run(tool_classes(asked.environment.tools)) if asked.generates else {}
    has_own_rewards = bool(rewards) or any(classes.values())
    if has_own_rewards and "functions" not in asked.reward.model_fields_set:
        asked = asked.model_copy(update={"reward": asked.reward.model_copy(update={"functions": []})})
    if asked.trainer.ranks:  # an evaluation has none
        check_writable(Path(asked.out))
        check_algorithm(asked, has_own_rewards)
        try_custom_functions(asked)
        check_trackers(asked)
        asked = with_lora_experts(asked)
    if not asked.generates:
        return _plan_without_engines(asked, gpus, on_error)
    trainer = find_backend("trainer", asked.trainer.backend)
    engine = find_backend("engine", asked.engine.backend)
    launcher = find_backend("launcher", asked.cluster.launcher)
    loaded = load_rewards(asked, rewards)
    on_error.callback(close_rewards, loaded)
    sources = asked.data.train, asked.data.eval or []
    if asked.environment.verifiers:
        tasks, eval_tasks = taskset_tasks(asked, *sources)
    else:
        tasks, eval_tasks = (read_tasks(each, asked.data, lambda: run(parameters_of(loaded))) for each in sources)
    reward_names = [reward.name for reward in loaded]
    evaluation = eval_settings(asked, reward_names)
    check_evaluation(asked, eval_tasks, reward_names)
    reward_parameters = run(parameters_of(loaded))  # first, so that functions of one large file share its process
    reward_models = {
        reward: RewardModelInfo.of(str(reward.runner.source), asked, gpus or torch.cuda.device_count())
        for reward in loaded
        if reward.runner.is_model
    }
    for reward in (reward for reward in loaded if reward not in reward_models):
        for some in filter(None, (tasks, eval_tasks)):
            run(reward.check(some, with_instances=bool(classes)))
    unused = unused_columns([*tasks, *eval_tasks], [run(reward.signature()) for reward in loaded], asked, bool(classes))

    host = host_for(asked.engine.urls)
    nodes = _nodes(launcher, gpus)
    config, placement = _placed(asked, nodes)
    config = _with_transport(config, placement, host)
    transport = transports.find(config.refit.transport)
    if transport.needs_own_gpus and placement.overlaps and not config.cluster.oversubscribe:
        raise InputError(
            f"transport {config.refit.transport} cannot join two processes on one GPU, and here an engine shares one "
            "with the trainer; use cuda_ipc, or try it slowly with cluster.oversubscribe=true"
        )
    _check_trainer_environment(config.trainer, trainer.requires | transport.requires)
    if config.engine.urls and config.cluster.colocate:
        raise InputError("cluster.colocate is for engines that Pitstop starts; remove it, or engine.urls")
    check_servers(config.engine, "engine", engine.requires | transport.requires)
    if transport.uses_nccl:
        check_same_nccl(config)
    if not (gpus or placement.remote):  # another machine may have other plugins
        check_nixl_plugin(config)

    model, on_weights = as_trained(config, inspect_model(config.model, config.tokenizer))
    config = with_images(config, model, [*tasks, *eval_tasks])
    check_vision(config, model)
    _check_trains(trainer, config, model)
    servers = [] if gpus or placement.claims else [each for replica in placement.replicas for each in replica]
    gpus_here = [gpu for server in servers for gpu in server.gpus]
    check_serves(engine, config.engine, model, config.dtype, gpus_here, _nodes_spanned(placement.replicas))
    check_in_flight(engine, config)
    check_sampling_masks(engine, trainer, config)
    check_routing_replay(engine, trainer, config, model.whole_config)
    lora = choose_lora(config, trainer, engine, model.whole_config)
    teacher, teachers_context = checked_teacher(config, model, _nodes_spanned(placement.teachers))
    _check_local_weights(config, placement)
    workers = run(WorkerPlan.of(config, model))
    on_error.callback(workers.nursery.close)
    prompter = Prompter(config, model, workers.tool_schemas)
    context = min(filter(None, [model.context, teachers_context]), default=None)
    tasks, on_tasks, longest = fitting_tasks(tasks, config, prompter, model, context)
    limit = "eval" if config.eval.max_tokens else "rollout"
    eval_tasks, on_eval, longest_eval = fitting_tasks(eval_tasks, config, prompter, model, context, limit)
    check_evaluation(config, eval_tasks, reward_names)  # again, since a whole set may have been too long
    config = with_steps(config, len(tasks))
    for reward in loaded:  # one in TRL's form is told the run's length
        reward.config = config
    eval_reply = longest_eval + getattr(config, limit).max_tokens if eval_tasks else 0
    one_reply = max(longest + config.rollout.max_tokens, eval_reply)
    context = min(one_reply, prompter.context_tokens) if prompter.plain else prompter.context_tokens
    memory = None
    if config.device == "cuda" and (placement.ranks or placement.servers):
        backends = {"trainer": trainer, "engine": engine, "teacher": teacher}
        measured = [] if gpus else measured_memory(launcher, placement)
        work = Workload.of(config, longest, context, largest_image(config, model, [*tasks, *eval_tasks]))
        memory = plan_memory(config, nodes, measured, backends, work, lora.adapter, [*reward_models.values()])
        config, placement = memory.config, memory.placement
    config = lora.resolved(config)
    check_colocation(engine, config)
    for reward in () if gpus else reward_models:  # it loads only now, or its memory would be counted twice
        run(reward.check(tasks))
    on_rewards = [f"{each} ({reward_models[each]})" if each in reward_models else str(each) for each in loaded]
    prompt = "the agent writes its own" if config.environment.has_agent else shown(prompter.renderer.text(tasks[0]))
    on_data = {"weights": on_weights, "tasks": on_tasks, "epochs": epochs_line(config, len(tasks)), "eval": on_eval}
    on_data |= evaluation_lines(config, evaluation, eval_tasks) | {"images": images_line(config, [*tasks, *eval_tasks])}
    on_data |= {"prompt": prompt, "unused": unused}
    on_workers = str(workers)
    if classes or config.environment.mcp:
        on_workers += f"; each has up to {config.environment.max_instances} episodes with tools of their own open"
    on_rewards += [f"{spec.rpartition(':')[2]}.get_reward" for spec, gives_reward in classes.items() if gives_reward]
    return Plan(
        config=config,
        trainer=trainer,
        engine=engine,
        teacher=teacher,
        launcher=launcher,
        placement=placement,
        memory=memory,
        adapter=lora.served(config),
        host=host,
        model=model,
        prompter=prompter,
        workers=workers,
        tasks=tasks,
        eval_tasks=eval_tasks,
        eval=evaluation,
        context=context,
        rewards=loaded,
        reward_parameters=reward_parameters,
        summary=summary(asked, config, model, placement, memory, lora, on_rewards, on_workers, on_data),
        has_class=bool(classes),
    )


def _plan_without_engines(asked: Config, gpus: int, on_error: ExitStack) -> Plan:
    """Plans supervised fine-tuning. The sections of the config that are about engines keep their defaults."""
    trainer, launcher = find_backend("trainer", asked.trainer.backend), find_backend("launcher", asked.cluster.launcher)
    config, placement = _placed(asked, nodes := _nodes(launcher, gpus))
    _check_trainer_environment(config.trainer, trainer.requires)
    model, on_weights = as_trained(config, inspect_model(config.model, config.tokenizer))
    _check_trains(trainer, config, model)
    _check_local_weights(config, placement)
    demonstrations = Demonstrations(config, model)
    # Before the data is read, so that no worker has a copy of it.
    workers = WorkerPlan(Nursery(lambda _: demonstrations), config.rollout.workers or workers_by_cores(), [])
    on_error.callback(workers.nursery.close)

    tasks = read_tasks(config.data.train, config.data, supervised=True)
    eval_tasks = read_tasks(config.data.eval, config.data, supervised=True) if config.data.eval else []
    config = with_images(config, model, [*tasks, *eval_tasks])
    check_vision(config, model)
    unused = unused_columns([*tasks, *eval_tasks], [], config)
    for task in tasks:  # nothing reads them, and they may be most of the data
        task.columns.clear()
    train, validation = (fitting_rows(some, config, demonstrations) for some in (tasks, eval_tasks))
    check_evaluation(config, validation.tasks, [])
    config, longest, memory = with_steps(config, len(train.tasks)), max(train.longest, validation.longest), None
    if config.device == "cuda":
        measured = [] if gpus else measured_memory(launcher, placement)
        work = Workload(0, longest, longest, largest_image(config, model, [*tasks, *eval_tasks]))
        memory = plan_memory(config, nodes, measured, {"trainer": trainer}, work)
        config = memory.config
    on_data = {
        "weights": on_weights,
        "tasks": train.line,
        "epochs": epochs_line(config, len(train.tasks)),
        "eval": validation.line,
    }
    on_data |= evaluation_lines(config, config.eval, validation.tasks)
    on_data["images"] = images_line(config, [*train.tasks, *validation.tasks])
    on_data |= {"first row": shown(marked_text(train.tasks[0], demonstrations)), "unused": unused}
    return Plan(
        config=config,
        trainer=trainer,
        engine=None,
        teacher=None,
        launcher=launcher,
        placement=placement,
        memory=memory,
        adapter=None,
        host=LOOPBACK,
        model=model,
        prompter=demonstrations,
        workers=workers,
        tasks=train.tasks,
        eval_tasks=validation.tasks,
        eval=config.eval,
        context=longest,
        rewards=[],
        reward_parameters=set(),
        summary=summary(asked, config, model, placement, memory, LoraChoice(), [], str(workers), on_data),
    )


def _check_trains(trainer: type[TrainerBackend], config: Config, model: ModelInfo) -> None:
    check_wrapper(trainer, model)
    trainer.check(config.trainer, model.config)
    check_context_parallel(trainer, config, model.whole_config)


def _check_local_weights(config: Config, placement: Placement) -> None:
    """Refuses weights that overflow the run's dtype. A model from the hub is checked once it is downloaded."""
    for name in (config.model, config.teacher.model if placement.teachers else None):
        if name and Path(name).is_dir():
            check_fits(Path(name), config.dtype)


def _nodes_spanned(replicas: list[list[Assignment]]) -> int:
    return max(map(len, replicas), default=0)


def _check_trainer_environment(settings: TrainerConfig, requires: dict[str, str]) -> None:
    check_variables(settings.env, "trainer")
    if settings.transformer_engine and settings.backend == "megatron":
        requires = requires | {"transformer_engine": "transformer-engine[pytorch]"}
    check_interpreter(settings.python, "trainer.python", requires, settings.env)


def _nodes(launcher: type[Launcher], gpus: int) -> list[Node]:
    return [this_machine(gpus)] if gpus else launcher.nodes() or [this_machine(torch.cuda.device_count())]


def _placed(asked: Config, nodes: Sequence[Node]) -> tuple[Config, Placement]:
    """Places the run, and returns the config with its device and dtype resolved."""
    gpus = sum(node.gpus + node.busy_gpus for node in nodes)
    device = asked.device if asked.device != "auto" else "cuda" if gpus else "cpu"
    dtype = asked.dtype if asked.dtype != "auto" else "bfloat16" if device == "cuda" else "float32"
    config = asked.model_copy(update={"device": device, "dtype": dtype})
    return config, place(config, nodes)


def _with_transport(config: Config, placement: Placement, host: str) -> Config:
    one_host = is_loopback(host) and len(placement.claims) <= 1 and not (placement.remote and config.engine.urls)
    try:
        check_options(config.refit.mode, config.refit.bucket_mb, config.refit.delta, config.refit.keep)
        transport = transports.choose(
            config.refit.transport, on_gpu=config.device == "cuda", one_host=one_host, mode=config.refit.mode
        )
    except RefitError as error:
        raise InputError(str(error)) from None
    return config.model_copy(update={"refit": config.refit.model_copy(update={"transport": transport})})
