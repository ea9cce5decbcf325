import json

import pytest
import torch
from safetensors.torch import load_file

from pitstop.refit import Publisher, Receiver, RefitError, load_published
from tests.refit.test_refit import weights
from tests.support.cluster import ROOT
from tests.support.models import random_model
from tests.support.tensors import assert_same_bits, copy_of, scramble


def versions_in(folder):
    return sorted(int(path.name.removeprefix("version-")) for path in folder.iterdir())


def test_a_version_is_plain_safetensors_with_a_manifest(tmp_path):
    source = weights("cpu", a=(40, 30), b=(7,)) | {"odd": torch.randn(3).bfloat16(), "scalar": torch.tensor(5)}
    with Publisher(source, "disk", folder=tmp_path, bucket_mb=4096 / 2**20) as publisher:
        publisher.publish(3)
    manifest = json.loads((tmp_path / "version-000003/rank-00000.json").read_text())
    stored = load_file(tmp_path / "version-000003" / manifest["file"])
    assert (manifest["format"], manifest["version"], len(list(tmp_path.glob("*/*")))) == (1, 3, 2)
    assert torch.equal(torch.cat([stored["a[0:34, 0:30]"], stored["a[34:40, 0:30]"]]), source.pop("a"))
    assert_same_bits({name: stored[name] for name in source}, source)


def test_a_stored_version_opens_whole_and_tied_or_says_why_not(tmp_path):
    model = random_model("llama")
    with Publisher(model, "disk", folder=tmp_path, bucket_mb=0.01) as publisher:
        publisher.publish()
    loaded = load_published(tmp_path / "version-000001")
    assert_same_bits(loaded, model.state_dict())
    assert loaded["lm_head.weight"] is loaded["model.embed_tokens.weight"]

    [file] = tmp_path.glob("*/*.safetensors")
    whole = file.read_bytes()
    for content, message in [(whole[:-9] + b"!" + whole[-8:], "is damaged"), (whole[:-999], "cannot read")]:
        file.write_bytes(content)
        with pytest.raises(RefitError, match=message):
            load_published(file.parent)
    with pytest.raises(RefitError, match="not a whole published version"):
        load_published(tmp_path)


def test_format_1_still_opens():
    loaded = load_published(ROOT / "tests/refit/stored/format-1")
    expected = torch.arange(12, dtype=torch.bfloat16).view(4, 3)
    assert_same_bits(loaded, {"weight": expected, "count": torch.tensor(7), "tied": expected})


def test_old_versions_are_removed_unless_they_are_leased(tmp_path):
    source, target = weights("cpu"), weights("cpu")
    first = copy_of(source)
    with (
        Publisher(source, "disk", folder=tmp_path, keep=2, delta="off") as publisher,
        Receiver(target, publisher.address) as receiver,
    ):
        publisher.publish()
        receiver.stage()
        for _ in range(4):
            scramble(source)
            publisher.publish()
        assert versions_in(tmp_path) == [1, 4, 5]
        receiver.commit()
        assert_same_bits(target, first)
        receiver.stage()
        publisher.publish()
    assert versions_in(tmp_path) == [5, 6]


def test_another_publishers_versions_are_not_overwritten(tmp_path):
    source = weights("cpu")
    with Publisher(source, "disk", folder=tmp_path) as publisher:
        publisher.publish()
    with (
        Publisher(weights("cpu"), "disk", folder=tmp_path) as publisher,
        pytest.raises(RefitError, match="another pub"),
    ):
        publisher.publish()
    assert_same_bits(load_published(tmp_path / "version-000001"), source)


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with (
        Publisher(weights("cpu"), "disk", folder=tmp_path / "file") as publisher,
        pytest.raises(RefitError, match="cannot write"),
    ):
        publisher.publish()
