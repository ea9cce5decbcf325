"""Runs the gateway's server in process, with scripted results, for the real clients to call."""

import asyncio
import functools
from contextlib import AsyncExitStack

import aiohttp

from pitstop.gateway.calls import Choice, Result, ToolUse, UnknownKeyError
from pitstop.gateway.server import serving

MODEL, KEY, PROMPT_TOKENS = "the-model", "the-key", 11
QUESTION = [{"role": "user", "content": "2 + 3?"}]
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}}}
TOOL = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": PARAMETERS}}

ANSWER = Choice("It is 5.\n\n✓", "", [], "end", 4)
CALLS = Choice(
    "Let me see.",
    "I should add.",
    [ToolUse("c1", "add", {"a": 2, "b": "é"}), ToolUse("c2", "add", {})],
    "tool_calls",
    9,
)
CALLS_AS_MESSAGES = [
    {
        "role": "assistant",
        "content": "Let me see.",
        "reasoning_content": "I should add.",
        "tool_calls": [
            {"type": "function", "id": "c1", "function": {"name": "add", "arguments": {"a": 2, "b": "é"}}},
            {"type": "function", "id": "c2", "function": {"name": "add", "arguments": {}}},
        ],
    },
    {"role": "tool", "content": "5", "tool_call_id": "c1"},
    {"role": "tool", "content": "0", "tool_call_id": "c2"},
]


class Gateway(AsyncExitStack):
    """Answers each reply with the script's next step: a choice, an error to raise, or a coroutine function."""

    def __init__(self, *script):
        super().__init__()
        self.script, self.calls, self.keys = list(script), [], {KEY}

    async def __aenter__(self):
        self.url = await self.enter_async_context(serving(self.handler, MODEL)) + "/v1"
        self.session = await self.enter_async_context(aiohttp.ClientSession())
        return self

    def openai(self, **options):
        import openai

        return self._client(openai, openai.AsyncOpenAI, options)

    def anthropic(self, **options):
        import anthropic

        return self._client(anthropic, anthropic.AsyncAnthropic, options)

    async def post(self, path, **options):
        """Returns the status and the JSON of the answer to a request that no client would send."""
        options.setdefault("headers", {"Authorization": f"Bearer {KEY}"})
        async with self.session.post(f"{self.url}/{path}", **options) as response:
            return response.status, await response.json()

    def _client(self, package, kind, options):
        http = package.DefaultAsyncHttpxClient(trust_env=False, verify=False)  # loading certificates is slow
        defaults = {"base_url": self.url, "api_key": KEY, "http_client": http, "_strict_response_validation": True}
        client = kind(**defaults | options)
        self.push_async_callback(client.close)
        return client

    def handler(self, key):
        if key not in self.keys:
            raise UnknownKeyError("the key opens nothing")
        return self._answer

    async def _answer(self, call):
        self.calls.append(call)
        choices = []
        for _ in range(call.n):
            step = self.script.pop(0)
            step = await step() if callable(step) else step
            if isinstance(step, Exception):
                raise step
            choices.append(step)
        return Result(choices, PROMPT_TOKENS)


def in_a_loop(test):
    """Lets pytest run a test that is a coroutine function."""

    @functools.wraps(test)
    def run(*arguments, **named):
        asyncio.run(test(*arguments, **named))

    return run
