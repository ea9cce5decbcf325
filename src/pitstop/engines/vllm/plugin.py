"""Registers both halves of a refit in every vLLM process, through `vllm.general_plugins`.

It loads neither until it is chosen.
"""

import functools
import os

from pitstop.announcement import announce_logged_failures
from pitstop.engines.vllm.data_parallel import bind_stores_to_their_host, core_count

BACKEND = "pitstop"
OWN_SCHEDULER_VARIABLE = "PITSTOP_VLLM_SCHEDULER"  # the class that the user has given, which Pitstop's extends
QUANTISING_FORMAT = "pitstop_fp8"  # a `load_format`
LORA_KEY = "pitstop_lora"  # in `additional_config`, which is part of the key to vLLM's compile cache
# vLLM catches an exception, logs it in these words, and exits with 0. If a later rank raised, the first waits for it
# in a collective instead. A worker survives a call that fails outside these methods.
_METHODS = "execute_model|sample_tokens|determine_available_memory|initialize_from_config|compile_or_warm_up\\w+"
_FATAL_LOGS = {
    "vllm.v1.executor.multiproc_executor": rf"WorkerProc failed|Worker proc \S+ died"
    rf"|WorkerProc hit an exception.*, in ({_METHODS})\n",
    "vllm.v1.engine.core": "EngineCore (failed to start|encountered a fatal error)",
    "vllm.v1.engine.async_llm": "AsyncLLM output_handler failed",
}


def register() -> None:
    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory

    from pitstop.engines.common.quantization import MODEL_VARIABLE

    WeightTransferEngineFactory.register_engine(BACKEND, "pitstop.engines.vllm.factory_backend", "FactoryBackend")
    register_trainer()
    if os.environ.get(MODEL_VARIABLE):
        from vllm.model_executor.model_loader import register_model_loader

        from pitstop.engines.vllm.loader import QuantisingLoader

        register_model_loader(QUANTISING_FORMAT)(QuantisingLoader)
    if core_count() > 1:
        bind_stores_to_their_host()
    for logger, pattern in _FATAL_LOGS.items():
        announce_logged_failures(logger, pattern)


@functools.cache  # vLLM refuses a name that it already has
def register_trainer() -> None:
    from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

    WeightTransferTrainerFactory.register_engine(BACKEND, "pitstop.api.vllm", "PitstopTrainerEngine")
