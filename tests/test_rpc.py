"""The guard that every endpoint of Pitstop's own is behind."""

import asyncio

import msgspec
import numpy as np
import pytest

from pitstop import codec, rpc

TOKEN = {"Authorization": "Bearer right"}
MSGPACK = TOKEN | {"Content-Type": rpc.MSGPACK}
GOOD = b'{"version": 1}'


class Order(msgspec.Struct):
    version: int
    note: object = None


async def in_chunks():
    yield GOOD + b" " * 200_000


@pytest.mark.parametrize(
    ("headers", "body", "status"),
    [
        ({}, GOOD, 401),
        ({"Authorization": "Bearer righ"}, GOOD, 401),
        ({"Authorization": "Bearer é"}, GOOD, 401),
        (TOKEN | {"Pitstop-Protocol": "0"}, GOOD, 400),
        (TOKEN, b"", 400),
        (TOKEN, b'{"version": "1"}', 400),
        (TOKEN, b"\x80\x04K\x01.", 400),
        (TOKEN, b'{"version": 1, "note": "\xff"}', 400),
        (TOKEN, b'{"version": 1, "note": ' + b"[" * 90_000, 400),
        (MSGPACK, GOOD, 400),
        (MSGPACK, b"\x80\x04K\x01.", 400),
        (MSGPACK, codec.encode(Order(1, np.ones(2)))[:-1], 400),
        (MSGPACK, codec.encode(Order(1, msgspec.msgpack.Ext(1, b"\x63\x00"))), 400),
        (MSGPACK, codec.encode(Order(1))[:-1] + b"\x91" * 90_000, 400),
        (TOKEN, GOOD + b" " * 200_000, 413),
        (TOKEN, in_chunks, 413),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_request_is_refused_before_its_handler_and_the_next_is_served(headers, body, status):
    handled = []

    async def commit(request: Order):
        handled.append(request)
        return rpc.Empty()

    async def statuses():
        async with rpc.listening({"/commit": commit}, "right", max_bytes=100_000) as port, rpc.session() as session:
            url = f"http://127.0.0.1:{port}/commit"
            async with session.post(url, data=body() if callable(body) else body, headers=headers) as refusal:
                assert not handled and "right" not in await refusal.text()
            async with session.post(url, data=GOOD, headers=TOKEN) as reply:
                return refusal.status, reply.status

    assert asyncio.run(statuses()) == (status, 200) and handled == [Order(1)]


def test_a_reply_comes_in_the_encoding_of_its_request():
    async def double(request: np.ndarray):
        return request * 2

    async def replies():
        async with rpc.listening({"/double": double}, "right") as port, rpc.session() as session:
            client, array = rpc.Client(session, "it", f"http://127.0.0.1:{port}", "right"), np.array([1, 2], np.uint8)
            return await client.call("/double", array, object, 30), await client.call_json("/double", array, object, 30)

    array, plain = asyncio.run(replies())
    assert array.dtype == np.uint8 and array.tolist() == plain == [2, 4]
