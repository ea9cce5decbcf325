"""Compares the config that a server started with, and its engine's overrides, with a model's."""

import json
from typing import Any

from pitstop.diagnosis.findings import Finding, Outcome, counted
from pitstop.messages import EngineInfo
from pitstop.models.same_model import differences


def check_config(info: EngineInfo, config: Any) -> Finding:
    import transformers

    if info.config is None:
        return Finding("config", Outcome.UNKNOWN, "the server does not show its config")
    try:
        theirs = transformers.AutoConfig.for_model(**json.loads(info.config))
    except Exception as error:
        return Finding("config", Outcome.UNKNOWN, f"transformers cannot read the server's here: {error!s:.200}")
    if info.quantization:  # the weights show whether it is the checkpoint's
        theirs.quantization_config = getattr(config, "quantization_config", None)
    if found := differences(config, theirs):
        text = f"it has another config, in {counted(len(found), 'setting')}. No refit changes that, so restart it"
        return Finding("config", Outcome.DIFFERS, text, found[:12])
    return Finding("config", Outcome.SAME, "every setting that affects the logits is equal")
