"""Chooses the environment variables of a run's workers, and checks those that the config gives a role."""

import os
import re
from collections.abc import Iterable, Mapping

from pitstop.announcement import FILE_VARIABLE
from pitstop.errors import InputError
from pitstop.launch.keeper import EXPENDABLE_VARIABLE
from pitstop.refit.net.hosts import LOOPBACK
from pitstop.refit.ops.allocator import ALLOCATOR_VARIABLES, allocator_settings
from pitstop.rpc import TOKEN_VARIABLE

_NO_PROXY = ("NO_PROXY", "no_proxy")  # libraries disagree on which of them counts
_NETWORK_PREFIXES = ("NCCL_", "TORCH_NCCL_", "UCX_")
_DEVICE_VARIABLES = ("NCCL_SOCKET_IFNAME", "NCCL_IB_HCA", "UCX_NET_DEVICES")  # whose values may differ between nodes


def check_variables(own: Mapping[str, str], section: str) -> None:
    """Refuses what a role's `env` cannot set. No error shows a value, which may be a secret."""
    for name, value in own.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            start = re.split(r"\W", name, flags=re.ASCII)[0]
            raise InputError(f"{section}.env has a name, {start}..., that is not of letters, digits and underscores")
        if "\0" in value:
            raise InputError(f"{section}.env.{name} holds a NUL character, which no variable can")
        if name == "CUDA_VISIBLE_DEVICES":
            raise InputError(f"{section}.env cannot set {name}, because Pitstop places the ranks; set it for `pitstop`")
        if name in (TOKEN_VARIABLE, FILE_VARIABLE, EXPENDABLE_VARIABLE):
            raise InputError(f"{section}.env cannot set {name}, which Pitstop sets for its workers")


def as_its_own_host(name: str) -> dict[str, str]:
    """Returns the variables with which NCCL takes a process for a machine of its own, and so lets it share a GPU.

    Its messages then go through sockets, at a few GB/s.
    """
    return {"NCCL_HOSTID": f"pitstop-{name}", "NCCL_IB_DISABLE": "1"}


def allocator_variables(own: Mapping[str, str], default: str | None) -> dict[str, str]:
    """Returns the settings of torch's allocator: the role's own, or else this process's, or else `default`.

    They go under both of torch's names, so that an inherited value under one cannot hide them.
    """
    choices = (allocator_settings(own), allocator_settings(os.environ), default)
    settings = next((choice for choice in choices if choice is not None), None)
    return {} if settings is None else dict.fromkeys(ALLOCATOR_VARIABLES, settings)


def no_proxy(variables: Mapping[str, str], hosts: Iterable[str]) -> dict[str, str]:
    """Returns the variables that exempt from a proxy loopback, `hosts`, and all that `variables` already exempt."""
    listed = [*exempt_hosts(variables), "localhost", LOOPBACK, "::1", *hosts]
    return dict.fromkeys(_NO_PROXY, "*" if "*" in listed else ",".join(dict.fromkeys(listed)))  # `*` works only alone


def exempt_hosts(variables: Mapping[str, str]) -> list[str]:
    return [host.strip() for name in _NO_PROXY for host in variables.get(name, "").split(",") if host.strip()]


def proxy_variables(own: Mapping[str, str], hosts: Iterable[str]) -> dict[str, str]:
    """Adds the run's hosts to the role's own list of those that need no proxy, or else to this process's."""
    return no_proxy(own if own.keys() & _NO_PROXY else os.environ, hosts)


def network_variables() -> dict[str, str]:
    """Returns this process's settings of NCCL and UCX, for workers on other nodes, which inherit nothing from it."""
    names = [name for name in os.environ if name.startswith(_NETWORK_PREFIXES) and name != "NCCL_HOSTID"]
    return {name: os.environ[name] for name in names}


def on_this_node(controllers: Mapping[str, str], commands: Mapping[str, str]) -> dict[str, str]:
    """Returns a command's variables over the controller's `network_variables`, on a node that has some of its own.

    The node keeps its own choice of network devices, and its own hosts that need no proxy.
    """
    kept = {name: os.environ[name] for name in _DEVICE_VARIABLES if name in os.environ}
    return {**controllers, **kept, **commands, **no_proxy(commands, exempt_hosts(os.environ))}
