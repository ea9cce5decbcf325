"""The guard that every endpoint of Pitstop's own is behind."""

import asyncio

import msgspec
import pytest

from pitstop import rpc

TOKEN = {"Authorization": "Bearer right"}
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
