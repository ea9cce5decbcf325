"""Describes a memory plan for the user, and says what would fit where it does not."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pitstop.config.schema import Config
from pitstop.controller.preflight.memory.arrangement import MemoryPlan, Setting, best_plan, changed
from pitstop.controller.preflight.memory.division import Division, Gpu
from pitstop.controller.preflight.memory.reward_models import RewardMemory
from pitstop.controller.preflight.memory.workload import Workload
from pitstop.engines.common.memory import GIB
from pitstop.errors import InputError
from pitstop.launch.placement import this_machine
from pitstop.models.huggingface import check_heads
from pitstop.refit.net.hosts import is_loopback

_LORA_RANK, _MOST_GPUS, _SHORTEST = 16, 1024, 256
_TPS = (1, 2, 4, 8, 16, 32)


def memory_lines(plan: MemoryPlan) -> list[str]:
    """Returns a few lines for each kind of GPU that the run has."""
    kinds: dict[int, list[Gpu]] = {}
    for gpu, division in plan.gpus.items():
        kinds.setdefault(id(division), []).append(gpu)
    lines, assumed = [], "" if plan.setting.known else " (assumed; set cluster.gpu_memory_gib)"
    for gpus in kinds.values():
        phases = plan.phases(plan.gpus[gpus[0]])
        peak = max(sum(parts.values()) for parts in phases.values())
        lines.append(f"{_named(gpus)}: peak {_gib(peak)} of {_gib(plan.setting.free)} GiB{assumed}")
        for phase, parts in phases.items():
            listed = ", ".join(f"{name} {_gib(nbytes)}" for name, nbytes in parts.items() if nbytes)
            lines.append(f"  {phase} {_gib(sum(parts.values()))}: {listed}" if phase else f"  {listed}")
        lines += _short_caches(plan, plan.gpus[gpus[0]])
    return lines


def passes_line(plan: MemoryPlan) -> str:
    """Says which path the trainer's passes take."""
    if not (plan.passes and (budget := plan.budget)):
        return ""
    settings, row = plan.config.trainer, plan.passes.best(plan.room)
    packing = "packed, each prompt once" if settings.share_prefix else "packed"
    recomputed, layers = plan.passes.recomputed(row, plan.room), plan.passes.footprint.activations.layers
    parts = [
        f"up to {budget.tokens:,} tokens" + (f" on each of {settings.cp} ranks" if settings.cp > 1 else ""),
        f"padded, because {plan.setting.why_padded}" if plan.setting.why_padded else packing,
        "compiled" if settings.compile else "not compiled",
        f"{recomputed} of {layers} layers recomputed at {row.tokens:,} tokens" if recomputed else "nothing recomputed",
    ]
    return "; ".join(parts)


def refusal(config: Config, plan: MemoryPlan) -> str:
    """Says by how much the run does not fit, and lists single changes with which it would."""
    fitting = "".join(f"\n  {advice}" for advice in _changes_that_fit(config, plan.setting))
    advice = f"It would fit with any of:{fitting}" if fitting else "No single change makes it fit; try a smaller model."
    lines = "\n  ".join(memory_lines(plan))
    return (
        f"the run does not fit in GPU memory: at its smallest it lacks {_gib(plan.missing)} GiB, for sequences of "
        f"up to {plan.setting.work.longest:,} tokens.\n  {lines}\n{advice}"
    )


def _changes_that_fit(config: Config, setting: Setting) -> Iterator[str]:
    def fits(config: Config, setting: Setting = setting) -> bool:
        try:
            return not best_plan(config, setting).missing
        except InputError:  # the cluster has too few GPUs for it
            return False

    for section, key, default in (
        ("trainer", "micro_batch_tokens", None),
        ("trainer", "gradient_checkpointing", None),
        ("trainer", "offload", None),
        ("cluster", "colocate", None),
        ("refit", "mode", "auto"),
        ("engine", "args", {}),
        ("algorithm", "max_staleness", 0),
        ("algorithm", "kl", 0.0),
    ):
        if getattr(getattr(config, section), key) != default and fits(changed(config, **{section: {key: default}})):
            yield f"no {section}.{key}"
    if setting.rewards.nbytes and fits(config, replace(setting, rewards=RewardMemory())):
        yield 'reward_model.device = "cpu", or a GPU that the run leaves free'
    has_lora = config.trainer.backend in ("fsdp", "megatron") and config.trainer.ranks
    if has_lora and not config.trainer.lora_rank and fits(changed(config, trainer={"lora_rank": _LORA_RANK})):
        yield f"trainer.lora_rank = {_LORA_RANK}"
    if config.trainer.lora_experts and fits(changed(config, trainer={"lora_experts": False})):
        yield "trainer.lora_experts = false"

    context = 2 ** (setting.work.context - 1).bit_length()
    while (context := context // 2) >= _SHORTEST:
        longest = min(context, setting.work.longest)
        if fits(config, replace(setting, work=Workload(min(setting.work.prompt, longest // 2), longest, context))):
            key = "environment" if config.environment.multi_turn else "rollout"
            keys = f"{key}.max_tokens, data.max_prompt_tokens" if config.generates else "data.max_tokens"
            yield f"sequences of up to {context:,} tokens ({keys})"
            break
    yield from _more_gpus(config, setting)


def _more_gpus(config: Config, setting: Setting) -> Iterator[str]:
    """Yields the fewest GPUs of this size that hold the run, with a trainer rank on each and the engines among them."""
    ranks, text = config.trainer.ranks, setting.sizes["engine"].config.get_text_config()
    widens = "engine" in setting.engines and config.engine.ep == 1  # an ep may not suit another number of ranks
    more = [tp for tp in _TPS if tp > config.engine.tp and widens and _divides_heads(text, tp)]
    tps = [tp for tp in (config.engine.tp, *more) if _serves(config, setting, tp)][:2]
    while ranks <= _MOST_GPUS:
        for cp, tp in itertools.product(_context_sizes(config, setting, ranks), tps):
            asked = changed(config, trainer={"ranks": ranks, "cp": cp}, engine={"tp": tp})
            servers = [getattr(asked, section) for section in setting.engines]
            apart = ranks + sum(each.replicas * each.layout.ranks for each in servers)
            for gpus in (max(2, ranks, asked.engine.layout.ranks, config.teacher.layout.ranks), max(2, apart)):
                if not best_plan(asked, replace(setting, nodes=[this_machine(gpus)])).missing:
                    keys = [f"trainer.ranks = {ranks}"] if ranks != config.trainer.ranks else []
                    keys += [f"trainer.cp = {cp}"] if cp != config.trainer.cp else []
                    keys += [f"engine.tp = {tp} on vLLM or SGLang"] if tp != config.engine.tp else []
                    yield f"{gpus} such GPUs{', with ' if keys else ''}{' and '.join(keys)}"
                    return
        ranks = 2 * ranks or _MOST_GPUS + 1


def _context_sizes(config: Config, setting: Setting, ranks: int) -> Iterator[int]:
    """Yields the run's `trainer.cp`, and then the larger ones that so many ranks could have."""
    yield (cp := config.trainer.cp)
    splits = ranks and not setting.why_padded and getattr(setting.trainer, "splits_sequences", False)
    while splits and ranks % (config.trainer.tp * config.trainer.pp * (cp := 2 * cp)) == 0:
        yield cp


def _serves(config: Config, setting: Setting, tp: int) -> bool:
    """Says whether a replica with that `tp` fits on GPUs of its own."""
    if "engine" not in setting.engines:
        return True
    alone = changed(config, trainer={"ranks": 0}, engine={"tp": tp, "replicas": 1}, teacher={"model": None})
    engines, nodes = {"engine": setting.engines["engine"]}, [this_machine(alone.engine.layout.ranks)]
    return not best_plan(alone, replace(setting, nodes=nodes, engines=engines)).missing


def _divides_heads(config: Any, tp: int) -> bool:
    try:
        check_heads(config, tp)
    except InputError:
        return False
    return True


def _short_caches(plan: MemoryPlan, division: Division) -> Iterator[str]:
    for section, cache in division.caches.items():
        server = plan.servers[section]
        if cache < server.cache.wanted and not plan.missing:
            holds = cache // server.episode * getattr(plan.config, section).dp
            yield f"  the {section}'s cache holds {holds:,} of the longest sequences, and any more wait their turn"


def _named(gpus: list[Gpu]) -> str:
    nodes = {node.address for node, _ in gpus}
    if len(nodes) > 1:
        return f"each of {len(gpus)} GPUs on {len(nodes)} nodes"
    where = "" if is_loopback(address := nodes.pop()) else f" of {address}"
    return f"GPU {', '.join(str(index) for _, index in gpus)}{where}"


def _gib(nbytes: int) -> str:
    return f"{nbytes / GIB:.1f}"
