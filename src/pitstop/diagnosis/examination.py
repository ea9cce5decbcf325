"""Makes every comparison of one server with a checkpoint that the server allows."""

import asyncio
import math
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import aiohttp
import msgspec
import torch

from pitstop.diagnosis.cache import SamplesAndScores, check_cache, uncached_logprobs
from pitstop.diagnosis.checkpoint import Checkpoint
from pitstop.diagnosis.config import check_config
from pitstop.diagnosis.findings import Finding, Outcome, counted
from pitstop.diagnosis.logprobs import compare_logprobs, reference_of, sample_tokens
from pitstop.diagnosis.openai_server import OpenAIServer, models_at
from pitstop.diagnosis.prompts import usual_prompts
from pitstop.diagnosis.text import check_template, check_tokenizer
from pitstop.diagnosis.weights import WeightComparison
from pitstop.errors import InputError, NoRouteError, PitstopError, UnreachableError
from pitstop.fleet.discovery import replica_at
from pitstop.fleet.replica import Replica
from pitstop.inspection import Inspect, Inspectable, Inspection
from pitstop.messages import EngineInfo
from pitstop.refit.ops import memory
from pitstop.rpc import Client

_POLL_S = 0.2


class ServerReport(NamedTuple):
    """Describes a server, and lists what was found."""

    server: str
    findings: list[Finding]


@dataclass(frozen=True)
class Examination:
    """Examines servers against one checkpoint. It changes nothing on them, and sends them only short requests."""

    checkpoint: Checkpoint
    session: aiohttp.ClientSession
    token: str
    timeout_s: float  # for each comparison
    prompts: Sequence[Sequence[int]] = ()  # that the user thinks are in the caches
    logprobs: bool = False  # whether to compare those even where the weights can be

    async def of(self, url: str) -> ServerReport:
        """Raises PitstopError if the server cannot be used, or if the checkpoint does not fit it."""
        client = Client(self.session, "the server", url, self.token)
        try:
            replica = await replica_at(self.session, url, self.token, self.timeout_s)
        except UnreachableError:
            raise
        except PitstopError as error:
            try:
                return await self._by_logprobs((await models_at(client, self.timeout_s))[0], url, None)
            except NoRouteError:
                raise error from None
        if isinstance(engine := replica.engine, Inspectable):
            with suppress(NoRouteError):
                return await self._by_weights(replica, engine, client)
        try:
            return await self._by_logprobs((await models_at(client, self.timeout_s))[0], url, replica.info)
        except NoRouteError:  # an engine of someone else's
            return await self._by_logprobs(replica.engine, replica.name, replica.info)

    async def _by_weights(self, replica: Replica, engine: Inspectable, client: Client) -> ServerReport:
        info, config = replica.info, check_config(replica.info, self.checkpoint.config)
        request, seen, weights = await self._weights(engine, info, config)
        facts = [info.quantization or info.dtype, counted(info.ranks, "rank")]
        facts += [f"version {rank.version}" for rank in seen.ranks[:1] if rank.version is not None]
        report = ServerReport(f"{replica.name.removesuffix(')')}, {', '.join(facts)})", [weights, config])
        if not seen.ranks:
            return report
        if seen.takes_text:
            report.findings.extend(await self._text((await models_at(client, self.timeout_s))[0], seen.chat_template))
        else:
            report.findings.append(Finding("tokenizer", Outcome.ABSENT, "it does not show its tokenizer or template"))
        if self.logprobs or weights.outcome is Outcome.UNKNOWN:
            logprobs = await self._attempt("logprobs", self._logprobs(replica.engine, info))
            if logprobs.outcome is Outcome.DIFFERS and not _same_weights(seen, await self._whole(engine, request)):
                logprobs = Finding("logprobs", Outcome.UNKNOWN, "the weights changed before they were compared")
            report.findings.append(logprobs)
        report.findings.append(await self._cache(replica.engine, seen.prompts, info))
        return report

    async def _weights(
        self, engine: Inspectable, info: EngineInfo, config: Finding
    ) -> tuple[Inspect, Inspection, Finding]:
        """Returns what it asked, what the replica answered, and what follows from that."""
        expected, adapted = self.checkpoint.expected_of(info), None
        seen = await self._whole(engine, expected.request)
        if seen.ranks and (scale := seen.ranks[0].adapter_scale) is not None:
            try:
                adapted = self.checkpoint.with_adapter
            except InputError as error:
                return expected.request, seen, _unknown(f"it serves a LoRA adapter beside its base model, and {error}")
            if not math.isclose(scale, adapted.scale):
                text = f"its LoRA adapter has the scale {scale:g}, and the checkpoint's has {adapted.scale:g}"
                return expected.request, seen, Finding("weights", Outcome.DIFFERS, text)
            expected = adapted.expected
            seen = await self._whole(engine, expected.request)
        request = expected.request
        if not seen.ranks:
            cause = f"for {self.timeout_s:g} s it has been paused, or they have been released or half replaced"
            return request, seen, _unknown(cause)
        for reading in seen.ranks:
            if reading.misfit and reading.doubt:
                return request, seen, _unknown(reading.doubt)
            if reading.misfit:
                raise InputError("\n  ".join(["the checkpoint does not fit it:", reading.misfit, *config.details]))

        comparison, answers = await asyncio.to_thread(WeightComparison, expected, seen.ranks), Inspection()
        if suspects := await asyncio.to_thread(comparison.suspects):
            answers = await engine.inspect(msgspec.structs.replace(request, suspects=suspects), self.timeout_s)
        weights = comparison.finding(answers.ranks if _same_weights(seen, answers) else ())
        if adapted:
            note = f"it serves a LoRA adapter, so adapter/ and the base {adapted.base} stood for the merged weights"
            weights = weights._replace(details=[*weights.details, note])
        return request, seen, weights

    async def _by_logprobs(self, model: SamplesAndScores, server: str, info: EngineInfo | None) -> ServerReport:
        if info and info.config:
            findings = [_unknown("this engine does not show them"), check_config(info, self.checkpoint.config)]
        else:
            findings = [_unknown("only a server from `pitstop serve`, with its plugin, shows them and its config")]
        if isinstance(model, OpenAIServer):
            server += (
                f" (the model {model.name}{f', from {model.root}' if model.root not in (None, model.name) else ''})"
            )
            findings += await self._text(model, None)
        findings.append(await self._attempt("logprobs", self._logprobs(model, info)))
        return ServerReport(server, [*findings, await self._cache(model, (), info)])

    async def _whole(self, engine: Inspectable, request: Inspect) -> Inspection:
        """Waits for a moment at which the replica serves, and reads it then."""
        deadline = asyncio.get_running_loop().time() + self.timeout_s
        while True:
            seen = await engine.inspect(request, self.timeout_s)
            if seen.ranks or asyncio.get_running_loop().time() > deadline:
                return seen
            await asyncio.sleep(_POLL_S)

    async def _text(self, server: OpenAIServer, template: str | None) -> list[Finding]:
        if not (tokenizer := self.checkpoint.tokenizer):
            return [Finding("tokenizer", Outcome.ABSENT, "the checkpoint has none, and no chat template")]
        return [
            await self._attempt("tokenizer", check_tokenizer(server, tokenizer, self.checkpoint.vocabulary)),
            await self._attempt("template", check_template(server, tokenizer, template)),
        ]

    async def _logprobs(self, model: SamplesAndScores, info: EngineInfo | None) -> Finding:
        checkpoint = self.checkpoint
        if getattr(checkpoint.config, "quantization_config", None) or (info and info.quantization):
            return Finding("logprobs", Outcome.UNKNOWN, "those of a quantised model cannot be computed here")
        if not memory.fits(sum(tensor.nbytes for tensor in checkpoint.tensors.values()), torch.device("cpu")):
            return Finding("logprobs", Outcome.UNKNOWN, "this machine has too little memory to run the checkpoint")
        tokens = sample_tokens(checkpoint, model.context if isinstance(model, OpenAIServer) else None)
        # Twice, so that an update which is half done just then does not count.
        scores = [await uncached_logprobs(model, tokens) for _ in range(2)]
        reference = await asyncio.to_thread(reference_of, checkpoint, tuple(tokens))
        return compare_logprobs(
            reference, min(scores, key=lambda each: abs(each - reference.logprobs).mean()), info.dtype if info else None
        )

    async def _cache(
        self, model: SamplesAndScores, recent: Sequence[Sequence[int]], info: EngineInfo | None
    ) -> Finding:
        sources = {"yours": self.prompts, "from its latest requests": recent}
        if not (self.prompts or recent):
            sources = {"a guess at what it holds; give some with --prompts": usual_prompts(self.checkpoint) or [[0]]}
        prompts = [prompt for some in sources.values() for prompt in some]
        origin = ", and ".join(name for name, some in sources.items() if some)
        return await self._attempt("cache", check_cache(model, prompts, origin, self.checkpoint.vocabulary, info))

    async def _attempt(self, subject: str, comparison: Awaitable[Finding]) -> Finding:
        """Makes a comparison whose failure must not hide what the others find."""
        try:
            async with asyncio.timeout(self.timeout_s):
                return await comparison
        except TimeoutError:
            return Finding(subject, Outcome.UNKNOWN, f"the comparison took more than {self.timeout_s:g} s (--timeout)")
        except Exception as error:  # transformers may be unable to run the model here
            return Finding(subject, Outcome.UNKNOWN, f"{error!s:.500}" or repr(error))


def _unknown(cause: str) -> Finding:
    return Finding("weights", Outcome.UNKNOWN, f"they cannot be compared, because {cause}")


def _same_weights(one: Inspection, other: Inspection) -> bool:
    return [(rank.version, rank.digests) for rank in one.ranks] == [(r.version, r.digests) for r in other.ranks]
