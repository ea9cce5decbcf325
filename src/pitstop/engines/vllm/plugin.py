"""Found by every vLLM process through the entry point group `vllm.general_plugins`. It loads nothing until chosen."""

BACKEND = "pitstop"


def register() -> None:
    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory

    WeightTransferEngineFactory.register_engine(BACKEND, "pitstop.engines.vllm.backend", "Backend")
