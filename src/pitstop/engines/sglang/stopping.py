"""Ends SGLang's requests at Pitstop's stop strings. Its own need a server that was started with a tokenizer."""

import functools
import weakref
from typing import Any

from pitstop.engines.common.stopping import STOP_KEY, stop_strings_for
from pitstop.stop_strings import StopStrings


def watch_for_stop_strings(request: Any) -> None:
    """Replaces SGLang's check for stop strings on a request that has Pitstop's, so that no other request pays."""
    if strings := (request.sampling_params.custom_params or {}).get(STOP_KEY):
        from sglang.srt.runtime_context import get_model, get_serving

        if stop := stop_strings_for(strings, get_serving().tokenizer_path, get_model().revision):
            # The reference is weak because SGLang frees a request by its count of references.
            request._check_str_based_finish = functools.partial(_finish_at, stop, weakref.proxy(request))


def _finish_at(stop: StopStrings, request: Any, new_tokens: int = 1) -> bool:
    if found := stop.find(request.output_ids, len(request.output_ids) - new_tokens):
        from sglang.srt.managers.req import FINISH_MATCHED_STR

        request.finished_reason, request.finished_len = FINISH_MATCHED_STR(found.string), found.length
    return found is not None
