"""Turns a model that was published quantised into a plain one, from which any trainer and any engine can start."""

import copy
import fcntl
import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash

from pitstop.errors import InputError
from pitstop.models.same_model import config_of
from pitstop.models.source import SourceModel
from pitstop.models.storage import stored_tensors, write_weights
from pitstop.refit.errors import listing
from pitstop.refit.layout.blocks import SCALE_SUFFIX

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the magnitudes of MXFP4, whose fourth bit is the sign
_E8M0_BIAS = 127  # of a scale that is stored as its exponent alone


def stored_quantization(config: Any) -> dict[str, Any]:
    """Returns the `quantization_config` of a transformers config or of its text model's, which may be empty."""
    settings = (getattr(each, "quantization_config", None) for each in (config, config.get_text_config()))
    return next(filter(None, settings), {})


def without_quantization(config: Any) -> Any:
    """Returns the config that the model has once it is dequantised."""
    config = copy.deepcopy(config)
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
    return config


def stored_format(model: str, settings: Mapping[str, Any]) -> str:
    """Names the format that a `quantization_config` describes, or raises InputError if it cannot be dequantised."""
    method = settings.get("quant_method", "an unnamed format")
    if method == "mxfp4":
        return "MXFP4"
    if method == "fp8" and settings.get("weight_block_size"):
        return "block FP8"
    raise InputError(
        f"the model {model} is quantised with {'fp8 without blocks' if method == 'fp8' else method}, and only block "
        "FP8 and MXFP4 can be dequantised for training; train the unquantised model"
    )


def cache_folder() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE, "pitstop", "dequantised")


def dequantised(folder: str) -> str:
    """Returns the folder itself or, if it is quantised, a plain copy in the cache, which the first caller writes."""
    source, config = Path(folder), config_of(folder)
    if not (settings := stored_quantization(config)):
        return folder
    stored_format(folder, settings)
    files = sorted((str(path.resolve()), path.stat().st_mtime_ns) for path in source.iterdir() if path.is_file())
    plain = cache_folder() / f"{source.name}-{xxhash.xxh3_64_hexdigest(repr(files).encode())}"
    if plain.is_dir():
        return str(plain)
    partial = plain.with_name(f"{plain.name}.partial")
    try:
        plain.parent.mkdir(parents=True, exist_ok=True)
        with plain.with_name(f"{plain.name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # another run may be writing it
            try:
                if not plain.is_dir():
                    _write(source, partial, settings, config.dtype or config.get_text_config().dtype or torch.bfloat16)
                    partial.rename(plain)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise InputError(f"cannot dequantise {folder} into {plain}: {error}; HF_ASSETS_CACHE moves that") from None
    return str(plain)


def _write(source: Path, folder: Path, settings: Mapping[str, Any], dtype: torch.dtype) -> None:
    """Writes the folder with plain weights in place of the quantised ones, and holds one of them at a time."""
    stored = stored_tensors(source)
    if settings["quant_method"] == "mxfp4":
        names = [name.removesuffix("_blocks") for name in stored if name.endswith("_blocks")]
        parts = {name: (f"{name}_blocks", f"{name}_scales") for name in names}
    else:
        names = [name for name, tensor in stored.items() if tensor.dtype in (torch.float8_e4m3fn, torch.int8)]
        parts = {name: (name, name + SCALE_SUFFIX) for name in names}
    if missing := [scales for _, scales in parts.values() if scales not in stored]:
        raise InputError(f"the quantised weights in {source} lack their scales, {listing(missing)}")
    pairs = {name: (stored.pop(values), stored.pop(scales)) for name, (values, scales) in parts.items()}

    def unpacked(name: str, device: str = "cpu") -> torch.Tensor:
        values, scales = (part.to(device) for part in pairs[name])
        if settings["quant_method"] == "mxfp4":
            return _from_mxfp4(values, scales, dtype)
        return _from_fp8(name, values, scales, settings["weight_block_size"], dtype)

    like = stored | {name: unpacked(name, "meta") for name in pairs}
    write_weights(folder, dict(sorted(like.items())), lambda name: unpacked(name) if name in pairs else stored[name])
    SourceModel(source, like, ()).write_files(folder, dtype)


def _from_fp8(
    name: str, values: torch.Tensor, scales: torch.Tensor, block: list[int], dtype: torch.dtype
) -> torch.Tensor:
    """Multiplies each block of a matrix, or of a stack of them, by its scale. The last blocks may be cut short."""
    *stack, rows, columns = values.shape
    if values.dtype == torch.int8 or scales.shape != (
        *stack,
        math.ceil(rows / block[0]),
        math.ceil(columns / block[1]),
    ):
        raise InputError(
            f"{name} is not FP8 with a scale for each block of {block[0]} x {block[1]}, as its config says"
        )
    plain = torch.empty_like(values, dtype=dtype)
    if plain.is_meta:
        return plain
    factors = (scales.float() - _E8M0_BIAS).exp2() if scales.dtype == torch.uint8 else scales.float()
    for into, matrix, its in zip(*(each.view(-1, *each.shape[-2:]) for each in (plain, values, factors)), strict=True):
        into.copy_(matrix.float() * its.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:rows, :columns])
    return plain


def _from_mxfp4(blocks: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Unpacks [experts, outputs, blocks, bytes], with the low half of a byte first, as [experts, inputs, outputs]."""
    plain = blocks.new_empty(len(blocks), 2 * math.prod(blocks.shape[2:]), blocks.shape[1], dtype=dtype)
    if plain.is_meta:
        return plain
    magnitudes = torch.tensor(_E2M1)
    halves = torch.cat([magnitudes, -magnitudes])
    table = torch.cartesian_prod(halves, halves).flip(1)  # the two values of each byte
    for into, packed, exponents in zip(plain, blocks, scales, strict=True):
        values = table[packed.int()].flatten(-2)
        into.copy_(values.ldexp(exponents[..., None].int() - _E8M0_BIAS).flatten(1).T)
    return plain
