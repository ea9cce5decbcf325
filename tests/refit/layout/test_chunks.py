import itertools
import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from pitstop.refit.layout.boxes import Box, chunk_of

AXES = st.lists(st.tuples(st.integers(1, 4), st.sampled_from([None, 0, 1])), max_size=3)


@given(st.tuples(st.integers(1, 9), st.integers(1, 9)), AXES)
def test_each_place_of_a_mesh_has_what_torch_chunk_gives_it(shape, axes):
    whole = torch.arange(math.prod(shape)).view(shape)
    mesh, dims = [size for size, _ in axes], [dim for _, dim in axes]
    for place, indices in enumerate(itertools.product(*map(range, mesh))):
        piece = whole
        for index, (size, dim) in zip(indices, axes, strict=True):
            if dim is not None:
                chunks = piece.chunk(size, dim)
                piece = chunks[index] if index < len(chunks) else piece.narrow(dim, 0, 0)
        assert torch.equal(whole[chunk_of(shape, mesh, dims, place).within(Box.whole(shape))], piece)
