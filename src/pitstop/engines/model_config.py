"""An engine tells the controller which config its model was built from."""

import functools
import json
from collections.abc import Mapping
from typing import Any


def served_config(model: str, revision: str | None = None, overrides: Mapping[str, Any] | None = None) -> str:
    """Returns the model's config.json, with what the engine's own settings override.

    Call it as the engine starts: the file is read only once, because the folder may later get another checkpoint. The
    engine's own config object will not do, since engines rewrite it and have other versions of transformers.
    """
    return json.dumps(_merged(_stored(model, revision), overrides or {}))


@functools.cache
def _stored(model: str, revision: str | None) -> dict[str, Any]:
    import transformers

    return transformers.PretrainedConfig.get_config_dict(model, revision=revision)[0]


def _merged(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(settings)
    for key, value in overrides.items():
        if key == "rope_scaling" and merged.get("rope_parameters"):  # the same setting, under its older name
            key = "rope_parameters"
        if key == "rope_parameters" and isinstance(value, dict) and "type" in value:
            value = {"rope_type": value["type"]} | value
        both_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merged(merged[key], value) if both_tables else value
    return merged
