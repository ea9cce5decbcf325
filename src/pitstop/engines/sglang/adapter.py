"""Calls an SGLang server from the controller."""

from typing import Any, ClassVar

import msgspec
import numpy as np

from pitstop.config.schema import Config, EngineConfig
from pitstop.engines.common.lora import why_not_by_tracing
from pitstop.engines.common.quantization import check_load_format, quantization_of
from pitstop.engines.common.stopping import STOP_KEY
from pitstop.engines.common.translate import VersionSpan, check_flags, spans_of, with_routing
from pitstop.errors import InputError, NoRouteError, WorkerError
from pitstop.images import Image
from pitstop.inspection import Inspect, Inspection
from pitstop.messages import Attach, Commit, EngineInfo, GenerateRequest, ScoreRequest
from pitstop.models.huggingface import check_heads
from pitstop.models.vision import FAMILIES
from pitstop.ragged import Ragged
from pitstop.refit.ops.allocator import has_expandable_segments
from pitstop.rpc import Client, Empty
from pitstop.trajectory import Sample

HANDLER = "pitstop"
IMAGE_SCHEME = "pitstop:"  # before an image's JSON, where SGLang expects its URL; see `images.py`
ROUTING_KEY = "pitstop_routing"  # in `custom_params`; it asks for routed experts as `routing.py` sends them
_MASK_SWITCHES = ("return_sampling_mask", "return_flat_raw_sampling_mask", "return_flat_raw_sampling_mask_b64")
# How the types of these models begin. Others, such as Llama, split attention over all ranks whatever the flags say.
_DATA_PARALLEL_FAMILIES = ("qwen3", "qwen2_moe", "deepseek_v2", "deepseek_v3", "glm4_moe", "gpt_oss", "nemotron_h")
_RESERVED_FLAGS = {
    **dict.fromkeys(["--model", "--model-path"], "use model"),
    "--dtype": "use dtype",
    **dict.fromkeys(["--tp", "--tp-size", "--tensor-parallel-size"], "use engine.tp"),
    **dict.fromkeys(["--attn-dp-size", "--enable-dp-attention"], "use engine.dp"),
    **dict.fromkeys(["--ep", "--ep-size", "--expert-parallel-size"], "use engine.ep"),
    **dict.fromkeys(["--dp-size", "--pp-size"], "use engine.replicas"),
    **dict.fromkeys(["--host", "--port", "--api-key", "--admin-api-key"], "Pitstop sets it"),
    **dict.fromkeys(["--nnodes", "--node-rank"], "Pitstop sets it"),
}


class _ServerInfo(msgspec.Struct):
    """Holds the settings that `/server_info` reports, with those that the plugin adds."""

    tp_size: int
    dtype: str
    dp_size: int = 1
    pp_size: int = 1
    pitstop_dtype: str | None = None  # `dtype` may be "auto"
    pitstop_config: str | None = None
    pitstop_inspects: bool = False


class _SchedulerState(msgspec.Struct):
    """Holds what one scheduler reports in `/server_info`."""

    pitstop_progress: int = 0  # forward passes, from the plugin


class _States(msgspec.Struct):
    """Holds the schedulers' part of `/server_info`."""

    internal_states: list[_SchedulerState]


class _PluginReply(msgspec.Struct):
    """Holds the reply of `/plugin_weight_update`."""

    message: str


class _Finish(msgspec.Struct):
    """Says why a request ended."""

    type: str
    message: str | None = None


class _Meta(msgspec.Struct):
    """Holds an output's logprobs, weight versions, sampling mask and routed experts."""

    finish_reason: _Finish
    input_token_logprobs: list[tuple[float | None, int, Any]] = []
    output_token_logprobs: list[tuple[float, int, Any]] = []
    weight_versions: list[VersionSpan] = []
    routed_experts: bytes | None = None
    mask_ids: bytes = msgspec.field(default=b"", name="output_token_sampling_mask_flat_b64")
    mask_lengths: bytes = msgspec.field(default=b"", name="output_token_sampling_mask_row_lengths_b64")
    mask_logprobs: bytes = msgspec.field(default=b"", name="output_token_sampling_logprobs_flat_b64")


class _Output(msgspec.Struct):
    """Holds one output of `/generate`."""

    meta_info: _Meta


def _image_data(images: list[Image], prompts: int) -> list[list[str]] | None:
    return [[IMAGE_SCHEME + msgspec.json.encode(image).decode() for image in images]] * prompts if images else None


class SGLang:
    """Implements the `Engine` protocol on SGLang's HTTP API."""

    module = "pitstop.engines.sglang.server"
    requires: ClassVar[dict[str, str]] = {"sglang": "sglang==1.0.1"}
    spans_nodes = True
    stops_at_strings = True
    returns_sampling_masks = True
    # Only one of its attention kernels lets Gemma 3's tokens see their whole image, and not in every batch.
    image_families = tuple(name for name, family in FAMILIES.items() if family.mrope)
    parallelisms = ("dp", "ep")
    quantizations = ("fp8",)
    delta_nets_need_half = True
    state_slots = 5  # copies of its recurrent states that a running sequence takes, with the overlap scheduler
    memory_flags: ClassVar[dict[str, str]] = {
        "--context-length": "context",
        "--mem-fraction-static": "share",
        "--max-total-tokens": "tokens",
    }

    @staticmethod
    def check(config: EngineConfig, model_config: Any) -> None:
        check_flags(config.args, _RESERVED_FLAGS)
        check_load_format(config)
        check_heads(model_config, config.tp)
        if config.dp > 1 and not model_config.model_type.startswith(_DATA_PARALLEL_FAMILIES):
            raise InputError(
                f"engine.dp is {config.dp}, and SGLang has no data-parallel attention for {model_config.model_type}; "
                "use engine.replicas, an engine.tp of at least engine.ep, or vllm"
            )
        if config.ep > 1 and model_config.model_type == "gpt_oss":
            raise InputError(
                "SGLang cannot load gpt-oss's experts unquantised with an engine.ep; remove it, or use vllm"
            )

    @staticmethod
    def check_colocated(config: EngineConfig) -> None:
        if has_expandable_segments(config.env):
            raise InputError(
                "engine.env turns on expandable_segments, and SGLang cannot release such memory to a trainer on its "
                "GPUs; move that to trainer.env, or set cluster.colocate = false"
            )

    @staticmethod
    def why_merged(config: EngineConfig, model_config: Any) -> str:
        return why_not_by_tracing(config.args, model_config)

    @staticmethod
    def why_no_routing(config: Config) -> str:
        return ""

    def __init__(self, client: Client, timeout_s: float) -> None:
        self._client, self.timeout_s = client, timeout_s

    async def recognised(self) -> bool:
        models = await self._client.call_json("/v1/models", None, dict[str, Any], self.timeout_s, method="GET")
        return any(model.get("owned_by") == "sglang" for model in models.get("data", []))

    async def info(self) -> EngineInfo:
        info = await self._client.call_json("/server_info", None, _ServerInfo, self.timeout_s, method="GET")
        if info.dp_size != 1 or info.pp_size != 1:
            raise InputError(f"{self._client.name} uses --dp-size or --pp-size; run several servers instead")
        config = info.pitstop_config
        return EngineInfo(info.tp_size, info.pitstop_dtype or info.dtype, config, quantization_of(config))

    async def progress(self) -> int:
        states = await self._client.call_json("/server_info", None, _States, None, method="GET")
        return sum(state.pitstop_progress for state in states.internal_states)

    async def generate(self, request: GenerateRequest) -> list[Sample]:
        """Samples a group. SGLang is not given the seeds: a seeded request takes its slow sampler, and needs a GPU."""
        params = request.params
        custom = {key: value for key, value in ((STOP_KEY, params.stop), (ROUTING_KEY, params.routing)) if value}
        sampling = {
            "max_new_tokens": params.max_tokens,
            "temperature": params.temperature,
            "stop_token_ids": params.stop_tokens,
            "custom_params": custom or None,
            "top_p": params.top_p,
            "top_k": params.top_k or -1,
            # Spelt out, so that a server's preferred settings cannot truncate the distribution.
            "min_p": 0.0,
            "repetition_penalty": 1.0,
        }
        prompts = [request.prompt.tolist()] * len(request.seeds)
        body = {"input_ids": prompts, "sampling_params": sampling, "return_logprob": True}
        body |= {
            "return_routed_experts": params.routing,
            "image_data": _image_data(request.images, len(prompts)),
        }
        if params.returns_mask:
            body |= dict.fromkeys(_MASK_SWITCHES, True)
        metas = [output.meta_info for output in await self._client.call_json("/generate", body, list[_Output], None)]
        samples = list(map(self._masked_sample if params.returns_mask else self._sample, metas))
        if not params.routing:
            return samples
        pairs = zip(samples, metas, strict=True)
        return [with_routing(each, meta.routed_experts, len(request.prompt), self._client.name) for each, meta in pairs]

    async def score(self, request: ScoreRequest) -> list[np.ndarray]:
        """Scores continuations. SGLang uses its prefix cache only up to `logprob_start_len`, which gets no logprob."""
        body = {
            "input_ids": [np.concatenate([request.prompt, tokens]) for tokens in request.continuations],
            "image_data": _image_data(request.images, len(request.continuations)),
            "sampling_params": {"max_new_tokens": 0},
            "return_logprob": True,
            "logprob_start_len": len(request.prompt) - 1,
        }
        outputs = await self._client.call_json("/generate", body, list[_Output], None)
        pairs = zip(outputs, request.continuations, strict=True)
        return [self._scores(output.meta_info, tokens) for output, tokens in pairs]

    async def attach(self, address: str, replica: str, timeout_s: float) -> None:
        try:
            await self._call_plugin({"payload": Attach(address, replica, timeout_s)}, 2 * timeout_s)
        except WorkerError as error:
            if "must run between" in str(error):  # the plugin would have opened the session
                raise WorkerError(
                    f"{self._client.name} lacks Pitstop's plugin, or its hooks; install Pitstop beside sglang==1.0.1"
                ) from None
            raise

    async def commit(self, version: int, timeout_s: float) -> None:
        body = {"payload": Commit(version), "weight_version": str(version), "flush_cache": True}
        await self._call_plugin(body, timeout_s)

    async def commit_keeping(self, version: int, timeout_s: float) -> None:
        await self._call_plugin({"payload": Commit(version, keep=True), "weight_version": str(version)}, timeout_s)

    async def inspect(self, request: Inspect, timeout_s: float) -> Inspection:
        """Asks first whether the plugin is there. Without it, the route would hold up all new requests."""
        info = await self._client.call_json("/server_info", None, _ServerInfo, timeout_s, method="GET")
        if not info.pitstop_inspects:
            raise NoRouteError(f"{self._client.name} lacks Pitstop's plugin")
        body = {"handler": HANDLER, "flush_cache": False, "payload": request}
        reply = await self._client.call_json("/plugin_weight_update", body, _PluginReply, timeout_s)
        return msgspec.json.decode(reply.message, type=Inspection)

    async def release(self, timeout_s: float) -> None:
        await self._call_plugin({"payload": {"type": "Discard"}}, timeout_s)
        await self._client.call_json("/release_memory_occupation", Empty(), object, timeout_s)

    async def restore(self, timeout_s: float) -> None:
        await self._client.call_json("/resume_memory_occupation", Empty(), object, timeout_s)

    async def _call_plugin(self, body: dict[str, Any], timeout_s: float) -> None:
        await self._client.call_json(
            "/plugin_weight_update", {"handler": HANDLER, "flush_cache": False} | body, Empty, timeout_s
        )

    def _check_finished(self, meta: _Meta) -> None:
        if meta.finish_reason.type not in ("stop", "length"):
            raise WorkerError(f"{self._client.name} gave up on a request: {meta.finish_reason.message}")

    def _scores(self, meta: _Meta, tokens: np.ndarray) -> np.ndarray:
        self._check_finished(meta)
        scores = [logprob for logprob, _, _ in meta.input_token_logprobs[1:] if logprob is not None]
        if len(scores) != len(tokens):
            raise WorkerError(f"{self._client.name} scored {len(scores)} of {len(tokens)} tokens; use SGLang 1.0.1")
        return np.array(scores, np.float32)

    def _masked_sample(self, meta: _Meta) -> Sample:
        """Returns a sample with the logprobs that come with its mask. The usual ones are of the whole vocabulary."""
        sample, logprobs = self._sample(meta), np.frombuffer(meta.mask_logprobs, "<f4").copy()
        mask = Ragged(np.frombuffer(meta.mask_ids, "<i4"), np.frombuffer(meta.mask_lengths, "<i4"))
        if not len(mask) == len(logprobs) >= (count := len(sample.tokens)):
            raise WorkerError(f"{self._client.name} did not send each token's sampling mask; use SGLang 1.0.1")
        return msgspec.structs.replace(sample, logprobs=logprobs[:count]).with_mask(mask[:count])

    def _sample(self, meta: _Meta) -> Sample:
        self._check_finished(meta)
        spans = spans_of(meta.weight_versions, len(meta.output_token_logprobs))
        if spans is None:
            raise WorkerError(f"{self._client.name} did not say which weights sampled each token; use SGLang 1.0.1")
        return Sample(
            tokens=np.array([token for _, token, _ in meta.output_token_logprobs]),
            logprobs=np.array([logprob for logprob, _, _ in meta.output_token_logprobs]),
            spans=spans,
            stopped=meta.finish_reason.type == "stop",
        )
