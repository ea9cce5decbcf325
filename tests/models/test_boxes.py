"""A rank reads its own boxes from a Hugging Face folder."""

import functools

import pytest
import torch
from safetensors.torch import save_file

from pitstop.errors import InputError
from pitstop.models.boxes import read_boxes
from pitstop.refit.layout.boxes import Box
from pitstop.refit.layout.shards import Shard
from pitstop.refit.model.inventory import Inventory, StateDictView


@pytest.fixture(autouse=True)
def config(tmp_path):
    (tmp_path / "config.json").write_text("{}")


@pytest.mark.parametrize(
    ("file", "save"),
    [
        ("model.safetensors", save_file),
        ("pytorch_model.bin", torch.save),
        ("pytorch_model.bin", functools.partial(torch.save, _use_new_zipfile_serialization=False)),
    ],
)
def test_a_box_is_filled_from_any_format_that_transformers_loads(file, save, tmp_path):
    whole = torch.arange(20.0).view(4, 5)
    save({"a": whole}, tmp_path / file)
    shard = Shard("a", Box.at((1, 2), (2, 3)), torch.zeros(2, 3, dtype=torch.bfloat16))
    read_boxes(tmp_path, Inventory([shard], {"a": (4, 5)}))
    assert torch.equal(shard.data.float(), whole[1:3, 2:])


@pytest.mark.parametrize(
    ("stored", "message"),
    [(None, "has no model.safetensors"), ({"b": torch.ones(2)}, "lack a"), ({"a": torch.ones(3)}, r"a in .* is \[3\]")],
)
def test_a_checkpoint_that_does_not_fit_its_config_is_refused(stored, message, tmp_path):
    if stored:
        save_file(stored, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=message):
        read_boxes(tmp_path, StateDictView({"a": torch.zeros(2)}).inventory())
