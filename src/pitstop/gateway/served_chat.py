"""Answers the calls to a server from `pitstop serve`. Nothing is trained, so the caller's sampling settings hold."""

import dataclasses
import hmac
import random
from collections.abc import Awaitable, Callable
from typing import Any

from pitstop.errors import InputError
from pitstop.gateway.calls import BadRequestError, Call, Choice, ContextTooLongError, Handler, Result, UnknownKeyError
from pitstop.gateway.replies import Replier
from pitstop.messages import GenerateRequest, SamplingParams
from pitstop.models.huggingface import ModelInfo
from pitstop.stop_strings import Spelling, cut_at_stop
from pitstop.tasks.chat import Prompt, Renderer
from pitstop.tasks.chat.images import ImageTokens
from pitstop.trajectory import Sample

DEFAULT_MAX_TOKENS = 4096  # and not the whole context, since the engine sets aside KV cache for all of them

_TEMPLATE_ARGS = {"reasoning_effort": "reasoning_effort", "thinking": "enable_thinking"}  # by the setting's name
_SETTINGS = {"temperature", "top_p", "top_k", "seed", "parallel_tool_calls", *_TEMPLATE_ARGS}


class ServedChat:
    """Renders each call whole, has the engine sample it, and keeps nothing."""

    def __init__(
        self, model: ModelInfo, generate: Callable[[GenerateRequest], Awaitable[list[Sample]]], token: str
    ) -> None:
        self._generate, self._token, self._context = generate, token, model.context
        self._spelling, self._refusal = Spelling(model.tokenizer), ""
        try:
            renderer = Renderer(model, multi_turn=True, images=ImageTokens(model, enabled=True))
        except InputError as error:  # the server is still of use to those who send token ids
            self._refusal = f"this model cannot hold a conversation: {error}"
        else:
            self._replier, self._stop_tokens = Replier(renderer), tuple(renderer.stop_tokens)

    def handler(self, key: str) -> Handler:
        """Implements `Handlers`. The only key is the server's token."""
        if not hmac.compare_digest(key.encode(errors="replace"), self._token.encode(errors="replace")):
            raise UnknownKeyError("wrong or missing token; send the server's token as the API key")
        return self._answer

    async def _answer(self, call: Call) -> Result:
        if self._refusal:
            raise BadRequestError(self._refusal)
        args = {name: call.sampling[key] for key, name in _TEMPLATE_ARGS.items() if key in call.sampling}
        prompt = self._replier.prompt(dataclasses.replace(call, template_args=args | call.template_args))
        if not call.n:
            return Result([], len(prompt.tokens))
        if unknown := sorted(call.sampling.keys() - _SETTINGS):
            raise BadRequestError(f"this engine cannot apply {', '.join(unknown)}; leave that out, or use another")
        draws = random.Random(call.sampling.get("seed"))
        seeds = [draws.getrandbits(63) for _ in range(call.n)]
        try:
            request = GenerateRequest(prompt.tokens, seeds, self._params(call, prompt), images=list(prompt.images))
            samples = await self._generate(request)
        except InputError as error:
            raise BadRequestError(str(error)) from None
        return Result([self._choice(call, prompt, sample) for sample in samples], len(prompt.tokens))

    def _params(self, call: Call, prompt: Prompt) -> SamplingParams:
        max_tokens = call.max_tokens or DEFAULT_MAX_TOKENS
        if self._context:
            if len(prompt.tokens) >= self._context:
                raise ContextTooLongError(len(prompt.tokens), self._context)
            max_tokens = min(max_tokens, self._context - len(prompt.tokens))
        given: dict[str, Any] = {
            key: call.sampling[key] for key in ("temperature", "top_p", "top_k") & call.sampling.keys()
        }
        if given.get("top_p") == 0:  # that leaves only the likeliest token
            given = {"temperature": 0.0}
        return SamplingParams(max_tokens, stop_tokens=self._stop_tokens, stop=call.stop, **given)

    def _choice(self, call: Call, prompt: Prompt, sample: Sample) -> Choice:
        choice = self._replier.choice(prompt, *cut_at_stop(sample, call.stop, self._spelling))
        if call.sampling.get("parallel_tool_calls") is False:
            return dataclasses.replace(choice, tool_calls=choice.tool_calls[:1])
        return choice
