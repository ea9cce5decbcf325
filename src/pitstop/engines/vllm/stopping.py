"""Extends vLLM's scheduler to end requests at Pitstop's stop strings.

vLLM's own are found in the API server, which needs a tokenizer for that, and aborts the request some steps later.
"""

from typing import Any

from pitstop.engines.common.stopping import STOP_KEY, stop_strings_for


class StopsAtStrings:
    """Looks for the stop strings that a request has in `vllm_xargs`, where vLLM looks for its stop tokens."""

    vllm_config: Any

    def add_request(self, request: Any) -> None:
        params, model = request.sampling_params, self.vllm_config.model_config
        strings = params and params.extra_args and params.extra_args.get(STOP_KEY)
        if stop := stop_strings_for(strings, model.tokenizer, model.tokenizer_revision):
            request.pitstop_stop = stop
            self._update_request_with_output = self._update_and_look  # only now, so that other runs do not pay
        super().add_request(request)  # type: ignore[misc]

    def _update_and_look(self, request: Any, new_tokens: list[int], **options: Any) -> tuple[list[int], bool]:
        known = request.num_output_tokens
        kept, stopped = super()._update_request_with_output(request, new_tokens, **options)  # type: ignore[misc]
        stop = getattr(request, "pitstop_stop", None)
        if stop and stop.find(request.output_token_ids, known):
            from vllm.v1.request import RequestStatus

            request.status, stopped = RequestStatus.FINISHED_STOPPED, True
        return kept, stopped
