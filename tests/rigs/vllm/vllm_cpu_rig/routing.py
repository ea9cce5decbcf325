"""Is the worker of a server that returns routed experts.

vLLM connects its record of them only to Model Runner V2, which needs Triton. This connects the same record to V1.
"""

from types import SimpleNamespace

import numpy as np
from vllm.distributed.aux_output_connector.worker import get_aux_output_connector
from vllm.v1.worker import cpu_model_runner
from vllm.v1.worker.cpu_worker import CPUWorker


class Runner(cpu_model_runner.CPUModelRunner):
    def initialize_kv_cache(self, cache_config, *arguments, **options):
        super().initialize_kv_cache(cache_config, *arguments, **options)
        self.record = get_aux_output_connector(self.model, self.vllm_config, cache_config)

    def execute_model(self, scheduled, *arguments, **options):
        self.record.begin_step(scheduled.aux_output_connector_metadata)
        self.counts = scheduled.num_scheduled_tokens
        return super().execute_model(scheduled, *arguments, **options)

    def sample_tokens(self, *arguments, **options):
        ids = list(self.input_batch.req_ids)
        batch = SimpleNamespace(
            req_ids=ids,
            query_start_loc_np=np.cumsum([0, *map(self.counts.get, ids)]),
            num_computed_tokens_np=self.input_batch.num_computed_tokens_cpu[: len(ids)].copy(),
        )
        output = super().sample_tokens(*arguments, **options)
        if not (pending := self.record.prepare_output(batch)):  # only the first rank has any
            return output
        if not self.use_async_scheduling:
            return with_experts(output, pending)
        get_output = output.get_output
        output.get_output = lambda: with_experts(get_output(), pending)
        return output


def with_experts(output, pending):
    sampled = np.array(list(map(len, output.sampled_token_ids)))
    pending.enqueue_cpu_copy(sampled, np.zeros_like(sampled))
    output.aux_output_connector_output = pending.process_output()
    return output


class Worker(CPUWorker):
    def init_device(self):
        super().init_device()
        self.model_runner.__class__ = Runner
