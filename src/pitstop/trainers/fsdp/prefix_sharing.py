"""Makes a transformers model attend over a PrefixLayout, if that gives what the model itself computes."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn

from pitstop.models.huggingface import auto_class, has_tower
from pitstop.models.shrink import shrunk_config
from pitstop.trainers.fsdp.recurrent import keep_sequences_apart
from pitstop.trainers.prefix_attention import attend
from pitstop.trainers.prefix_layout import PrefixLayout

log = logging.getLogger(__name__)

_NAME = "pitstop"
# What models hand on to attention without asking anything of it. The window is read from the mask.
_INERT = {"position_ids", "cache_position", "use_cache", "sliding_window", "logits_to_keep", "return_dict"}
_INERT |= {"output_attentions", "output_hidden_states", "output_router_logits"}
_PROBE = [[11, 12, 13, 14, 15, 16, 17], [11, 12, 13, 21, 22, 23, 24], [31, 32, 33, 34, 35, 36, 37]]
_TOLERANCE = 1e-4


class CannotShare(Exception):
    """The model asks for something that attention over a PrefixLayout does not do."""


def share_prefixes(model: Any) -> bool:
    """Makes the model take `arguments_for(layout)` and returns True, or leaves it as it was. It needs no weights."""
    if reason := why_padded(model.config):
        log.warning("%s takes padded batches, because %s", type(model).__name__, reason)
        return False
    model.set_attn_implementation({"text_config": _NAME} if has_tower(model.config) else _NAME)
    keep_sequences_apart(model)
    return True


def why_padded(config: Any) -> str:
    """Returns why a config's model cannot take several sequences in one row, or nothing if it can.

    No architecture is known by name. A tiny random model with every kind of its layers must ask for nothing but causal
    attention, perhaps in a window or with sinks, and must give the same states for a few short sequences in one row as
    apart.
    """
    try:
        model = _tiny_model(config)
        _refuse_what_only_long_rows_show(model)
        layout = PrefixLayout([np.array(row) for row in _PROBE], model.device)
        expected = _states(model, input_ids=torch.tensor(_PROBE))
        model.set_attn_implementation(_NAME)
        keep_sequences_apart(model)
        actual = _states(model, **arguments_for(layout))[0, torch.stack(layout.paths)]
    except CannotShare as error:
        return str(error)
    except Exception as error:  # a model that does its own work with the mask fails in a way of its own
        return f"a packed row gives {error!r:.120}"
    alike = ((actual - expected).norm(dim=-1) <= _TOLERANCE * expected.norm(dim=-1)).all()
    return "" if alike else "sequences in one row do not give the states that they give apart"


def arguments_for(layout: PrefixLayout) -> dict[str, Any]:
    """Returns the model's arguments. The layout is one of them, so a recomputed layer gets the layout that it had."""
    row = layout.tokens[None]
    # Without a padding mask, transformers would take positions that fall back for the start of a new sequence.
    padding = torch.ones_like(row)
    return {"input_ids": row, "position_ids": layout.positions[None], "attention_mask": padding, "layout": layout}


def _refuse_what_only_long_rows_show(model: Any) -> None:
    for module in model.get_decoder().modules():
        if any(kind in str(getattr(module, "rope_type", "")) for kind in ("dynamic", "longrope")):
            raise CannotShare("its rotary embedding depends on the longest sequence in the batch")
        if getattr(module, "attn_temperature_tuning", False):
            raise CannotShare("it scales queries by their place in the row")


def _states(model: Any, **arguments: Any) -> torch.Tensor:
    states = []

    def capture(_module: nn.Module, _arguments: Any, output: Any) -> None:
        states.append(output.last_hidden_state)

    with torch.no_grad(), model.get_decoder().register_forward_hook(capture):
        model(**arguments, use_cache=False)
    return states[0]


def _tiny_model(config: Any) -> Any:
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad():
        torch.default_generator.manual_seed(0)
        tiny = shrunk_config(config, vocabulary=64)
        model = auto_class(tiny).from_config(tiny, dtype=torch.float32, trust_remote_code=False)
        for parameter in model.parameters():  # some start at zero, and would hide what their layer does
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model.eval()


@dataclass(frozen=True)
class _Causal:
    """Takes the place of a layer's mask, and says that it is causal, perhaps within a window."""

    window: int | None


def _mask(*, mask_function: Callable, attention_mask: Any = None, local_size: int | None = None, **rest: Any) -> Any:
    if attention_mask is None:
        own = transformers.AttentionMaskInterface()["sdpa"]
        return own(mask_function=mask_function, local_size=local_size, **rest)
    # Chunks and windows both come as a local size. The rule tells them apart, at a query beyond that size.
    query = torch.tensor(3 * (local_size or 4))
    keys, zero = torch.arange(2 * int(query)), torch.tensor(0)
    expected = (keys <= query) & (True if local_size is None else keys > query - local_size)
    if not (mask_function(zero, zero, query, keys) == expected).all():
        raise CannotShare("its mask is neither causal nor a sliding window")
    return _Causal(local_size)


def _attention(
    module: nn.Module,
    query: torch.Tensor,  # [rows, heads, tokens, head size]
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    layout: PrefixLayout | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    sinks = options.pop("s_aux", None)
    if layout is None and sinks is None and not isinstance(attention_mask, _Causal):
        return transformers.AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    if layout is None or not isinstance(attention_mask, _Causal):
        raise CannotShare("its layers change the mask, or do not pass their arguments on to attention")
    scale, dropout = options.pop("scaling", None), options.pop("dropout", 0.0)
    asked = [name for name, given in options.items() if given is not None and name not in _INERT]
    if asked or dropout:
        raise CannotShare(f"its attention takes {', '.join(asked) or 'dropout'}")
    query, key, value = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
    return attend(query, key, value, layout, scale, attention_mask.window, sinks)[None].contiguous(), None


transformers.AttentionInterface.register(_NAME, _attention)
transformers.AttentionMaskInterface.register(_NAME, _mask)
