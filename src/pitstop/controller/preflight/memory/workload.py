"""Describes the largest step that a run can take, and what its servers need for that."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch

from pitstop.config.schema import Config, EngineConfig
from pitstop.engines.common.memory import (
    BATCH_TOKENS,
    GIB,
    ROWS,
    adapter_bytes,
    held_share,
    state_bytes_of,
    token_bytes_of,
    working_bytes,
)
from pitstop.engines.common.translate import flags_of
from pitstop.messages import LoraSpec
from pitstop.models.size import ModelSize, tower_bytes
from pitstop.refit import transports

_SPARE_CACHE = GIB // 2  # so that an engine's own estimate of its needs may differ from the plan's


@dataclass(frozen=True)
class Workload:
    """Holds the lengths of a run's longest episode."""

    prompt: int
    longest: int  # with its prompt
    context: int  # that the engines must allow, which an episode of several turns is unlikely to fill
    image: int = 0  # the tokens of the largest, if the run has images

    @classmethod
    def of(cls, config: Config, prompt: int, context: int, image: int = 0) -> Self:
        environment, reply = config.environment, config.rollout.max_tokens
        if environment.has_agent:  # it writes its own prompts, of any length
            reply = context
        elif environment.multi_turn:
            reply = environment.max_tokens or environment.max_turns * (reply + environment.max_tool_tokens)
        return cls(prompt, min(prompt + reply, context), context, image)

    @property
    def reply(self) -> int:
        return max(1, self.longest - self.prompt)


@dataclass(frozen=True)
class Demand:
    """Says how many bytes something cannot do without, how many let it run at full speed, and how many it can use."""

    least: int
    wanted: int
    most: int


@dataclass(frozen=True)
class Server:
    """Holds the bytes that one rank of an engine needs."""

    weights: int
    staged: int  # the copy into which a refit brings the next version
    working: int
    episode: int  # of the cache, for the longest episode with any recurrent states
    cache: Demand
    may_be_smaller: bool  # than all this says, because its model is quantised or it has arguments of its own
    kept: int  # of its weights while it sleeps, which is all of them if refits bring only an adapter

    @classmethod
    def of(
        cls,
        config: Config,
        section: str,
        engine: Any,
        size: ModelSize,
        work: Workload,
        total: int,
        lora: LoraSpec | None,
    ) -> Self:
        """Sizes the servers of a section of the config, on GPUs of `total` bytes."""
        settings, text = getattr(config, section), size.config.get_text_config()
        itemsize = getattr(torch, config.dtype).itemsize
        whole = size.parameters * itemsize - size.saved_by(settings.quantization)
        weights = settings.layout.weight_bytes(whole, size.experts * (1 if settings.quantization else itemsize))
        token = token_bytes_of(text, settings.tp, itemsize, getattr(engine, "caches_latents", True))
        staged = weights if section == "engine" and stages_on_the_gpu(config) else 0
        adapter = adapter_bytes(lora, itemsize) if section == "engine" and config.refit.lora == "adapter" else 0
        weights += adapter
        working = working_bytes(text, settings.tp, itemsize, ROWS, BATCH_TOKENS)
        working += tower_bytes(size.config, itemsize, max(work.image, BATCH_TOKENS)) if work.image else 0

        episodes = config.rollout.prompts * config.rollout.samples * (1 + config.algorithm.max_staleness)
        at_once = math.ceil(min(episodes / settings.replicas, settings.max_sequences, ROWS) / settings.dp)
        sizes = _given_sizes(settings, getattr(engine, "memory_flags", {}))
        context = int(sizes.pop("context", 0)) or work.context
        held = held_share(text, context) if getattr(engine, "caches_by_layer", False) else 1
        states = getattr(engine, "state_slots", 1) * state_bytes_of(text, settings.tp, itemsize)
        sequence = int(held * context * token) + 2 * states
        least = sequence * 5 // 4 + _SPARE_CACHE
        episode = min(work.longest, context) * token + states
        wanted = max(least, at_once * episode, 2 * sequence)
        most = max(wanted, math.ceil(settings.max_sequences / settings.dp) * (context * token + states))
        if adapter and config.cluster.colocate:  # taking the cache back is then much of each refit
            most = min(most, max(wanted * 5 // 4, total // 5))
        cache = Demand(least, wanted, most)
        units = {"bytes": 1, "MiB": 2**20, "tokens": token, "share": total}
        for unit, value in sizes.items():
            given = max(0, int(value * units[unit]) - (weights + staged + working if unit == "share" else 0))
            cache = Demand(given, given, given)
        quantised = any(getattr(each, "quantization_config", None) for each in (size.config, text))
        return cls(
            weights, staged, working, episode, cache, bool(quantised or settings.args), weights if adapter else 0
        )

    @property
    def fixed(self) -> int:
        return self.weights + self.staged + self.working


def stages_on_the_gpu(config: Config) -> bool:
    """Says whether an engine rank stages the whole model in GPU memory of its own, not mapping the publisher's."""
    if config.trainer.lora_rank and config.refit.lora == "adapter":
        return False
    transport = transports.find(config.refit.transport)
    maps = not transport.crosses_hosts and config.refit.delta != "on"
    on_host = transport.in_host_memory or (config.refit.stage_on_host and transports.reads_into_host(transport))
    return bool(config.trainer.ranks) and not (maps or on_host or config.refit.mode == "streamed")


def snapshots_on_the_gpu(config: Config) -> int:
    """Returns how many snapshots a trainer rank keeps in GPU memory. Deltas are made between two."""
    if not config.generates:
        return 0
    transport, delta = transports.find(config.refit.transport), config.refit.delta
    if transport.in_host_memory or config.refit.mode == "streamed":
        return 0
    return 2 if delta == "on" or (delta == "auto" and transport.crosses_hosts) else 1


def _given_sizes(settings: EngineConfig, units: Mapping[str, str]) -> dict[str, float]:
    """Returns the sizes among an engine's own settings, by their unit. The last one overrules the others."""
    words = [word for flag in flags_of(settings.args) for word in flag.split("=", 1)]
    values = {name.replace("_", "-"): value for name, value in itertools.pairwise(words)}
    sizes = {}
    for flag, unit in units.items():
        value = values.get(flag, "")
        if (number := value.rstrip("kKmMgG")).replace(".", "", 1).isdecimal():  # vLLM reads 8G, or 8g
            sizes[unit] = float(number) * 1024 ** " kmg".index(value[len(number) :][:1].lower() or " ")
    return sizes
