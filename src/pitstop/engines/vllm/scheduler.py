"""Extends vLLM's scheduler to send a sample's logprobs once, with its last token.

With hundreds of sequences on a small model, vLLM's engine waits for its own Python and not for the GPU. A quarter of
that Python slices each token's logprob into three arrays, encodes them, and builds objects of them in the API server.
All else about a token, such as the version of the weights that sampled it, still goes out with its step.

A request asks for this in `vllm_xargs`. The logprobs come as its `stop_reason`, which is the one free field that the
API server passes on for each sample.

A sampling mask is read from the likeliest tokens' logprobs, which are finite only where the sampler kept the token.
vLLM's own `return_sampling_mask` needs Model Runner V2, and makes the server refuse greedy and untruncated requests.
"""

import dataclasses
import os
from typing import Any

import numpy as np

from pitstop.engines.vllm.adapter import LOGPROBS_AT_END, MASK_ROOM, encoded_logprobs
from pitstop.engines.vllm.core import add_refit_methods
from pitstop.engines.vllm.images import keep_pixels
from pitstop.engines.vllm.kept_cache import KeepsRunningCache
from pitstop.engines.vllm.plugin import OWN_SCHEDULER_VARIABLE
from pitstop.engines.vllm.stopping import StopsAtStrings


def make_scheduler(vllm_config: Any, **options: Any) -> Any:
    """Is given to vLLM as its scheduler's class. It extends the class that vLLM, or the user, would have chosen."""
    add_refit_methods()  # here, because this is the only code of Pitstop's that the engine core alone runs
    if not vllm_config.use_v2_model_runner:
        keep_pixels()
    settings = vllm_config.scheduler_config
    ours, settings.scheduler_cls = settings.scheduler_cls, os.environ.get(OWN_SCHEDULER_VARIABLE)
    base, settings.scheduler_cls = settings.get_scheduler_cls(), ours
    bases = (_KeepsLogprobs, StopsAtStrings, KeepsRunningCache, base)
    return type(base.__name__, bases, {})(vllm_config=vllm_config, **options)


@dataclasses.dataclass
class _Kept:
    """Holds what a request will be sent with its last token."""

    room: int  # for each token's sampling mask, or 0 if it wants none
    logprobs: list[float] = dataclasses.field(default_factory=list)
    masks: list[np.ndarray] = dataclasses.field(default_factory=list)


class _KeepsLogprobs:
    """Keeps the logprobs of the requests that ask for it, on the requests themselves."""

    requests: dict[str, Any]
    vllm_config: Any

    def add_request(self, request: Any) -> None:
        params = request.sampling_params
        if params and params.extra_args and params.extra_args.get(LOGPROBS_AT_END):
            room = params.extra_args.get(MASK_ROOM)
            room = max(0, min(room, self.vllm_config.model_config.get_vocab_size())) if type(room) is int else 0
            params.logprobs, request.kept_logprobs = room or params.logprobs or 0, _Kept(room)
        super().add_request(request)  # type: ignore[misc]

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        requests = {key: self.requests[key] for key in scheduler_output.num_scheduled_tokens if key in self.requests}
        kept = {key: request.kept_logprobs for key, request in requests.items() if hasattr(request, "kept_logprobs")}
        logprobs, rows = model_runner_output.logprobs, model_runner_output.req_id_to_index
        if logprobs and len(kept) == len(requests):
            model_runner_output = dataclasses.replace(model_runner_output, logprobs=None)
        by_client = super().update_from_output(scheduler_output, model_runner_output)  # type: ignore[misc]
        if not (kept and logprobs):
            return by_client

        sampled, starts = logprobs.logprobs[:, 0].tolist(), logprobs.cu_num_generated_tokens
        sizes = np.isfinite(logprobs.logprobs[:, 1:]).sum(1).tolist()  # they come in falling order
        for output in (output for outputs in by_client.values() for output in outputs.outputs):
            if (own := kept.get(output.request_id)) is not None and output.new_token_ids:
                start = rows[output.request_id] if starts is None else starts[rows[output.request_id]]
                stop = start + len(output.new_token_ids)
                own.logprobs += sampled[start:stop]
                for row in range(start, stop) if own.room else ():
                    own.masks.append(logprobs.logprob_token_ids[row, 1 : 1 + sizes[row]].astype(np.int32))
                output.new_logprobs = None
                if output.finish_reason is not None:
                    output.stop_reason = encoded_logprobs(own.logprobs, own.masks)
        return by_client
