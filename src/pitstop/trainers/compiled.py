"""Compiles parts of a model with torch.compile, which fuses its norms, rotary embeddings, activations and softmax."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from pitstop.config.schema import TrainerConfig
from pitstop.trainers.micro_batch import MicroBatch

T = TypeVar("T")
CHUNK_LOGITS = 1 << 27  # that a head computes at once: 512 MiB in float32
FUSED_CHUNK_LOGITS = 1 << 29  # likewise where it is compiled, and keeps them in half precision: 1 GiB


def runs_compiled(config: TrainerConfig, batch: MicroBatch) -> bool:
    """Says whether a micro-batch runs compiled code. A small remainder would be compiled anew, which never pays."""
    return bool(config.compile) and 4 * batch.inputs.numel() > max(4, config.micro_batch_tokens or 0)


def compiled(function: Callable[..., T]) -> Callable[..., T]:
    """Returns the function compiled once for all numbers of tokens, and for all layers that run the same code.

    What torch cannot compile runs as it is, with a warning in the rank's log.
    """
    _configure()
    fast = torch.compile(function, dynamic=True)

    def call(*arguments: Any, **options: Any) -> T:
        with torch.compiler.set_stance("default"):  # a backend may have switched compilation off for its own code
            return fast(*arguments, **options)

    return call


@functools.cache
def _configure() -> None:
    import torch._dynamo.config
    import torch.fx.experimental._config

    dynamo: Any = torch._dynamo.config
    dynamo.suppress_errors = True
    dynamo.recompile_limit = 64  # kinds of layer x roles x with and without a gradient
    dynamo.skip_fsdp_guards = False  # or a sharded layer would run code that was compiled for one with other settings
    dynamo.specialize_float = True
    torch.fx.experimental._config.use_duck_shape = False  # sizes that are equal at first need not stay so
