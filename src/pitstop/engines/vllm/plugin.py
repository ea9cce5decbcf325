"""Registers the refit backend in every vLLM process, through `vllm.general_plugins`. It loads nothing until chosen."""

from pitstop.announcement import announce_logged_failures

BACKEND = "pitstop"
OWN_SCHEDULER_VARIABLE = "PITSTOP_VLLM_SCHEDULER"  # the class that the user has given, which Pitstop's extends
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

    WeightTransferEngineFactory.register_engine(BACKEND, "pitstop.engines.vllm.backend", "RefitBackend")
    for logger, pattern in _FATAL_LOGS.items():
        announce_logged_failures(logger, pattern)
