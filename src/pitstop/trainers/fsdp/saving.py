"""Saves a transformers model in the form of the folder that it was loaded from.

`save_pretrained` would describe only what was loaded, which for Qwen3.5 is a text model of another architecture.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion

from pitstop.models.huggingface import without_parameters
from pitstop.models.source import SourceModel, is_quantised
from pitstop.models.storage import stored_tensors, write_weights
from pitstop.refit.model.huggingface import Loaded, destinations


class Saver:
    """Gives a state dict the names of the source's tensors, and writes it with all else that the source had.

    Create it from the model as it was loaded, before adapters or sharding change that.
    """

    def __init__(self, model: Any, folder: Path, dtype: torch.dtype) -> None:
        self._skeleton, self._dtype = without_parameters(model, dtype), dtype
        stored = stored_tensors(folder)
        self._quantised = hasattr(model.config, "quantization_config")
        if is_quantised(folder) and not self._quantised:
            loaded = self._dequantised(stored)
        else:
            loaded = destinations(model, stored)
        self._names = set(stored)
        self._keys = {name: key for name, (key, converted) in loaded.items() if not converted}
        parts = [model.get_decoder(), model.get_output_embeddings()]
        of_text = {id(tensor) for part in parts for tensor in part.state_dict(keep_vars=True).values()}
        state = model.state_dict(keep_vars=True)
        beside_text = [name for name, key in self._keys.items() if id(state[key]) not in of_text]
        self._source = SourceModel(folder, stored, [*(stored.keys() - loaded.keys()), *beside_text])

    def write(self, weights: Mapping[str, torch.Tensor], folder: Path) -> None:
        """Writes the folder. `weights` is the state dict in host memory, in which tied keys have one tensor."""
        tensors = {name: weights[key] for name, key in self._keys.items()}
        named = set(map(id, tensors.values()))
        tensors |= self._converted({key: tensor for key, tensor in weights.items() if id(tensor) not in named})
        for name, original in self._source.untrained.items():
            # A tower that was loaded and has not learned keeps the precision that it had.
            if name not in tensors or torch.equal(tensors[name], original.to(tensors[name].dtype)):
                tensors[name] = original
        write_weights(folder, {name: tensors[name].nbytes for name in sorted(tensors)}, tensors.__getitem__)
        self._source.write_files(folder, self._dtype, self._quantised)

    def _dequantised(self, stored: dict[str, torch.Tensor]) -> dict[str, Loaded]:
        """Finds again the conversions that transformers forgets when it dequantises, and removes the scales."""
        self._skeleton._weight_conversions = conversions = get_model_conversion_mapping(self._skeleton)
        loaded = destinations(self._skeleton, stored)
        self._skeleton._weight_conversions = [conversion for conversion in conversions if conversion.was_used()]
        layers = {name.rpartition(".")[0] for name in loaded}
        for name in stored.keys() - loaded.keys():
            if name.rpartition(".")[0] in layers:
                del stored[name]
        return loaded

    def _converted(self, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Undoes what transformers did on loading, such as stacking the experts."""
        tensors = {}
        for name, tensor in revert_weight_conversion(self._skeleton, weights).items():
            bare = name.removeprefix(f"{self._skeleton.base_model_prefix}.")  # as a model without a head stores it
            tensors[bare if bare in self._names and name not in self._names else name] = tensor
        return tensors
