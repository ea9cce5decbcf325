"""Reads a checkpoint's tensors as engines expect them, and checks that they are safe to serve."""

import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from pitstop.errors import InputError
from pitstop.models.huggingface import download_model, meta_model, weight_files
from pitstop.models.storage import map_file, stored_tensors
from pitstop.refit.errors import listing
from pitstop.refit.model.huggingface import destinations, names_among
from pitstop.refit.ops.peaks import peaks_of

_ROTARY = re.compile(r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$")  # older transformers saved these


def read_checkpoint(name: str) -> dict[str, torch.Tensor]:
    """Maps a checkpoint's tensors, less those that no engine loads. `name` is an absolute path or a hub name."""
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise InputError(f"the checkpoint {name} is not a folder")
    folder = Path(download_model(name))
    model = _skeleton_of(folder)
    tensors: dict[str, torch.Tensor] = {}
    for path in weight_files(folder):
        if path.suffix != ".safetensors":
            raise InputError(f"the checkpoint {folder} has its weights in {path.name}; save them as safetensors")
        part = map_file(path)
        if twice := sorted(part.keys() & tensors.keys()):
            raise InputError(f"{folder} has {listing(twice)} in two files")
        tensors |= part

    tensors = _with_prefix(model, tensors)
    stored = names_among(model, tensors)
    for pair in model.all_tied_weights_keys.items():
        alias, first = (stored.get(key, key) for key in pair)
        # Savers keep either name of a tied pair, or both. A pair that differs stays, for a tied server to refuse.
        if alias in tensors and torch.equal(tensors.setdefault(first, tensors[alias]), tensors[alias]):
            del tensors[alias]
    return {name: tensor for name, tensor in tensors.items() if not _ROTARY.search(name)}


def spare_tensors(folder: Path, names: Collection[str]) -> set[str]:
    """Returns the names of those that the causal language model has no place for, such as a vision tower's."""
    return set(names) - destinations(_skeleton_of(folder), names).keys()


def check_finite(peaks: Mapping[str, float]) -> None:
    """Raises if a tensor, given by its largest magnitude, has a NaN or an infinity, which would ruin a server."""
    if bad := [name for name, peak in peaks.items() if not math.isfinite(peak)]:
        raise InputError(f"there is a NaN or an infinity in {listing(bad)}; no server was changed")


def check_range(peaks: Mapping[str, float], dtype: str) -> None:
    """Raises if a value would become infinite in a server's dtype."""
    if not isinstance(kind := getattr(torch, dtype, None), torch.dtype):  # an engine may leave it at "auto"
        return
    held = torch.tensor(list(peaks.values()), dtype=torch.float64).to(kind).isfinite()
    if bad := [name for name, fits in zip(peaks, held.tolist(), strict=True) if not fits]:
        raise InputError(f"{listing(bad)} would be infinite in its dtype, {dtype}: it has a value of {peaks[bad[0]]:g}")


def check_fits(folder: Path, dtype: str) -> None:
    """Refuses float16 for a model with a weight that would be infinite in it. That reads all of the model's files."""
    if dtype != "float16":
        return
    most = torch.finfo(torch.float16).max
    wide = (torch.bfloat16, torch.float32, torch.float64)
    peaks = peaks_of((name, tensor) for name, tensor in stored_tensors(folder).items() if tensor.dtype in wide)
    large = {name for name, peak in peaks.items() if peak > most}
    if large and (loaded := sorted(large - spare_tensors(folder, peaks))):  # some store a mask of -1e9
        raise InputError(
            f"the model in {folder} does not fit float16, whose largest value is {most:g}: {listing(loaded)} would be "
            f"infinite, with a value of {peaks[loaded[0]]:g}. Use the dtype bfloat16 or float32"
        )


def _with_prefix(model: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Adds the prefix of the model's names if the whole checkpoint lacks it, as GPT-2's does.

    Where only some names lack it, as in Gemma 3, engines expect them as they are stored.
    """
    prefix = f"{model.base_model_prefix}."
    inside = {name: place for name, place in destinations(model, tensors).items() if place.key.startswith(prefix)}
    if not all(converted or key == prefix + name for name, (key, converted) in inside.items()):
        return tensors
    return {prefix + name if name in inside else name: tensor for name, tensor in tensors.items()}


def _skeleton_of(folder: Path) -> Any:
    """Builds the causal language model that the folder's config describes, without weights."""
    if not (folder / "config.json").is_file():
        raise InputError(f"the checkpoint {folder} has no config.json")
    import transformers

    transformers.logging.set_verbosity_error()
    try:
        return meta_model(transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False))
    except Exception as error:
        raise InputError(f"{folder / 'config.json'} is not a causal language model's: {error!s:.200}") from None
