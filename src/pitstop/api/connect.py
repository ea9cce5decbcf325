"""Refits running servers from someone else's trainer, in plain calls that every rank of that trainer may make."""

import os
import threading
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self, TypeVar, get_args

import aiohttp

from pitstop import rpc
from pitstop.concurrency import event_loop_on_a_thread, together
from pitstop.config.schema import InFlight
from pitstop.errors import InputError, PitstopError, ServersError
from pitstop.fleet.discovery import distinct, replica_at
from pitstop.fleet.first_rank import checked_peaks, on_first_rank
from pitstop.fleet.follower import Follower, ServerRefit
from pitstop.fleet.replica import Replica
from pitstop.launch.addresses import host_for
from pitstop.launch.auth import checked_token, user_token
from pitstop.models.same_model import check_same_config, check_same_quantization, config_of
from pitstop.refit import Publisher, RefitError
from pitstop.refit.layout.blocks import SCALE_SUFFIX
from pitstop.refit.net.channel import Address
from pitstop.refit.net.hosts import is_loopback

T = TypeVar("T")
Failures = dict[str, str]  # what went wrong, by URL
Outcome = tuple[dict[str, ServerRefit], Failures]


@dataclass(frozen=True)
class Refitted:
    """Says which version the servers now serve, and what it took."""

    version: int
    servers: dict[str, ServerRefit]  # by URL

    @property
    def bytes(self) -> int:
        """Counts what was sent to all servers."""
        return sum(server.bytes for server in self.servers.values())

    @property
    def stall_s(self) -> float:
        """Gives the longest that any server was paused for the commit."""
        return max(server.stall_s for server in self.servers.values())


class Servers:
    """Refits running servers, of any engines, with what one publisher publishes. `pitstop.connect` returns it.

    Only the publisher's first rank calls the servers. Any other waits for it, and returns or raises as it does.
    """

    def __init__(
        self,
        urls: str | Sequence[str],
        publisher: Publisher,
        token: str | None,
        config: Any,
        in_flight: InFlight,
        timeout_s: float,
    ) -> None:
        if not isinstance(publisher, Publisher):
            raise InputError(f"connect takes the URLs and then a pitstop.refit.Publisher, not {publisher!r:.40}")
        if in_flight not in get_args(InFlight):
            raise InputError(f'in_flight must be "recompute" or "keep", not {in_flight!r}')
        if not 0 < timeout_s <= 1e6:
            raise InputError(f"timeout_s must be a positive number of seconds up to 1e6, not {timeout_s}")
        self.urls = distinct(urls)
        self._publisher, self._in_flight, self._timeout_s = publisher, in_flight, timeout_s
        self._calling, self._closed = threading.Lock(), False
        with ExitStack() as stack:
            self._on_first_rank("connect", lambda: self._open(token, config, stack), type(None))
            self._resources = stack.pop_all()

    def attach(self) -> None:
        """Checks every server against the model, and attaches it. No weight changes."""
        failures = self._on_first_rank("attach", lambda: self._on_each(Follower.attach)[1], Failures)
        if failures:
            raise ServersError(f"{len(failures)} of {len(self.urls)} servers cannot be refitted", failures, {})

    def refit(self, version: int | None = None) -> Refitted:
        """Returns once every server serves `version`, which must be the one that was last published.

        A server that fails holds back no other. ServersError then names it, once the others have the version.
        """
        if self._closed:
            raise InputError("the connection to the servers is closed")
        version = self._publisher.version if version is None else version

        def refit_all() -> Outcome:
            if not self._publisher.has_published or version != self._publisher.version:
                raise InputError(f"version {version!r} is not the last one published; call refit(publisher.publish())")
            peaks = checked_peaks(self._publisher, version, self._timeout_s)
            return self._on_each(lambda follower: follower.refit(version, peaks))

        taken, failures = self._on_first_rank(f"refit({version})", refit_all, Outcome)
        if failures:
            summary = f"{len(failures)} of {len(self.urls)} servers did not take version {version}"
            raise ServersError(summary, failures, taken)
        return Refitted(version, taken)

    def close(self) -> None:
        """Leaves the servers running, with the last version."""
        self._closed = True
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self, token: str | None, config: Any, stack: ExitStack) -> None:
        _check_reach(self.urls, self._publisher)
        _check_no_peft(self._publisher)
        secret = user_token(create=False) if token is None else checked_token(token, "token")
        ours = config_of(os.fspath(config)) if isinstance(config, str | os.PathLike) else config
        ours = self._publisher.config if ours is None else ours
        self._run = stack.enter_context(event_loop_on_a_thread())  # the caller's own loop may run in any later call
        session = self._run(_session())
        stack.callback(lambda: self._run(session.close()))

        async def find(url: str) -> Replica:
            replica = await replica_at(session, url, secret, self._timeout_s)
            replica.in_flight = self._in_flight
            return replica

        def check(replica: Replica) -> None:
            published = "fp8" if any(name.endswith(SCALE_SUFFIX) for name in self._publisher.names) else None
            check_same_quantization(replica.info, published, "it", "the Publisher's quantization")
            if ours is not None:
                check_same_config(replica.info, ours, "it")

        self._followers = [Follower(url, self._publisher.address, find, check) for url in self.urls]

    def _on_first_rank(self, subject: str, work: Callable[[], T], result: Any) -> T:
        with self._calling:
            try:
                return on_first_rank(self._publisher, subject, work, result, self._timeout_s)
            except RefitError as error:
                raise PitstopError(str(error)) from None

    def _on_each(self, call: Callable[[Follower], Awaitable[T]]) -> tuple[dict[str, T], Failures]:
        results: dict[str, T] = {}
        failures: Failures = {}

        async def attempt(follower: Follower) -> None:
            try:
                results[follower.url] = await call(follower)
            except (PitstopError, RefitError) as error:
                failures[follower.url] = f"{follower.name}: failed: {error}"

        self._run(together(map(attempt, self._followers)))
        return results, failures


async def _session() -> aiohttp.ClientSession:
    return rpc.session()


def _check_reach(urls: list[str], publisher: Publisher) -> None:
    if not urls:
        raise InputError("connect needs the URL of at least one server")
    host, (listening, _) = host_for(urls, "urls"), Address.decode(publisher.address).endpoints[0]
    if is_loopback(listening) and not is_loopback(host):
        raise InputError(
            "the publisher listens on loopback, which servers on other hosts cannot reach; give each rank its "
            f'machine\'s address, which here is Publisher(model, host="{host}")'
        )


def _check_no_peft(publisher: Publisher) -> None:
    if any(".base_layer." in name for name in publisher.names):
        raise InputError(
            "the model is wrapped by peft, and servers have no place for its adapters; publish its weights with them "
            "merged in, as the manual's page on your own trainer shows under LoRA"
        )
