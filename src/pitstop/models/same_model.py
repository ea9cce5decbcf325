"""Checks that a running server would compute, with a checkpoint's weights, what the checkpoint's config describes.

A refit changes only weights, so a server keeps the rotary base, the window and all else that it started with.
"""

import dataclasses
import json
import re
from typing import Any

from pitstop.errors import InputError, WorkerError
from pitstop.messages import EngineInfo

# These say nothing of the logits of a model in eval mode. Any other setting counts, so a new one is not missed.
_HARMLESS = re.compile(
    r"transformers_version|architectures|dtype|use_cache|return_dict|output_\w*(states|attentions|logits)"
    r"|id2label|label2id|problem_type|summary_\w+|chunk_size_feed_forward|pretraining_tp|\w+_token_(id|ids|index)"
    r"|\w*(dropout|pdrop|layerdrop|jitter|loss_coef|loss_alpha)\w*|initializer_\w+|init_std"
    r"|max_window_layers"  # it has gone into layer_types
)
# Models and engines read these even from a config whose class does not declare them.
_UNDECLARED = (
    *("model_type", "per_layer_config", "quantization_config", "rope_parameters", "sliding_window", "is_causal"),
    *("dual_chunk_attention_config", "attention_chunk_size", "logit_scale", "scoring_func", "topk_method"),
)
_SCALED_BY_CONTEXT = ("dynamic", "yarn", "longrope")


def check_same_model(info: EngineInfo, folder: str, server: str) -> None:
    """Raises if the config in `folder` is not the server's. An engine that does not give its config passes."""
    if info.config is not None:
        check_same_config(info, config_of(folder), server)


def config_of(model: str) -> Any:
    """Reads the transformers config of a folder or a hub name."""
    import transformers

    try:
        return transformers.AutoConfig.from_pretrained(model, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the config of {model}: {error!s:.200}") from None


def check_same_config(info: EngineInfo, ours: Any, server: str) -> None:
    """Does as `check_same_model` does, for a transformers config."""
    if info.config is None:
        return
    import transformers

    try:
        theirs = transformers.AutoConfig.for_model(**json.loads(info.config))
    except Exception as error:
        raise WorkerError(f"{server} has a config that transformers cannot read here: {error!s:.200}") from None
    if found := differences(ours, theirs, quantised=bool(info.quantization)):
        raise WorkerError(
            f"{server} was started with another config than that of {ours.name_or_path or 'the model'}: "
            f"{'; '.join(found[:6])}. Only weights can be replaced, so start the server from this model"
        )


def check_same_quantization(
    info: EngineInfo, quantization: str | None, server: str, setting: str = "engine.quantization"
) -> None:
    """Raises unless the server takes weights in the form in which they are published, which `setting` chooses."""
    if info.quantization and not quantization:
        raise WorkerError(f'{server} generates in FP8; set {setting} = "{info.quantization}"')
    if quantization and not info.quantization:
        raise WorkerError(
            f"{server} does not generate in FP8; start it with --quantization {quantization}, or send it an "
            f"unquantised model without {setting}"
        )


def differences(ours: Any, theirs: Any, quantised: bool = False) -> list[str]:
    """Describes each setting that differs between two transformers configs and changes what the model computes.

    If the server is `quantised`, unquantised weights are its own model's too, since a refit quantises them.
    """
    if bool(ours.sub_configs) != bool(theirs.sub_configs):  # one is the other's decoder, without its towers
        ours, theirs = ours.get_text_config(), theirs.get_text_config()
    here, there = _settings(ours), _settings(theirs)
    names = ["model_type"] if ours.model_type != theirs.model_type else sorted(here.keys() | there.keys())
    if quantised:
        names = [name for name in names if "quantization_config" not in name.split(".")]
    return [
        f"{name} is {here.get(name)!r:.80} in the checkpoint and {there.get(name)!r:.80} on the server"
        for name in names
        if here.get(name) != there.get(name)
    ]


def _settings(config: Any) -> dict[str, Any]:
    """Returns the settings that count, under dotted names. The config's class has filled in its defaults."""
    declared = {field.name for field in dataclasses.fields(config)}
    names = {*declared, *(config.attribute_map.get(name, name) for name in declared), *_UNDECLARED}
    values = config.to_dict() | {name: getattr(config, name, None) for name in config.sub_configs}
    settings = _flat({name: values.get(name) for name in names if not _HARMLESS.fullmatch(name)})
    if not any(name.endswith("rope_type") and value in _SCALED_BY_CONTEXT for name, value in settings.items()):
        settings.pop("max_position_embeddings", None)  # it is only a limit, or else shows in a tensor's shape
    if set(settings.get("layer_types", ())) == {"full_attention"}:
        settings.pop("sliding_window", None)
        settings.pop("use_sliding_window", None)
    return settings


def _flat(table: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in table.items():
        if dataclasses.is_dataclass(value):
            flat |= {f"{name}.{inner}": each for inner, each in _settings(value).items()}
        elif isinstance(value, dict):
            flat |= {f"{name}.{inner}": each for inner, each in _flat(value).items()}
        elif value is not None and not _says_nothing(name, value, table):
            flat[name] = list(value) if isinstance(value, tuple) else value
    return flat


def _says_nothing(name: str, value: Any, table: dict[str, Any]) -> bool:
    """Finds the older name of `rope_type`, and a default that some savers spell out."""
    return (name == "type" and "rope_type" in table) or (name == "partial_rotary_factor" and value == 1)
