import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from pitstop.errors import InputError
from pitstop.models.huggingface import load_model
from pitstop.models.tensors import check_finite, check_fits, check_range, read_checkpoint, spare_tensors
from pitstop.refit import Publisher, Receiver
from pitstop.refit.ops.peaks import peaks_of
from tests.support import sources
from tests.support.models import random_model
from tests.support.tensors import assert_same_bits, copy_of

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture
def tied(tmp_path):
    """The tensors of a tied model that has been saved in tmp_path."""
    random_model("llama").save_pretrained(tmp_path)
    return copy_of(load_file(tmp_path / "model.safetensors"))


@pytest.mark.parametrize("names", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
def test_a_tied_pair_is_read_once_however_it_was_saved(tied, tmp_path, names):
    saved = {name: tensor for name, tensor in tied.items() if name != EMBEDDING}
    save_file(saved | {name: tied[EMBEDDING].clone() for name in names}, tmp_path / "model.safetensors")
    assert_same_bits(read_checkpoint(str(tmp_path)), tied)


def test_a_head_that_differs_is_kept_and_rotary_buffers_are_not(tied, tmp_path):
    untied = tied | {HEAD: tied[EMBEDDING] + 1}
    stale = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    save_file(untied | stale, tmp_path / "model.safetensors")
    assert_same_bits(read_checkpoint(str(tmp_path)), untied)


@pytest.mark.parametrize("source", ["gemma3", "llama4", "qwen3_5", "qwen3_5_moe", "gpt2", "gemma3_with_head"])
def test_a_checkpoint_fills_the_model_that_transformers_loads_from_it(source, tmp_path):
    folder = sources.save_source(tmp_path, getattr(sources, source))
    model, tensors = load_model(folder, "float32").requires_grad_(False), read_checkpoint(folder)
    expected = copy_of(model.state_dict())
    for parameter in model.parameters():
        parameter.data = torch.full_like(parameter, math.nan)

    with Publisher(tensors, "shm") as publisher, Receiver(model, publisher.address, partial=True) as receiver:
        receiver.stage(publisher.publish())
        receiver.commit()
        receiver.verify()
    assert_same_bits(model.state_dict(), expected)
    assert set(receiver.unused) == spare_tensors(tmp_path, tensors)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_checkpoint_that_lacks_the_models_prefix_gets_it(family, tmp_path):
    random_model(family, tie_word_embeddings=False).save_pretrained(tmp_path)
    usual = copy_of(load_file(file := tmp_path / "model.safetensors"))
    save_file({name.removeprefix("model."): tensor for name, tensor in usual.items()}, file)
    assert_same_bits(read_checkpoint(str(tmp_path)), usual)


def test_a_checkpoint_in_which_only_the_tower_lacks_the_prefix_keeps_its_names(tmp_path):
    sources.save_source(tmp_path, sources.gemma3)
    assert read_checkpoint(str(tmp_path)).keys() == sources.tensors_in(tmp_path).keys()


def test_shards_are_found_through_the_index(tied, tmp_path):
    folder = tmp_path / "sharded"
    random_model("llama").save_pretrained(folder, max_shard_size="100KB")
    save_file({"other.format": torch.ones(1)}, folder / "consolidated.safetensors")
    assert_same_bits(read_checkpoint(str(folder)), tied)

    shard = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][EMBEDDING]
    (folder / shard).unlink()
    with pytest.raises(InputError, match=f"cannot read .*{shard}"):
        read_checkpoint(str(folder))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"model.safetensors": b"half"}, "cannot read .*model.safetensors"),
        ({"model.safetensors": None}, "has no model.safetensors, and no index"),
        ({"model.safetensors": None, "pytorch_model.bin": b"pickled"}, "pytorch_model.bin; save them as safetensors"),
        ({"model.safetensors": None, "model.safetensors.index.json": b"[]"}, "is not an index"),
        ({"config.json": None}, "has no config.json"),
        ({"config.json": b"{}"}, "is not a causal language model's"),
    ],
)
def test_a_damaged_folder_is_named(tied, tmp_path, files, message):
    for name, content in files.items():
        (tmp_path / name).unlink(missing_ok=True)
        if content:
            (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_checkpoint(str(tmp_path))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e5m2])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_one_value_that_is_not_finite_is_refused_by_name(dtype, value):
    bad = torch.ones(10_001)
    bad[5_000] = value
    sound = [("good", torch.ones(3)), ("empty", torch.ones(0)), ("ids", torch.arange(3)), ("bad", torch.ones(2))]
    with pytest.raises(InputError, match="a NaN or an infinity in bad;"):
        check_finite(peaks_of([*sound, ("bad", bad.to(dtype)), *sound]))


@pytest.mark.parametrize(
    ("value", "fits", "overflows"), [(-7e4, "bfloat16", "float16"), (3.4e38, "float32", "bfloat16")]
)
def test_a_value_that_overflows_a_servers_dtype_is_refused_by_name(value, fits, overflows):
    peaks = peaks_of({"small": torch.ones(2), "large": torch.tensor([1.0, value])}.items())
    check_range(peaks, fits)
    with pytest.raises(InputError, match=f"^large would be infinite in its dtype, {overflows}"):
        check_range(peaks, overflows)


def test_float16_is_refused_for_a_weight_past_its_range_but_not_for_a_tensor_that_nothing_loads(tied, tmp_path):
    tied["model.layers.0.self_attn.masked_bias"] = torch.tensor(-1e9)
    save_file(tied, tmp_path / "model.safetensors")
    check_fits(tmp_path, "float16")
    tied["model.norm.weight"][3] = -7e4
    save_file(tied, tmp_path / "model.safetensors")
    check_fits(tmp_path, "bfloat16")
    with pytest.raises(
        InputError, match=r"does not fit float16.*: model.norm.weight would be .* 70000. Use .* bfloat16"
    ):
        check_fits(tmp_path, "float16")
