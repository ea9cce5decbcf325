"""Calls the routes that OpenAI-compatible servers have without Pitstop's plugin."""

from typing import Any

import msgspec
import numpy as np

from pitstop.errors import WorkerError
from pitstop.messages import GenerateRequest, ScoreRequest
from pitstop.rpc import Client
from pitstop.trajectory import NO_VERSION, Sample


class _Card(msgspec.Struct):
    """Describes one model of `/v1/models`."""

    id: str
    root: str | None = None  # where it was loaded from
    max_model_len: int | None = None


class _Cards(msgspec.Struct):
    """Holds the reply of `/v1/models`."""

    data: list[_Card]


class _Logprobs(msgspec.Struct):
    """Holds a choice's logprobs. With `echo` they begin with the prompt's, whose first token has none."""

    token_logprobs: list[float | None]


class _CompletionChoice(msgspec.Struct):
    """Holds one sample of a completion."""

    logprobs: _Logprobs | None = None
    token_ids: list[int] | None = None


class _CompletionReply(msgspec.Struct):
    """Holds the reply of `/v1/completions`."""

    choices: list[_CompletionChoice]


class _Tokens(msgspec.Struct):
    """Holds the reply of `/tokenize`."""

    tokens: list[int]


class _Text(msgspec.Struct):
    """Holds the reply of `/detokenize`, for which servers have either name."""

    prompt: str = ""
    text: str = ""


async def models_at(client: Client, timeout_s: float) -> list["OpenAIServer"]:
    """Returns a client for each model that the server lists. The first is its base model."""
    cards = (await client.call_json("/v1/models", None, _Cards, timeout_s, method="GET")).data
    if not cards:
        raise WorkerError(f"{client.url} lists no model at /v1/models")
    return [OpenAIServer(client, card, timeout_s) for card in cards]


class OpenAIServer:
    """Samples, scores and tokenises with one model of a server."""

    def __init__(self, client: Client, card: _Card, timeout_s: float) -> None:
        self._client, self._timeout_s = client, timeout_s
        self.name, self.root, self.context = card.id, card.root, card.max_model_len

    async def generate(self, request: GenerateRequest) -> list[Sample]:
        whole = {"top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}  # whatever the model's defaults
        body = {"prompt": request.prompt, "n": len(request.seeds), "max_tokens": request.params.max_tokens}
        body |= {"temperature": request.params.temperature, "logprobs": 1, "return_token_ids": True} | whole
        samples = []
        for choice in (await self._call("/v1/completions", body, _CompletionReply)).choices:
            tokens, logprobs = choice.token_ids, choice.logprobs.token_logprobs if choice.logprobs else []
            if not tokens or len(tokens) != len(logprobs):
                raise WorkerError("it does not give the id and the logprob of each token that it samples")
            samples.append(Sample.of(tokens, np.array(logprobs, float), [NO_VERSION] * len(tokens), False))
        return samples

    async def score(self, request: ScoreRequest) -> list[np.ndarray]:
        scores = []
        for tokens in (np.concatenate([request.prompt, each]) for each in request.continuations):
            body = {"prompt": tokens, "max_tokens": 1, "temperature": 1.0, "echo": True, "logprobs": 1}
            choices = (await self._call("/v1/completions", body, _CompletionReply)).choices
            logprobs = choices[0].logprobs.token_logprobs if choices and choices[0].logprobs else []
            if len(logprobs) not in (len(tokens), len(tokens) + 1) or None in logprobs[1:]:
                raise WorkerError("it does not echo the logprobs of a prompt's tokens")
            scores.append(np.array(logprobs[len(request.prompt) : len(tokens)], np.float32))
        return scores

    async def encode(self, text: str, special_tokens: bool) -> list[int]:
        return (await self._call("/tokenize", {"prompt": text, "add_special_tokens": special_tokens}, _Tokens)).tokens

    async def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        return (await self._call("/tokenize", {"messages": messages}, _Tokens)).tokens

    async def decode(self, tokens: list[int]) -> str:
        reply = await self._call("/detokenize", {"tokens": tokens, "skip_special_tokens": False}, _Text)
        return reply.prompt or reply.text

    async def _call(self, route: str, body: dict[str, Any], reply: Any) -> Any:
        return await self._client.call_json(route, {"model": self.name} | body, reply, self._timeout_s)
