"""Refuses `engine.quantization` for an engine, a model, a layout or a GPU that cannot take it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pitstop.config.layout import ReplicaLayout
from pitstop.config.schema import Config, EngineConfig
from pitstop.errors import InputError
from pitstop.launch.gpus import compute_capabilities
from pitstop.models.dequantise import cache_folder, stored_format, stored_quantization, without_quantization
from pitstop.models.huggingface import ModelInfo, first_count, head_size, in_experts, layer_configs, meta_model
from pitstop.models.quantization import Shapes, checkpoint_shapes, projections_of
from pitstop.models.storage import stored_shapes
from pitstop.refit.layout.blocks import BLOCK, SPLIT_BY_COLUMNS, SPLIT_BY_ROWS

_FIRST_WITH_FP8 = (8, 9)  # CUDA's compute capability of Ada


def check_quantization(engine: type, settings: EngineConfig, model: ModelInfo, dtype: str, gpus: Sequence[int]) -> None:
    """Raises InputError unless the engine can hold the model as a publisher quantises it.

    `gpus` are those of its GPUs that are on this machine.
    """
    if not settings.quantization:
        return
    try:
        if settings.quantization not in getattr(engine, "quantizations", ()):
            raise InputError(f"the {settings.backend} engine cannot generate in FP8, as vllm and sglang can")
        if dtype == "float32":
            raise InputError("an engine in FP8 needs the dtype bfloat16 or float16 for its other layers, not float32")
        if getattr(model.config, "quantization_config", None):
            raise InputError("the model is quantised already")
        _check_blocks(model.config, settings)
        _check_stored(model.name)
        _check_gpus(gpus)
    except InputError as error:
        raise InputError(f"{error}. Change that, or leave out the quantization") from None


def as_trained(config: Config, model: ModelInfo) -> tuple[ModelInfo, str]:
    """Returns the model as the run's workers get it, and the plan's line on that if it is stored quantised.

    Raises InputError for a format that cannot be dequantised. An evaluation serves any as it is stored.
    """
    if not (config.trainer.ranks and (settings := stored_quantization(model.whole_config))):
        return model, ""
    stored, whole = stored_format(config.model, settings), without_quantization(model.whole_config)
    gib = 2 * meta_model(whole).num_parameters() / 2**30
    line = (
        f"stored in {stored}; the run starts from a dequantised copy of about {gib:,.1f} GiB, kept in {cache_folder()}"
    )
    return replace(model, config=whole.get_text_config(), wrapper=model.wrapper and whole), line


def _check_blocks(model_config: Any, settings: EngineConfig) -> None:
    """Raises InputError unless each rank of a replica would hold whole blocks of all the model's projections."""
    shapes = projections_of(checkpoint_shapes(meta_model(model_config)))
    layout = settings.layout

    def misfit(**changes: int) -> str | None:
        return next(_misfits(shapes, model_config, replace(layout, **changes)), None)

    if problem := misfit():
        fewer = (tp for tp in range(layout.tp - 1, 0, -1) if layout.tp % tp == 0 and tp * layout.dp % layout.ep == 0)
        fitting = [f"a tp of {tp}" for tp in fewer if not misfit(tp=tp)][:1]
        fitting += [] if misfit(ep=layout.ranks) else [f"an ep of {layout.ranks}"]
        advice = f"; {' or '.join(fitting)} would fit" if fitting else ""
        raise InputError(f"an engine needs FP8 weights in whole blocks of {BLOCK} x {BLOCK}, but {problem}{advice}")


def _check_stored(name: str) -> None:
    """Checks the model's files, if they are on this machine. They may stack experts though its config does not tell."""
    from huggingface_hub import try_to_load_from_cache

    config_file = f"{name}/config.json" if Path(name).is_dir() else try_to_load_from_cache(name, "config.json")
    if isinstance(config_file, str) and (shapes := stored_shapes(str(Path(config_file).parent))):
        projections_of(shapes)


def _check_gpus(gpus: Sequence[int]) -> None:
    for gpu, capability in compute_capabilities(gpus).items():
        if capability < _FIRST_WITH_FP8:
            raise InputError(
                f"GPU {gpu} has compute capability {capability[0]}.{capability[1]}, and FP8 needs 8.9 or more, as an "
                "L40S or an H100 has"
            )


def _misfits(shapes: Shapes, model_config: Any, layout: ReplicaLayout) -> Iterator[str]:
    """Describes each stretch of rows or columns that a rank would hold, and that ends inside a block.

    Engines stack a layer's projections and their scales, and quantise activations in runs of a block's width. So even
    an edge that no other rank shares has to be a block's.
    """
    layer = layer_configs(model_config)[0]
    kv_heads = first_count(layer, ("num_key_value_heads", "num_attention_heads")) or 1
    for name, (rows, columns) in shapes.items():
        kind = name.split(".")[-2]
        ways = layout.ranks // layout.ep if in_experts(name) else layout.tp
        keys = kv_heads * head_size(layer)
        parts = {
            "k_proj": [(rows, min(ways, kv_heads))],  # ranks that outnumber the heads share them
            "v_proj": [(rows, min(ways, kv_heads))],
            "qkv_proj": [(rows - 2 * keys, ways), (keys, min(ways, kv_heads))],
            "gate_up_proj": [(rows // 2, ways)],
        }.get(kind, [(rows, ways)] if kind in SPLIT_BY_ROWS else [])
        stretches = [("rows", *part) for part in parts] + [
            ("columns", columns, ways if kind in SPLIT_BY_COLUMNS else 1)
        ]
        for noun, length, ranks in stretches:
            if length % (ranks * BLOCK):
                divided = f", which {ranks} ranks divide" if ranks > 1 else ""
                yield f"{name} has {length:,} {noun}{divided}"
