import os
import tempfile
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from pitstop.models.digest import BLOCK_BYTES, weights_digest


def digest(*shards, **options):
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{number}.safetensors") for number in range(len(shards))]
        for shard, file in zip(shards, files, strict=True):
            save_file(shard, file, {"format": file.name})
        return weights_digest(files, **options)


@settings(max_examples=40)
@given(st.lists(st.integers(1, 3 * BLOCK_BYTES), min_size=1, max_size=4), st.integers(0), st.integers(0))
def test_any_changed_byte_shows_and_another_division_into_files_does_not(sizes, which, where):
    tensors = {f"t{n}": np.random.default_rng(n).integers(256, size=size, dtype="u1") for n, size in enumerate(sizes)}
    before = digest(tensors)
    assert digest(*({name: tensor} for name, tensor in tensors.items())) == before
    chosen = tensors[f"t{which % len(sizes)}"]
    chosen[where % len(chosen)] ^= 1
    assert digest(tensors) != before


def test_a_large_model_is_sampled_in_every_tensor(monkeypatch):
    tensors = {"embedding": np.zeros(100 * BLOCK_BYTES, "u1"), "norm": np.zeros(8, "u1")}
    read, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda file, size, offset: read.append(size) or pread(file, size, offset))
    seen = {digest(tensors, whole_bytes=10 * BLOCK_BYTES)}
    assert sum(read) < 12 * BLOCK_BYTES
    for name, changed in [("norm", 3), ("embedding", -1), ("embedding", slice(40 * BLOCK_BYTES, 51 * BLOCK_BYTES))]:
        tensors[name][changed] = 1
        seen.add(digest(tensors, whole_bytes=10 * BLOCK_BYTES))
    assert len(seen) == 4
