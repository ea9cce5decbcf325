"""What each fork server imports: libraries only, so that Pitstop's own imports are still tested in every process."""

import importlib
import multiprocessing
import os

_EVERYWHERE = [
    "aiohttp.web",
    "pydantic.main",
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
]


def _import(*modules):
    for module in (*modules, *_EVERYWHERE):
        importlib.import_module(module)


def pitstop():
    _import("math_verify", "peft", "rich.live", "rich.progress", "typer")


def megatron():
    _import("megatron.core.models.gpt", "megatron.core.optimizer")


def sglang():
    importlib.import_module("sglang_cpu_rig").prepare()
    _import("sglang.launch_server", "sglang.srt.entrypoints.http_server", "sglang_cpu_rig.models.families")
    # It would spawn its scheduler and its detokenizer, and each would import all this again.
    multiprocessing.set_start_method = lambda *_, **__: None
    # After a fork, torch makes its pool of threads anew, and fails if several of a loader's threads ask at once.
    torch = importlib.import_module("torch")
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(torch.get_num_threads()))


def vllm():
    _import("vllm.entrypoints.launchers.api_server.entry", "vllm.v1.engine.async_llm", "vllm.v1.worker.cpu_worker")
