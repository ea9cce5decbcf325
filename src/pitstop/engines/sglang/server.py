"""Starts SGLang with the run's token. Unless told otherwise it is on loopback, on a port that the OS chose."""

import json
import math
import os
import socket
import sys
import tempfile
from contextlib import ExitStack
from typing import Any

import torch

from pitstop import announcement, rpc
from pitstop.engines.common.memory import (
    BATCH_TOKENS,
    ROWS,
    cache_bytes,
    context_for,
    has_recurrent_layers,
    shares_a_gpu,
    state_bytes,
    text_config,
    token_bytes,
)
from pitstop.engines.common.ports import first_nodes_ports
from pitstop.engines.common.quantization import can_be_refitted, quantise_on_load
from pitstop.engines.common.served_model import served_config
from pitstop.engines.common.translate import flags_of, value_of
from pitstop.engines.sglang.adapter import SGLang
from pitstop.engines.sglang.kernels import kernel_flags
from pitstop.engines.sglang.lora import LORA_VARIABLE
from pitstop.messages import EngineSpec
from pitstop.models.huggingface import context_of
from pitstop.refit.net.hosts import LOOPBACK
from pitstop.refit.ops.allocator import drop_expandable_segments

_MOST_CACHED = 4 * ROWS  # sequences of the greatest length
_DERIVED_PORTS = 14  # with data-parallel attention, its processes meet on ports up to 13 past `--dist-init-addr`
_SIZES = ("--mem-fraction-static", "--max-total-tokens")
_OVERRIDES = "--json-model-override-args"


def memory_flags(spec: EngineSpec) -> dict[str, Any]:
    """Returns the sizes that apply unless the user gives others.

    SGLang's own fraction is of what is free when it starts, which depends on how far a trainer on its GPU has come.
    """
    flags: dict[str, Any] = {"context_length": context} if (context := context_for(spec)) else {}
    if shares_a_gpu(spec) and not any(flag.startswith(_SIZES) for flag in flags_of(spec.args)):
        budget = spec.gpu_share * torch.cuda.get_device_properties(spec.gpus[0]).total_memory
        room = cache_bytes(spec, budget, ROWS, BATCH_TOKENS, "max_total_tokens")
        longest, token = context or context_of(text_config(spec)) or 0, token_bytes(spec)
        if states := SGLang.state_slots * state_bytes(spec):  # they get half of the room, or more for short sequences
            sequence = min(longest * token, room // 2)
            rows = max(1, min(math.ceil(ROWS / spec.dp), (room - sequence) // (states + min(states, sequence))))
            flags["max_mamba_cache_size"] = spec.dp * rows * SGLang.state_slots
            room -= rows * states
        elif has_recurrent_layers(spec):  # only the fraction bounds other kinds of state
            flags["mem_fraction_static"] = round(spec.gpu_share, 3)
        # SGLang's input buffers have a place for each token of the cache, which a very small model makes gigabytes.
        tokens = min(room // token, _MOST_CACHED * longest or room)
        flags |= {"max_total_tokens": tokens, "max_running_requests": ROWS}
    return flags


def _with_overrides(flags: list[str], spec: EngineSpec, overrides: dict[str, Any]) -> list[str]:
    """Adds to what the user overrides in the model's config. Of a flag that is given twice, the last counts."""
    given = json.loads(value_of(flags, _OVERRIDES) or "{}")
    if "vision_config" in json.loads(served_config(spec.model)) and not spec.tower:
        given.setdefault("language_model_only", True)  # the flag of this name is refused for most families
    return [*flags, _OVERRIDES, json.dumps(given | overrides)]


def _flags(spec: EngineSpec, port: int) -> list[str]:
    token = os.environ[rpc.TOKEN_VARIABLE]
    ours: dict[str, Any] = {
        "model_path": spec.model,
        "dtype": spec.dtype,
        "tp_size": spec.layout.ranks,
        "attn_dp_size": spec.dp,
        "ep_size": spec.ep,
        "nnodes": spec.nodes,
        "node_rank": spec.node,
        "host": spec.host,
        "port": port,
        "random_seed": spec.seed,
        "skip_tokenizer_init": not spec.text,
        "skip_server_warmup": True,
        "enable_return_routed_experts": spec.routing,
        "log_level": "warning",  # at `info` it logs its arguments, and every batch
    }
    if spec.name:
        ours["served_model_name"] = spec.name
    if spec.gpus:
        ours["base_gpu_id"] = spec.gpus[0]
        ours["enable_memory_saver"] = spec.colocated  # without it, releasing memory frees none
        if can_be_refitted(spec):
            ours |= kernel_flags(spec.args, torch.cuda.get_device_capability(spec.gpus[0]))
    else:
        ours |= {"device": "cpu", "disable_decode_cuda_graph": True, "disable_prefill_cuda_graph": True}
        ours["sleep_on_idle"] = True  # an idle scheduler would spin on the trainer's cores
    ours |= memory_flags(spec)
    return [*flags_of(ours), *flags_of(spec.args), f"--api-key={token}", f"--admin-api-key={token}"]


@announcement.announcing_failure()
def main() -> None:
    spec = EngineSpec.model_validate_json(sys.argv[1])
    # Bound but never listening: SGLang can bind it too, and the OS will give it to nobody else.
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind((spec.host, spec.port))
    port = reservation.getsockname()[1]
    # By default its ranks meet on a port that was probed and released, and that listens on every interface.
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = spec.rendezvous or f"file://{tempfile.mkdtemp()}/rendezvous"
    os.environ.setdefault("SGLANG_HOST_IP", spec.host if spec.nodes > 1 else LOOPBACK)
    os.environ.setdefault("SGLANG_LOAD_SNAPSHOT_USE_ZMQ", "1")  # its other way leaves a file in /dev/shm
    os.environ[LORA_VARIABLE] = spec.lora.model_dump_json() if spec.lora else ""
    if spec.colocated:  # its memory saver refuses them
        drop_expandable_segments()

    overrides = quantise_on_load(spec)  # before the plugin is loaded

    from sglang.launch_server import run_server
    from sglang.srt import plugins, server_args

    plugins.load_plugins()
    flags = _with_overrides(_flags(spec, port), spec, overrides)
    with ExitStack() as stack:
        if spec.dp > 1:
            host, first = stack.enter_context(first_nodes_ports(spec, _DERIVED_PORTS))
            flags.append(f"--dist-init-addr={host}:{first}")
        arguments = server_args.prepare_server_args(flags)
        announcement.announce_when_listening(spec.host, port)
        run_server(arguments)


if __name__ == "__main__":
    main()
