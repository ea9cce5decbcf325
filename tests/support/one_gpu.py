"""Puts all the ranks of a vLLM or SGLang replica on one GPU, which neither engine allows."""

import os
from pathlib import Path

from pitstop.launch.environment import as_its_own_host
from tests.rigs.vllm.vllm_cpu_rig.parallel import gather_rows, sum_own_rows

_ARGS = {
    "vllm": {
        "worker_cls": f"{__name__}.Worker",
        "distributed_executor_backend": "mp",
        "disable_custom_all_reduce": True,
        "kv_cache_memory_bytes": 2**27,
        "gpu_memory_utilization": 0.02,
        "max_num_seqs": 16,
        "gdn_prefill_backend": "triton",  # FlashInfer may be missing
        "max_num_batched_tokens": 512,
        "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
    },
    "sglang": {
        "max_total_tokens": 8192,
        "max_running_requests": 32,
        "mem_fraction_static": 0.9,
        "max_mamba_cache_size": 160,
    },
}
_VARIABLES = {
    "SGLANG_RIG_ONE_GPU": "1",  # which tests/rigs/sglang-gpu reads
    "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
}


def spec_for(backend, monkeypatch):
    """Sets the variables for such a replica, and returns the fields of its EngineSpec.

    With VLLM_RIG_GRAPHS set, vLLM records CUDA graphs.
    """
    for name, value in _VARIABLES.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    eager = {"enforce_eager": "VLLM_RIG_GRAPHS" not in os.environ} if backend == "vllm" else {}
    return {"gpus": [0], "colocated": backend == "vllm", "args": _ARGS[backend] | eager}


def __getattr__(name):
    """Makes vLLM's worker when vLLM asks for it, since the tests' own interpreter may have no vLLM."""
    if name != "Worker":
        raise AttributeError(name)
    from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator
    from vllm.platforms import interface
    from vllm.v1.worker import gpu_worker

    # vLLM has these only through its own binding of NCCL, which wants a newer one than some torch builds bring.
    CudaCommunicator.all_gatherv, CudaCommunicator.reduce_scatterv = gather_rows, sum_own_rows
    del CudaCommunicator.reduce_scatterv_into_output

    class Worker(gpu_worker.Worker):
        def init_device(self):
            os.environ.update(as_its_own_host(str(os.getpid())))
            gpus = self.parallel_config.assigned_physical_gpu_ids
            interface._assigned_physical_gpu_ids = self.parallel_config.assigned_physical_gpu_ids = gpus[:1] * 8
            super().init_device()

    globals()[name] = Worker
    return Worker
