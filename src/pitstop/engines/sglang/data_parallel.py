"""Holds the hooks that SGLang's data-parallel attention needs. Each of its groups has a scheduler of its own."""

from collections.abc import Callable
from typing import Any

import torch


def with_its_own_seed(start: Callable[[Any], None], scheduler: Any) -> None:
    """Seeds each group's sampler apart. With SGLang's one seed, groups would draw the same samples of a prompt."""
    from sglang.srt.runtime_context import get_parallel

    start(scheduler)
    if group := get_parallel().attn_dp_rank:
        torch.manual_seed(hash((scheduler.random_seed, group)))


def with_what_schedulers_say(describe: Callable[[Any], dict[str, Any]], controller: Any) -> dict[str, Any]:
    """Passes on what the plugin has added to a scheduler's description, which the groups' controller leaves out."""
    first = controller._scheduler_init_infos[0]
    return describe(controller) | {key: value for key, value in first.items() if key.startswith("pitstop_")}
