"""What travels between processes comes back the same, and nothing else is ever made from the bytes."""

import pickle
import struct

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from pitstop import codec
from pitstop.messages import GenerateRequest, SamplingParams
from pitstop.trainers.messages import Enqueue
from pitstop.trajectory import Example, Sample, Trajectory

ARRAYS = arrays.arrays(st.sampled_from(codec.DTYPES), arrays.array_shapes(min_dims=0, max_dims=4, min_side=0))
SEGMENT = Trajectory.of(
    [1, 2], Sample([3, 4], [-1, -2], Sample.of([3, 4], [0, 0], [5, 6]).spans, True, {"a": np.ones(2)})
)
MESSAGE = codec.encode(Enqueue(1, [[Example([SEGMENT], 0.5, [1.0, 2.0], old=[0.0, 0.0])]]))


def extension(data, code=1):
    return msgspec.msgpack.encode(msgspec.msgpack.Ext(code, data))


@given(st.dictionaries(st.text(max_size=3), ARRAYS, max_size=3), st.booleans())
def test_arrays_come_back_bit_for_bit_and_writable(sent, transposed):
    sent = {name: array.T if transposed else array for name, array in sent.items()}
    received = codec.decode(codec.encode(sent), dict[str, np.ndarray])
    assert received.keys() == sent.keys()
    for name, array in received.items():
        assert (array.dtype, array.shape, array.tobytes()) == (sent[name].dtype, sent[name].shape, sent[name].tobytes())
        assert array.flags.writeable and array.flags.aligned


def test_an_array_costs_its_own_bytes_and_a_constant_advantage_is_one_number():
    segment = Trajectory.of([1], Sample.of(np.arange(10_000), np.zeros(10_000), np.zeros(10_000)))
    assert len(codec.encode(Example([segment], 0.5, advantages=2.0))) < 8 * 10_000 + 150


@given(st.lists(st.tuples(st.integers(0, len(MESSAGE) - 1), st.binary(max_size=3)), min_size=1, max_size=3))
def test_a_damaged_message_is_refused_or_is_still_consistent(changes):
    damaged = bytearray(MESSAGE)
    for place, replacement in changes:
        damaged[place : place + 1] = replacement
    try:
        message = codec.decode(damaged, Enqueue)
    except codec.MalformedError:
        return
    for segment in (each for examples in message.micro_batches for example in examples for each in example.segments):
        assert segment.tokens.dtype == np.int32 and len(segment.sampled_tokens) == len(segment.versions)


@given(st.binary(max_size=24))
def test_any_bytes_in_an_arrays_place_are_an_array_of_that_size_or_are_refused(data):
    try:
        array = codec.decode(extension(data), np.ndarray)
    except codec.MalformedError:
        return
    assert array.dtype in codec.DTYPES and array.nbytes == len(data) - 2 - 4 * array.ndim


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (extension(bytes([len(codec.DTYPES), 0, 0])), "header"),
        (extension(struct.pack("<BB2I", 1, 2, 2**32 - 1, 2**32 - 1)), "cannot have 0 bytes"),
        (extension(pickle.dumps(np.ones(1)), code=3), "extension 3"),
        (msgspec.msgpack.encode(pickle.dumps(np.ones(1))), "Expected an array"),
        (msgspec.msgpack.encode(["text"]), "Expected an array"),
        (codec.encode(np.ones(4))[:-1], "truncated"),
    ],
    ids=range(6),
)
def test_what_is_not_an_array_is_refused_with_the_cause(data, cause):
    with pytest.raises(codec.MalformedError, match=cause):
        codec.decode(data, np.ndarray)


@pytest.mark.parametrize("value", [np.array([print]), np.array(["text"]), np.ones(1, ">f4"), print])
def test_what_would_need_pickling_is_not_sent(value):
    with pytest.raises(TypeError, match="a message cannot hold"):
        codec.encode([value])


def test_json_has_lists_for_arrays():
    data = codec.encode_json(GenerateRequest([7, 8], [0], SamplingParams(4, 0.5, (2,))))
    request = codec.decode_json(data, GenerateRequest)
    assert b'"prompt":[7,8]' in data and request.params == SamplingParams(4, 0.5, (2,))
    assert request.prompt.dtype == np.int32 and request.prompt.tolist() == [7, 8]
