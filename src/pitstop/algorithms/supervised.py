"""Refuses the settings that supervised fine-tuning would ignore."""

from collections.abc import Iterator

from pitstop.config.schema import Config, Section
from pitstop.errors import InputError

# These apply, and no other key of their sections does. Nor does any key of a section that is not listed.
_APPLY = {
    "algorithm": {"name", "loss", "average"},
    "rollout": {"prompts", "workers"},
    "eval": {"every", "keep_best"},
}
_APPLY_WHOLLY = ("data", "trainer", "cluster")
_FOR_ENGINES = ("trainer.offload", "trainer.routing_replay", "cluster.colocate")
_OWN_DEFAULTS = {"reward.functions": [], "rollout.samples": 1}
_HINTS = {
    "algorithm.epochs": "for several passes over the data, set the top-level key `epochs`",
    "algorithm.mini_batches": "each step is one update, on rollout.prompts rows",
    "rollout.max_tokens": "to skip long rows, set data.max_tokens",
    "environment.max_tokens": "to skip long rows, set data.max_tokens",
    "environment.tools": "a row brings its own, in a column `tools`",
}


def check_supervised(config: Config, has_own_rewards: bool) -> None:
    """Raises InputError, with every key that has no effect."""
    if keys := [*_ignored(config), *(["a reward function"] if has_own_rewards else [])]:
        has, them = ("has", "it") if len(keys) == 1 else ("have", "them")
        hints = "".join(f"\n  {key}: {_HINTS[key]}" for key in keys if key in _HINTS)
        raise InputError(f"{', '.join(keys)} {has} no effect with sft, which samples nothing; remove {them}{hints}")
    if config.algorithm.average == "constant":
        raise InputError("algorithm.average = constant divides by a limit on sampling, which sft lacks; use sum")


def _ignored(config: Config) -> Iterator[str]:
    for name, section in config:
        if not isinstance(section, Section):
            continue
        for field, value in section:
            key = f"{name}.{field}"
            if name in _APPLY_WHOLLY:
                is_ignored = key in _FOR_ENGINES and value
            else:
                default = _OWN_DEFAULTS.get(key, type(section).model_fields[field].default)
                is_ignored = field not in _APPLY.get(name, ()) and value != default
            if is_ignored:
                yield key
