"""Lets a server that runs without a tokenizer stop at strings. It loads one for the first request that has any."""

import functools
import logging

from pitstop.stop_strings import Spelling, StopStrings, checked_strings

STOP_KEY = "pitstop_stop"  # carries the strings, among the custom settings of an engine's own request

log = logging.getLogger("pitstop")


def stop_strings_for(strings: object, tokenizer: str, revision: str | None = None) -> StopStrings | None:
    """Returns what finds a request's stop strings, or None if it has none or they cannot be looked for.

    It raises nothing, since that would end a scheduler. The request then runs on, and its rollout worker cuts it.
    """
    if not strings or (spelling := _spelling(tokenizer, revision)) is None:
        return None
    try:
        return StopStrings(checked_strings(strings, "a request's stop"), spelling)
    except ValueError as error:
        log.warning("%s; it is ignored", error)
        return None


@functools.cache
def _spelling(tokenizer: str, revision: str | None) -> Spelling | None:
    import transformers

    try:
        loaded = transformers.AutoTokenizer.from_pretrained(tokenizer, revision=revision, trust_remote_code=False)
    except Exception as error:
        log.warning("replies will run on past their stop strings, as %s has no usable tokenizer: %s", tokenizer, error)
        return None
    return Spelling(loaded)
