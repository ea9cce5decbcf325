"""The gateway's server: keys, errors, limits, and replies that take long."""

import asyncio
import gzip
import io
import json

import pytest

from pitstop.gateway import server
from pitstop.gateway.calls import ContextTooLongError, EpisodeLimitError, UnavailableError
from tests.support.gateway import ANSWER, KEY, MODEL, QUESTION, Gateway, in_a_loop

PATHS = ["chat/completions", "responses", "messages"]
every_api = pytest.mark.parametrize("path", PATHS)
both_ways = pytest.mark.parametrize("stream", [False, True])


async def ask(gateway, path, stream=False, **options):
    """Returns what the API's real client makes of the reply, as one text."""
    if path == "messages":
        create, request = gateway.anthropic(**options).messages.create, {"messages": QUESTION, "max_tokens": 9}
    elif path == "responses":
        create, request = gateway.openai(**options).responses.create, {"input": QUESTION}
    else:
        create, request = gateway.openai(**options).chat.completions.create, {"messages": QUESTION}
    reply = await create(model="any", stream=stream, **request)
    return str([event async for event in reply] if stream else reply)


def body_for(path, messages=QUESTION, **fields):
    return {"input" if path == "responses" else "messages": messages} | fields


def after(seconds, step):
    return lambda: asyncio.sleep(seconds, step)


@every_api
@both_ways
@in_a_loop
async def test_a_long_context_gets_the_error_that_clients_know_and_no_refusal_is_retried(path, stream):
    async with Gateway(ContextTooLongError(900, 512), EpisodeLimitError("no more")) as gateway:
        with pytest.raises(Exception, match="900 tokens") as too_long:
            await ask(gateway, path, stream)
        with pytest.raises(Exception, match="no more") as at_limit:
            await ask(gateway, path, stream)
    assert too_long.typename == at_limit.typename == "BadRequestError" and len(gateway.calls) == 2
    if path == "messages":
        assert too_long.value.body["error"]["message"] == "prompt is too long: 900 tokens > 511 maximum"
    else:
        assert too_long.value.code == "context_length_exceeded"
        assert "maximum context length is 512 tokens" in too_long.value.message


@every_api
@in_a_loop
async def test_a_failure_is_the_servers_own_and_it_goes_on(path, caplog):
    async with Gateway(UnavailableError("no engine"), KeyError("a bug"), ANSWER) as gateway:
        statuses = [(await gateway.post(path, json=body_for(path)))[0] for _ in range(3)]
    assert statuses == [503, 500, 200] and "a bug" in caplog.text and "no engine" not in caplog.text


@every_api
@in_a_loop
async def test_only_an_open_key_gets_an_answer(path):
    async with Gateway(ANSWER, ANSWER) as gateway:
        with pytest.raises(Exception, match="opens nothing") as raised:
            await ask(gateway, path, api_key="wrong")
        assert raised.typename == "AuthenticationError"
        assert (await gateway.post(path, data=b"{", headers={}))[0] == 401
        for own, bearer in ((KEY, "wrong"), ("wrong", KEY)):
            headers = {"x-api-key": own, "Authorization": f"Bearer {bearer}"}
            assert (await gateway.post(path, json=body_for(path), headers=headers))[0] == 200


@in_a_loop
async def test_both_clients_list_the_model():
    async with Gateway() as gateway:
        for client in (gateway.openai(), gateway.anthropic()):
            assert [model.id async for model in client.models.list()] == [MODEL]
            assert (await client.models.retrieve("org/name")).id == MODEL
        status, answer = await gateway.post("embeddings", json={})
    assert status == 404 and "/v1/chat/completions" in answer["error"]["message"]


@every_api
@in_a_loop
async def test_a_bad_request_is_refused_in_the_apis_own_form_and_calls_nothing(path):
    async def endless():
        for _ in range(2 * server.MAX_BYTES >> 20):
            yield b" " * (1 << 20)

    image = [{"role": "user", "content": [{"type": "image", "source": {}}]}]
    zipped = {"Authorization": f"Bearer {KEY}", "Content-Encoding": "gzip"}
    unsupported = {"chat/completions": "logprobs", "responses": "background", "messages": "mcp_servers"}[path]
    requests = [
        ({"data": b""}, 400, "not JSON"),
        ({"data": b'{"a": "\xff"}'}, 400, "not JSON"),
        ({"data": json.dumps(body_for(path, [{"role": "user", "content": "\ud800"}]))}, 400, "not JSON"),
        ({"data": b'{"temperature": NaN}'}, 400, "not JSON"),
        ({"data": b"[]"}, 400, "not a JSON object"),
        ({"data": b"[" * 500_000}, 400, "nested more than 64"),
        ({"json": body_for(path, [])}, 400, "has no"),
        ({"json": body_for(path, [{"role": "robot", "content": ""}])}, 400, "role"),
        ({"json": body_for(path, image)}, 400, "an image of the request"),
        ({"json": body_for(path, temperature=-1)}, 400, "temperature"),
        ({"json": body_for(path, stop=[""], stop_sequences=[""])}, 400, "empty string"),
        ({"json": body_for(path, tools=[{"type": "web_search", "name": "search"}])}, 400, "web_search"),
        ({"json": body_for(path) | {unsupported: True}}, 400, f"{unsupported} is not supported"),
        ({"data": io.BytesIO(b" " * (server.MAX_BYTES + 1))}, 413, "at most 33,554,432 bytes"),
        ({"data": endless()}, 413, "at most"),
        ({"data": gzip.compress(b" " * (server.MAX_BYTES + 1), 1), "headers": zipped}, 413, "at most"),
    ]
    async with Gateway(ANSWER) as gateway:
        for request, expected, words in requests:
            status, answer = await gateway.post(path, **request)
            assert status == expected and words in answer["error"]["message"], answer
            assert answer.keys() == ({"type", "error"} if path == "messages" else {"error"})
        assert gateway.calls == [] and "It is 5." in await ask(gateway, path)


@every_api
@both_ways
@in_a_loop
async def test_a_client_reads_a_reply_or_a_failure_that_comes_after_keep_alives(path, stream, monkeypatch):
    monkeypatch.setattr(server, "KEEP_ALIVE_S", 0.01)
    async with Gateway(after(0.05, ANSWER), after(0.05, UnavailableError("no engine"))) as gateway:
        assert "It is 5." in await ask(gateway, path, stream, max_retries=0)
        with pytest.raises(Exception, match="no engine" if stream else "Connection error|peer closed"):
            await ask(gateway, path, stream, max_retries=0)


@both_ways
@in_a_loop
async def test_a_slow_call_is_kept_alive_until_its_client_goes_away_and_is_then_given_up(stream, monkeypatch):
    monkeypatch.setattr(server, "KEEP_ALIVE_S", 0.01)
    given_up = asyncio.Event()

    async def never():
        try:
            await asyncio.Event().wait()
        finally:
            given_up.set()

    async with Gateway(never) as gateway, asyncio.timeout(20):
        request = {"json": body_for("messages", stream=stream), "headers": {"x-api-key": KEY}}
        async with gateway.session.post(f"{gateway.url}/messages", **request) as response:
            lines = {await response.content.readline() for _ in range(6)}
            assert lines == ({b": keep-alive\n", b"\n"} if stream else {b"\n"}) and not given_up.is_set()
            response.close()
        await given_up.wait()
