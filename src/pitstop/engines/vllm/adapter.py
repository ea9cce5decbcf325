"""Calls a vLLM server from the controller."""

import base64
from typing import Any, ClassVar, cast

import msgspec
import numpy as np

from pitstop import codec
from pitstop.config.schema import Config, EngineConfig
from pitstop.engines.common.lora import why_not_by_tracing
from pitstop.engines.common.quantization import check_load_format, is_block_fp8
from pitstop.engines.common.stopping import STOP_KEY
from pitstop.engines.common.translate import VersionSpan, check_flags, flags_of, spans_of, with_routing
from pitstop.errors import InputError, NoRouteError, WorkerError
from pitstop.inspection import Inspect, Inspection
from pitstop.messages import EngineInfo, EngineStatus, GenerateRequest, ScoreRequest
from pitstop.models.huggingface import check_heads
from pitstop.models.vision import FAMILIES
from pitstop.ragged import Ragged
from pitstop.rpc import Client, Empty
from pitstop.trajectory import Sample

LOGPROBS_AT_END = "pitstop_logprobs_at_end"  # asks for them as `scheduler.py` sends them
MASK_ROOM = "pitstop_mask_room"  # asks for sampling masks with them, of up to so many tokens
IMAGES_KEY = "pitstop_images"  # of a request; see `images.py`
# vLLM raises a lower temperature to this, and then reports the logprobs of another distribution.
_MIN_TEMPERATURE = 0.01
_RESERVED_FLAGS = {
    "--model": "use model",
    "--mm-device-do-normalize": "images come normalised",
    "--dtype": "use dtype",
    **dict.fromkeys(["--tensor-parallel-size", "-tp"], "use engine.tp"),
    **dict.fromkeys(["--data-parallel-size", "-dp", "--data-parallel-size-local", "-dpl"], "use engine.dp"),
    **dict.fromkeys(["--enable-expert-parallel", "-ep"], "use engine.ep"),
    **dict.fromkeys(["--pipeline-parallel-size", "-pp"], "use engine.replicas"),
    **dict.fromkeys(["--quantization", "-q"], "use engine.quantization"),
    **dict.fromkeys(["--host", "--port", "--uds", "--api-key", "--device-ids", "--logprobs-mode"], "Pitstop sets it"),
    **dict.fromkeys(
        ["--weight-transfer-config", "--worker-extension-cls", "--nnodes", "--node-rank"], "Pitstop sets it"
    ),
}


def encoded_logprobs(logprobs: list[float], masks: list[np.ndarray]) -> str:
    """Returns the text in which the server sends a sample's logprobs and, after a space, any sampling mask."""
    parts = [np.array(logprobs, "<f4").tobytes(), *([codec.encode(Ragged.of(masks))] if masks else [])]
    return " ".join(base64.b64encode(part).decode() for part in parts)


class _Choice(msgspec.Struct):
    """Holds one sample of a completion."""

    finish_reason: str
    token_ids: list[int]
    stop_reason: int | str | None = None  # as `encoded_logprobs` gives it
    weight_versions: list[VersionSpan] | None = None
    routed_experts: bytes | None = None


class _Completion(msgspec.Struct):
    """Holds the reply of `/v1/completions` to a request for samples."""

    choices: list[_Choice]


class _Logprob(msgspec.Struct):
    """Holds the logprob of one prompt token."""

    logprob: float


class _Scored(msgspec.Struct):
    """Holds the logprobs of one prompt's tokens."""

    prompt_logprobs: list[dict[int, _Logprob] | None]  # by token; the first has none


class _Scores(msgspec.Struct):
    """Holds the reply of `/v1/completions` to a request for prompt logprobs."""

    choices: list[_Scored]


class VLLM:
    """Implements the `Engine` protocol on vLLM's completions API and the routes that Pitstop adds."""

    module = "pitstop.engines.vllm.server"
    requires: ClassVar[dict[str, str]] = {"vllm": "vllm==0.33.0"}
    spans_nodes = True
    dense_dp_needs_one_node = True
    stops_at_strings = True
    returns_sampling_masks = True
    image_families = tuple(FAMILIES)
    parallelisms = ("dp", "ep")
    quantizations = ("fp8",)
    memory_flags: ClassVar[dict[str, str]] = {
        "--max-model-len": "context",
        "--gpu-memory-utilization": "share",
        "--kv-cache-memory-bytes": "bytes",
    }
    caches_by_layer = True  # a layer with a window takes less of the cache
    delta_nets_need_half = True
    state_slots = 2  # copies of its recurrent states that a running sequence takes, with prefix caching

    @staticmethod
    def check(config: EngineConfig, model_config: Any) -> None:
        check_flags(config.args, _RESERVED_FLAGS)
        check_load_format(config)
        check_heads(model_config, config.tp)
        if config.ep not in (1, ranks := config.layout.ranks):
            raise InputError(
                f"vLLM divides the experts among all tp x dp = {ranks} ranks of a replica or not at all, and engine.ep "
                f"is {config.ep}; set it to {ranks}, or use sglang"
            )
        if (stored := getattr(model_config, "quantization_config", None)) and not is_block_fp8(stored):
            raise InputError("a refit can write no quantised model but one in block FP8; use the unquantised one")

    @staticmethod
    def why_merged(config: EngineConfig, model_config: Any) -> str:
        return why_not_by_tracing(config.args, model_config)

    @staticmethod
    def why_no_routing(config: Config) -> str:
        if config.refit.in_flight == "keep":
            return 'vLLM\'s record of them would go stale in a kept cache; set refit.in_flight = "recompute"'
        if "--no-enable-prefix-caching" in flags_of(config.engine.args, negate=True):
            return "vLLM returns them only with its prefix cache; remove engine.args.enable_prefix_caching"
        return ""

    def __init__(self, client: Client, timeout_s: float) -> None:
        self._client, self.timeout_s = client, timeout_s

    async def recognised(self) -> bool:
        models = await self._client.call_json("/v1/models", None, dict[str, Any], self.timeout_s, method="GET")
        return any(model.get("owned_by") == "vllm" for model in models.get("data", []))

    async def info(self) -> EngineInfo:
        try:
            return await self._client.call_json("/pitstop/info", Empty(), EngineInfo, self.timeout_s)
        except NoRouteError:
            raise WorkerError(
                f"{self._client.name} lacks Pitstop's routes; install Pitstop beside vllm==0.33.0, and start the "
                "server with `pitstop serve MODEL --engine vllm`"
            ) from None

    async def progress(self) -> int:
        return (await self._client.call_json("/pitstop/info", Empty(), EngineStatus, None)).progress

    async def generate(self, request: GenerateRequest) -> list[Sample]:
        """Samples a group in one request, which takes one seed: vLLM counts up from it for the other samples."""
        params = request.params
        if 0 < params.temperature < _MIN_TEMPERATURE:
            raise InputError(
                f"vLLM cannot sample at temperature {params.temperature:g}; use {_MIN_TEMPERATURE} or more"
            )
        count, greedy = len(request.seeds), params.temperature == 0
        room = 2 * params.top_k + 64 if params.top_k and params.returns_mask else 0  # it keeps ties with the last too
        body = {
            "prompt": request.prompt,
            IMAGES_KEY: request.images,
            "n": 1 if greedy else count,  # it refuses to repeat a greedy sample
            "seed": request.seeds[0] % 2**62,
            "max_tokens": params.max_tokens,
            "temperature": params.temperature,
            "stop_token_ids": params.stop_tokens,
            "ignore_eos": True,
            "top_p": params.top_p,
            "top_k": params.top_k or -1,
            # Spelt out, so that the model's generation config cannot truncate the distribution.
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "vllm_xargs": {LOGPROBS_AT_END: 1, MASK_ROOM: room} | ({STOP_KEY: params.stop} if params.stop else {}),
            "return_token_ids": True,
            "return_weight_versions": True,
        }
        choices = (await self._client.call_json("/v1/completions", body, _Completion, None)).choices
        samples = [self._sample(choice, room) for choice in choices]
        if params.routing:
            pairs, name = zip(samples, choices, strict=True), self._client.name
            samples = [with_routing(each, choice.routed_experts, len(request.prompt), name) for each, choice in pairs]
        return samples * (count if greedy else 1)

    async def score(self, request: ScoreRequest) -> list[np.ndarray]:
        """Scores by prompt logprobs, which bypass the prefix cache and are raw in `processed_logprobs` mode too."""
        body = {
            "prompt": [np.concatenate([request.prompt, tokens]) for tokens in request.continuations],
            IMAGES_KEY: request.images,
            "prompt_logprobs": 0,
            "max_tokens": 1,  # it cannot be asked for none
            "temperature": 0,
            "return_token_ids": True,
        }
        choices = (await self._client.call_json("/v1/completions", body, _Scores, None)).choices
        pairs = zip(choices, request.continuations, strict=True)
        return [self._scores(choice.prompt_logprobs[len(request.prompt) :], tokens) for choice, tokens in pairs]

    async def attach(self, address: str, replica: str, timeout_s: float) -> None:
        body = {"address": address, "replica": replica, "timeout_s": timeout_s}
        await self._client.call_json("/pitstop/attach", body, Empty, 2 * timeout_s)

    async def commit(self, version: int, timeout_s: float) -> None:
        await self._client.call_json("/pitstop/commit", {"version": version}, Empty, timeout_s)

    async def commit_keeping(self, version: int, timeout_s: float) -> None:
        await self._client.call_json("/pitstop/commit", {"version": version, "keep": True}, Empty, timeout_s)

    async def inspect(self, request: Inspect, timeout_s: float) -> Inspection:
        return await self._client.call_json("/pitstop/inspect", request, Inspection, timeout_s)

    async def release(self, timeout_s: float) -> None:
        await self._client.call_json("/pitstop/release", Empty(), Empty, timeout_s)

    async def restore(self, timeout_s: float) -> None:
        await self._client.call_json("/pitstop/restore", Empty(), Empty, timeout_s)

    def _scores(self, places: list[dict[int, _Logprob] | None], tokens: np.ndarray) -> np.ndarray:
        pairs = zip(places, tokens.tolist(), strict=False)
        scores = [place[token].logprob for place, token in pairs if place and token in place]
        if len(scores) != len(tokens):
            raise WorkerError(f"{self._client.name} scored {len(scores)} of {len(tokens)} tokens; use vLLM 0.33.0")
        return np.array(scores, np.float32)

    def _sample(self, choice: _Choice, room: int) -> Sample:
        if choice.finish_reason not in ("stop", "length"):
            raise WorkerError(f"{self._client.name} gave up on a request: {choice.finish_reason}")
        spans = spans_of(choice.weight_versions or [], len(choice.token_ids))
        if spans is None:
            raise WorkerError(f"{self._client.name} did not say which weights sampled each token; use vLLM 0.33.0")
        text = choice.stop_reason if isinstance(choice.stop_reason, str) else ""
        sent, _, masks = text.partition(" ")
        logprobs = np.frombuffer(base64.b64decode(sent), "<f4").copy()
        if len(logprobs) != len(choice.token_ids) or (room and not masks):
            raise WorkerError(
                f"{self._client.name} did not send each token's {'sampling mask' if room else 'logprob'}; start it "
                "with this version of Pitstop"
            )
        sample = Sample(np.array(choice.token_ids), logprobs, spans, stopped=choice.finish_reason == "stop")
        if not room:
            return sample
        mask: Ragged = codec.decode(base64.b64decode(masks), cast("type[Ragged]", Any))
        if mask.lengths.max() >= room:
            raise InputError(
                f"{self._client.name} kept {room} tokens or more for one position, because so many have the same "
                "logit, and cannot return them all; raise rollout.top_k, or remove it and rollout.top_p"
            )
        return sample.with_mask(mask)
