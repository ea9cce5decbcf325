"""Opens the checkpoint that servers are compared with. Its tensors stay mapped, and are read one at a time."""

import functools
import json
from collections import defaultdict
from collections.abc import Collection, Mapping, Set
from pathlib import Path
from typing import Any, NamedTuple

import torch

from pitstop.errors import InputError
from pitstop.inspection import Inspect, Slice
from pitstop.messages import EngineInfo
from pitstop.models.dequantise import dequantised
from pitstop.models.huggingface import download_model, inspect_model
from pitstop.models.same_model import config_of
from pitstop.models.storage import map_file
from pitstop.models.tensors import read_checkpoint, spare_tensors
from pitstop.refit.layout.blocks import SCALE_SUFFIX, is_projection, scales_shape
from pitstop.refit.layout.boxes import Box
from pitstop.refit.layout.shards import dtype_name, dtype_named
from pitstop.refit.ops.digest import tensor_digester
from pitstop.refit.ops.fp8 import E4M3, quantise
from pitstop.refit.ops.threads import spread

_TOKENIZER_FILES = ("tokenizer*", "vocab.*", "*.model", "*.tiktoken")


class Checkpoint:
    """Holds a checkpoint's config, tokenizer and tensors. `name` is an absolute path or a hub name."""

    def __init__(self, name: str) -> None:
        self.folder = Path(name if Path(name).is_absolute() else download_model(name))
        self.tensors = read_checkpoint(str(self.folder))
        self.config = config_of(str(self.folder))
        self.vocabulary: int = self.config.get_text_config().vocab_size
        has_tokenizer = any(any(self.folder.glob(pattern)) for pattern in _TOKENIZER_FILES)
        self.tokenizer: Any = inspect_model(str(self.folder)).tokenizer if has_tokenizer else None
        self._expected: dict[torch.dtype | None, Expected] = {}

    def expected_of(self, info: EngineInfo) -> "Expected":
        rounding = dtype_named(info.dtype) if info.quantization else None
        if rounding not in self._expected:
            self._expected[rounding] = Expected(self.tensors, spare_tensors(self.folder, self.tensors), rounding)
        return self._expected[rounding]

    @functools.cached_property
    def with_adapter(self) -> "Adapted":
        """Returns the model as the LoRA adapter in its folder and the base that this names, or raises InputError."""
        folder = self.folder / "adapter"
        try:
            settings = json.loads((folder / "adapter_config.json").read_bytes())
            base, scale = str(settings["base_model_name_or_path"]), settings["lora_alpha"] / settings["r"]
        except (OSError, ValueError, LookupError, TypeError):
            raise InputError("the checkpoint has no adapter/ as a run saves it") from None
        stored = map_file(folder / "adapter_model.safetensors")
        factors = {name.removeprefix("base_model.model."): tensor for name, tensor in stored.items()}
        adapted = {f"{name.partition('.lora_')[0]}.weight" for name in factors}
        trained_from = read_checkpoint(dequantised(download_model(base)))
        unmerged = {name: tensor for name, tensor in trained_from.items() if name in adapted}
        if unmerged.keys() != adapted:
            raise InputError(f"the adapter's layers have other names in its base, {base}")
        spare = spare_tensors(self.folder, self.tensors)
        return Adapted(Expected(self.tensors | unmerged | factors, spare, None, factors), base, scale)


class Adapted(NamedTuple):
    """Describes a model with LoRA as a server holds it, which is without merging."""

    expected: "Expected"
    base: str
    scale: float


class Expected:
    """Says what a server holds if it has been refitted with some tensors. It need not have the `spare` ones.

    With `rounding`, it is in FP8, and weights that are not yet were quantised from that dtype, as a publisher does.
    """

    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        spare: Set[str],
        rounding: torch.dtype | None,
        factors: Collection[str] = (),
    ) -> None:
        self._tensors, self.spare, self._rounding = tensors, spare, rounding
        self._digests: dict[Slice, int] = {}  # servers with one layout share them
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        dtypes = {name: dtype_name(tensor.dtype) for name, tensor in tensors.items()}
        projections = (name for name in tensors if is_projection(name, shapes[name]) and tensors[name].dtype != E4M3)
        self.quantised = set(projections if rounding else ())
        for name in sorted(self.quantised):
            shapes[name + SCALE_SUFFIX] = scales_shape(shapes[name])
            dtypes |= {name: dtype_name(E4M3), name + SCALE_SUFFIX: "float32"}
        self.request = Inspect(shapes, dtypes, adapter=list(factors))

    def values(self, part: Slice) -> torch.Tensor:
        return _cut(self._made_from(self._source(part.name)), part)

    def digests(self, slices: Set[Slice]) -> dict[Slice, int]:
        by_source = defaultdict(list)
        for each in slices - self._digests.keys():
            by_source[self._source(each.name)].append(each)
        for found in spread(self._digested, list(by_source.values()), torch.device("cpu")):
            self._digests |= found
        return {each: self._digests[each] for each in slices}

    def _source(self, name: str) -> str:
        return name if name in self._tensors else name.removesuffix(SCALE_SUFFIX)

    def _made_from(self, name: str) -> dict[str, torch.Tensor]:
        if name not in self.quantised:
            return {name: self._tensors[name]}
        weight, scales = quantise(self._tensors[name].to(self._rounding))
        return {name: weight, name + SCALE_SUFFIX: scales}

    def _digested(self, slices: list[Slice]) -> dict[Slice, int]:
        tensors = self._made_from(self._source(slices[0].name))
        values = ((each, _cut(tensors, each)) for each in slices)
        return {each: tensor_digester([data], [data.dtype], [each.method])()[0] for each, data in values}


def _cut(tensors: Mapping[str, torch.Tensor], part: Slice) -> torch.Tensor:
    tensor = tensors[part.name]
    return tensor[part.box.within(Box.whole(tensor.shape))].to(dtype_named(part.dtype))
