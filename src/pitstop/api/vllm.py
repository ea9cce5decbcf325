"""Is the sending half of a refit for trainers that are built on vLLM's `WeightTransferTrainerFactory`.

Importing it registers `pitstop` there, as does loading vLLM's plugins.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import torch.distributed as dist
from vllm.distributed.weight_transfer import HTTPVLLMWeightSyncClient, VLLMWeightSyncClient, WeightSource
from vllm.distributed.weight_transfer.base import TrainerInitInfo, TrainerWeightTransferEngine

from pitstop.concurrency import event_loop
from pitstop.engines.vllm.plugin import BACKEND, register_trainer
from pitstop.engines.vllm.source import SourceShards
from pitstop.errors import InputError, WorkerError
from pitstop.fleet.first_rank import checked_peaks, on_first_rank
from pitstop.launch.addresses import host_for
from pitstop.launch.auth import user_token
from pitstop.models.same_model import config_of
from pitstop.refit import Publisher, TornError
from pitstop.refit.model.huggingface import transformers_config
from pitstop.refit.net.hosts import LOOPBACK
from pitstop.refit.publisher.server import stage_replica, verify_replica


@dataclass
class PitstopTrainerInitInfo(TrainerInitInfo):
    """Chooses Pitstop in vLLM's factory. `config` and `timeout_s` are as for `connect`, the rest as for `Publisher`."""

    backend: ClassVar[str] = BACKEND

    transport: str = "auto"
    host: str | None = None  # by default, the address at which the server of vLLM's HTTP client reaches this machine
    delta: Literal["auto", "on", "off"] = "auto"
    quantization: str | None = None
    spare: Collection[str] = ()
    group: "dist.ProcessGroup | None" = None
    config: Any = None
    timeout_s: float = 300


class PitstopTrainerEngine(TrainerWeightTransferEngine):
    """Publishes each rank's own shards, and has the replicas behind vLLM's client stage, commit and verify them.

    Every rank makes every call, and returns or raises as the first does.
    """

    init_info_cls = PitstopTrainerInitInfo

    def __init__(self, info: PitstopTrainerInitInfo, client: VLLMWeightSyncClient, source: WeightSource) -> None:
        if type(client) is HTTPVLLMWeightSyncClient:
            client = _ExplainingClient(client.base_url, client.timeout)
        super().__init__(client=client, source=source, is_sender=info.is_sender, rank=info.rank)
        rank, ranks = (dist.get_rank(info.group), dist.get_world_size(info.group)) if dist.is_initialized() else (0, 1)
        if rank != info.rank:
            raise InputError(
                f"the init info says rank {info.rank}, but this is rank {rank} of {ranks} in torch.distributed; "
                "initialise that on the trainer's ranks first, and give their group= if there are others"
            )
        url = getattr(client, "base_url", None)
        self._shards, self._timeout_s = SourceShards(source, rank, ranks), info.timeout_s
        self._peaks: dict[str, float] | None = None  # the highest of a version that is staged
        with self._shards.read():
            self._publisher = Publisher(
                self._shards,
                info.transport,
                quantization=info.quantization,
                delta=info.delta,
                host=info.host or (host_for([url], "the client's URL") if url else LOOPBACK),
                group=info.group,
                spare=[*info.spare, *self._shards.tied_head()],
            )

    @classmethod
    def trainer_init(
        cls, init_info: TrainerInitInfo, *, client: VLLMWeightSyncClient, source: WeightSource | None = None
    ) -> Self:
        """Attaches every replica, which fails unless it fits the source. No weight changes."""
        if source is None:
            raise InputError("Pitstop's weight transfer needs a WeightSource")
        info = init_info if isinstance(init_info, PitstopTrainerInitInfo) else cls.init_info_cls(rank=init_info.rank)
        engine = cls(info, client, source)
        try:
            engine._on_first_rank("trainer_init", lambda: engine._attach(info.config), type(None))
        except BaseException:
            engine.shutdown()
            raise
        return engine

    def stage(self) -> None:
        """Takes a snapshot and brings it to the replicas while they generate, for the next `send_weights` to write."""
        self._peaks = None
        with self._shards.read():
            version = self._publisher.publish()
        self._peaks = self._on_first_rank(f"stage({version})", lambda: self._stage(version), dict[str, float])

    def send_weights(self) -> None:
        """Writes the source's weights, or those of an earlier `stage`, and reads them back."""
        if self._peaks is None:
            self.stage()
        version, peaks, self._peaks = self._publisher.version, self._peaks, None
        self._on_first_rank(f"send_weights({version})", lambda: self._commit(version, peaks), type(None))

    def shutdown(self) -> None:
        self._publisher.close()

    def _attach(self, config: Any) -> None:
        if config is None:
            config = transformers_config(getattr(self.source, "_module", None))  # as vLLM's ModuleSource has it
        elif not hasattr(config, "to_json_string"):
            config = config_of(str(config))
        described = config and config.to_json_string(use_diff=False)
        self.client.init_weight_transfer_engine(
            {"address": self._publisher.address, "timeout_s": self._timeout_s, "config": described}
        )
        if not self._publisher.server.coordinator.replicas():
            raise WorkerError(
                """no replica has attached; start vLLM with --weight-transfer-config '{"backend":"pitstop"}'"""
            )

    def _stage(self, version: int) -> dict[str, float]:
        peaks = checked_peaks(self._publisher, version, self._timeout_s)
        self._order_all(stage_replica, version)
        return dict(sorted(peaks.items(), key=lambda entry: entry[1])[-1:])

    def _commit(self, version: int, peaks: dict[str, float] | None) -> None:
        self._update(version, peaks)
        try:
            self._order_all(verify_replica, version)
        except TornError:
            with suppress(Exception):  # it is refused, and a server with Pitstop's routes then refuses to resume
                self._update(version, peaks)
            raise

    def _update(self, version: int, peaks: dict[str, float] | None) -> None:
        self.client.start_weight_update()
        try:
            self.client.update_weights({"version": version, "peaks": peaks})
        except Exception:
            with suppress(Exception):  # only the rank that raised has ended its session, and it refuses this
                self.client.finish_weight_update()
            raise
        self.client.finish_weight_update(str(version))

    def _order_all(self, order: Callable[[str, str, int, int, float], Awaitable[Any]], version: int) -> None:
        async def order_all() -> list[Any]:
            replicas = self._publisher.server.coordinator.replicas().items()
            calls = (order(self._publisher.address, name, ranks, version, self._timeout_s) for name, ranks in replicas)
            return await asyncio.gather(*calls, return_exceptions=True)

        with event_loop() as run:
            errors = [outcome for outcome in run(order_all()) if isinstance(outcome, Exception)]
        if errors:
            raise max(errors, key=lambda error: isinstance(error, TornError))

    def _on_first_rank(self, subject: str, work: Callable[[], Any], result: Any) -> Any:
        return on_first_rank(self._publisher, subject, work, result, self._timeout_s)


class _ExplainingClient(HTTPVLLMWeightSyncClient):
    """Adds to vLLM's client the token, for a server that asks for one, and the server's own words in an error."""

    _headers: dict[str, str] | None = None

    def _post(self, path: str, json: dict[str, Any] | None = None) -> None:
        import requests

        url = f"{self.base_url}/{path}"
        try:
            response = requests.post(url, json=json, headers=self._headers, timeout=self.timeout)
        except requests.RequestException as error:
            raise WorkerError(f"cannot reach {url}: {error}") from error
        if response.status_code == 401 and not self._headers:
            self._headers = {"Authorization": f"Bearer {user_token(create=False)}"}
            self._post(path, json)
        elif response.status_code == 404:
            raise WorkerError(f"there is no {url}; start vLLM with VLLM_SERVER_DEV_MODE=1")
        elif not response.ok:
            problem = response.text
            with suppress(ValueError, LookupError, TypeError):
                problem = response.json()["error"]["message"]
            raise WorkerError(f"{url}: {response.status_code} {problem:.1000}")


register_trainer()
