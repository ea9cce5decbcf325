"""Encodes the messages of Pitstop's HTTP servers as msgpack, with numpy arrays as raw bytes. Nothing is pickled.

An array is an extension value: a byte for its dtype, a byte for its number of dimensions, a uint32 for each dimension,
and then its elements in C order. A `Ragged` is another: its number of rows, their lengths and its values, all as
int32. All numbers are little-endian.
"""

import functools
import math
import struct
from typing import Any, TypeVar

import msgspec
import numpy as np

from pitstop.ragged import Ragged

T = TypeVar("T")

_ARRAY, _RAGGED = 1, 2  # the extensions' codes
# The only dtypes that travel. A dtype's byte is its place here, so a new one goes at the end.
DTYPES = tuple(map(np.dtype, ("?", "u1", "i1", "<u2", "<i2", "<u4", "<i4", "<i8", "<f2", "<f4", "<f8")))
_MAX_DIMENSIONS = 8


class MalformedError(ValueError):
    """The bytes are not a message of the expected type."""


def encode(message: Any) -> bytes:
    """Encodes structs, dataclasses, plain values and arrays. Any other object raises TypeError."""
    return msgspec.msgpack.encode(message, enc_hook=_to_extension)


def decode(data: bytes | bytearray | memoryview, expected: type[T]) -> T:
    """Decodes a message, or raises MalformedError. Its arrays are writable copies, which do not keep `data` alive."""
    return _decoded(_decoder(expected, json=False), data)  # type: ignore[arg-type]


def encode_json(message: Any) -> bytes:
    """Encodes for a peer that speaks JSON. An array becomes a list, and a float that is not finite becomes null."""
    return msgspec.json.encode(message, enc_hook=_to_list)


def decode_json(data: bytes, expected: type[T]) -> T:
    """Decodes JSON, or raises MalformedError. A list of numbers may stand for an array."""
    return _decoded(_decoder(expected, json=True), data)  # type: ignore[arg-type]


@functools.cache
def _decoder(expected: Any, json: bool) -> Any:
    if json:
        return msgspec.json.Decoder(expected, dec_hook=_as_array)
    return msgspec.msgpack.Decoder(expected, dec_hook=_as_array, ext_hook=_from_extension)


def _decoded(decoder: Any, data: bytes | bytearray | memoryview) -> Any:
    try:
        return decoder.decode(data)
    except (msgspec.DecodeError, ValueError, TypeError, OverflowError, RecursionError) as error:
        raise MalformedError(str(error)) from None


def _to_list(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"a message cannot hold a {type(value).__name__}")
    return value.tolist()


def _to_extension(value: Any) -> Any:
    if isinstance(value, Ragged):
        numbers = np.concatenate([[len(value)], value.lengths, value.values], dtype="<i4")
        return msgspec.msgpack.Ext(_RAGGED, numbers.tobytes())
    if not isinstance(value, np.ndarray):
        return _to_list(value)  # a numpy scalar becomes Python's
    if value.dtype not in DTYPES or value.ndim > _MAX_DIMENSIONS:
        raise TypeError(f"a message cannot hold an array of {value.dtype} with the shape {value.shape}")
    header = struct.pack(f"<BB{value.ndim}I", DTYPES.index(value.dtype), value.ndim, *value.shape)
    return msgspec.msgpack.Ext(_ARRAY, header + value.tobytes())


def _from_extension(code: int, data: memoryview) -> np.ndarray | Ragged:
    if code == _RAGGED:
        numbers = np.frombuffer(data, "<i4").copy()
        if not (len(numbers) and 0 <= numbers[0] < len(numbers)):
            raise ValueError("a ragged array's header is not valid")
        return Ragged(numbers[1 + numbers[0] :], numbers[1 : 1 + numbers[0]])
    if code != _ARRAY:
        raise ValueError(f"extension {code} is not an array")
    if len(data) < 2 or data[0] >= len(DTYPES) or data[1] > _MAX_DIMENSIONS or len(data) < 2 + 4 * data[1]:
        raise ValueError("an array's header is not valid")
    dtype, shape = DTYPES[data[0]], struct.unpack_from(f"<{data[1]}I", data, 2)
    elements = data[2 + 4 * len(shape) :]
    if len(elements) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"an array of {dtype} with the shape {shape} cannot have {len(elements)} bytes")
    return np.frombuffer(elements, dtype).reshape(shape).copy()


def _as_array(expected: type, value: Any) -> Any:
    if expected is object:
        return value
    if expected is not np.ndarray:
        raise NotImplementedError(f"a message cannot hold a {expected}")
    if isinstance(value, list):
        value = np.array(value)
    if not (isinstance(value, np.ndarray) and value.dtype in DTYPES):
        raise ValueError("Expected an array of numbers")
    return value
