"""Starts vLLM with the run's token. Unless told otherwise it is on loopback, on a port that the OS chose."""

import math
import os
import socket
import sys
from argparse import Namespace
from contextlib import ExitStack
from importlib.metadata import entry_points, version
from multiprocessing import resource_tracker
from typing import Any
from urllib.parse import urlsplit

from pitstop import announcement
from pitstop.engines.common.memory import BATCH_TOKENS, ROWS, cache_bytes, context_for, shares_a_gpu, state_bytes
from pitstop.engines.common.ports import first_nodes_ports
from pitstop.engines.common.quantization import can_be_refitted, quantise_on_load
from pitstop.engines.common.served_model import served_config
from pitstop.engines.common.translate import flags_of
from pitstop.engines.vllm import images
from pitstop.engines.vllm.adapter import VLLM
from pitstop.engines.vllm.data_parallel import CORES_VARIABLE
from pitstop.engines.vllm.kernels import choose_kernels
from pitstop.engines.vllm.plugin import BACKEND, LORA_KEY, OWN_SCHEDULER_VARIABLE, QUANTISING_FORMAT
from pitstop.messages import EngineSpec
from pitstop.refit.net.hosts import LOOPBACK

# The last is the outermost, so the token is checked before any other runs, the user's too.
_MIDDLEWARE = ("guard.SamplingGuard", "routes.RefitRoutes", "inspection.InspectionRoute", "guard.TokenGuard")


def _flags(spec: EngineSpec, port: int) -> list[str]:
    ours: dict[str, Any] = {
        "model": spec.model,
        "dtype": spec.dtype,
        "tensor_parallel_size": spec.tp,
        "data_parallel_size": spec.dp,
        "enable_expert_parallel": spec.ep > 1,
        "host": spec.host,
        "port": port,
        "seed": spec.seed,
        "logprobs_mode": "processed_logprobs",
        "weight_transfer_config": {"backend": BACKEND},
        "worker_extension_cls": "pitstop.engines.vllm.worker.WorkerExtension",
        "disable_uvicorn_access_log": True,
        "enable_return_routed_experts": spec.routing,
        "language_model_only": not spec.tower,
    }
    if spec.name:
        ours["served_model_name"] = spec.name
    if spec.nodes > 1:
        store = urlsplit(spec.rendezvous)
        ours |= {"nnodes": spec.nodes, "node_rank": spec.node, "master_addr": store.hostname, "master_port": store.port}
    if not spec.text:
        ours |= {"skip_tokenizer_init": not spec.tower, "generation_config": "vllm"}  # its processor needs one
    if spec.gpus:
        ours |= {"device_ids": ",".join(map(str, spec.gpus)), "enable_sleep_mode": spec.colocated}
        if spec.gpu_share < 1:
            ours["gpu_memory_utilization"] = round(spec.gpu_share, 3)
    middleware = [f"--middleware=pitstop.engines.vllm.{name}" for name in _MIDDLEWARE]
    return [*flags_of(ours), *(images.FLAGS if spec.tower else ()), *flags_of(spec.args, negate=True), *middleware]


def _fit_memory(arguments: Namespace, spec: EngineSpec) -> None:
    """Fills in the sizes that the user has left open.

    Left to itself, vLLM sizes its cache by how free memory falls while it starts, and so counts a trainer's as its own.
    It also fails to start if its cache cannot hold the recurrent states of `max_num_seqs` sequences.
    """
    from vllm.platforms import current_platform

    arguments.max_model_len = arguments.max_model_len or context_for(spec)
    if not spec.gpus or arguments.num_gpu_blocks_override:
        return
    # Each core has these limits, and the experts take the tokens of all cores at once.
    rows = arguments.max_num_seqs or math.ceil(ROWS / spec.dp)
    tokens = arguments.max_num_batched_tokens or max(rows, BATCH_TOKENS // spec.dp)
    states = 0 if arguments.max_num_seqs else VLLM.state_slots * state_bytes(spec)

    def room() -> int:
        budget = arguments.gpu_memory_utilization * current_platform.get_device_total_memory(spec.gpus[0])
        return cache_bytes(spec, budget, rows, tokens * spec.dp, "kv_cache_memory_bytes")

    if shares_a_gpu(spec) and not arguments.kv_cache_memory_bytes:
        arguments.kv_cache_memory_bytes, arguments.max_num_batched_tokens = room(), tokens
        arguments.max_num_seqs = rows
    if states:
        arguments.max_num_seqs = max(1, min(rows, (arguments.kv_cache_memory_bytes or room()) // states))


def _fit_weights(arguments: Namespace, spec: EngineSpec, overrides: dict[str, Any]) -> None:
    """Has vLLM hold the weights as a publisher sends them."""
    from vllm.platforms import current_platform

    if overrides:
        arguments.hf_overrides = {**arguments.hf_overrides, **overrides}
        arguments.load_format = "dummy" if arguments.load_format == "dummy" else QUANTISING_FORMAT
    if spec.gpus and can_be_refitted(spec):
        choose_kernels(arguments, tuple(current_platform.get_device_capability(spec.gpus[0])))


def _check_plugin() -> None:
    allowed = os.environ.get("VLLM_PLUGINS", BACKEND).split(",")
    if BACKEND not in entry_points(group="vllm.general_plugins").names or BACKEND not in allowed:
        sys.exit(f"vLLM cannot load Pitstop's plugin; install Pitstop beside it, and keep {BACKEND} in VLLM_PLUGINS")


@announcement.announcing_failure()
def main() -> None:
    spec = EngineSpec.model_validate_json(sys.argv[1])
    _check_plugin()
    listener = socket.socket()  # vLLM listens on it once the model is loaded
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, spec.port != 0)
    listener.bind((spec.host, spec.port))
    port = listener.getsockname()[1]
    os.environ |= {"VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    os.environ[CORES_VARIABLE] = str(spec.dp)
    os.environ.pop("VLLM_API_KEY", None)  # a request cannot carry both that key and the token
    os.environ.setdefault("VLLM_HOST_IP", spec.host if spec.nodes > 1 else LOOPBACK)
    if not spec.gpus:
        os.environ["VLLM_TARGET_DEVICE"] = "cpu"  # or it would take a GPU that it was not given

    try:
        import uvloop
        from vllm.entrypoints.cli.serve import run_headless
        from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
        from vllm.entrypoints.common.startup import cli_env_setup
        from vllm.entrypoints.launchers.api_server.entry import run_server_worker
        from vllm.logger import configure_logging_from_args
        from vllm.utils.argparse_utils import FlexibleArgumentParser
        from vllm.utils.system_utils import set_ulimit
    except ImportError as error:
        sys.exit(f"vLLM {version('vllm')} cannot be started ({error}); install vllm==0.33.0")

    # Otherwise the engine core would start it, and on shutdown vLLM kills the core's descendants with it.
    resource_tracker.ensure_running()
    cli_env_setup()
    images.take_images()
    overrides = quantise_on_load(spec)  # before the parser loads the plugin
    arguments = make_arg_parser(FlexibleArgumentParser(prog="vllm")).parse_args(_flags(spec, port))
    _fit_memory(arguments, spec)
    _fit_weights(arguments, spec, overrides)
    if spec.lora:
        arguments.additional_config = {**arguments.additional_config, LORA_KEY: spec.lora.model_dump()}
    os.environ |= {OWN_SCHEDULER_VARIABLE: arguments.scheduler_cls} if arguments.scheduler_cls else {}
    arguments.scheduler_cls = "pitstop.engines.vllm.scheduler.make_scheduler"
    configure_logging_from_args(arguments)
    validate_parsed_serve_args(arguments)
    set_ulimit()
    served_config(arguments.model, arguments.revision)
    with ExitStack() as stack:
        if spec.dp > 1 and spec.nodes > 1:  # vLLM would have its cores meet on a fixed port of the controller's host
            meeting = stack.enter_context(first_nodes_ports(spec, 1))
            arguments.data_parallel_address, arguments.data_parallel_rpc_port = meeting
        if spec.node:  # it has no API server, and the first node waits for it
            announcement.announce(spec.host, port)
            arguments.api_server_count = 0
            return run_headless(arguments)
        announcement.announce_when_listening(spec.host, port)
        return uvloop.run(run_server_worker(f"http://{spec.host}:{port}", listener, arguments))


if __name__ == "__main__":
    main()
