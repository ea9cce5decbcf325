"""Chooses the environment variables of a run's workers."""


def as_its_own_host(name: str) -> dict[str, str]:
    """Returns the variables with which NCCL takes a process for a machine of its own, and so lets it share a GPU.

    Its messages then go through sockets, at a few GB/s.
    """
    return {"NCCL_HOSTID": f"pitstop-{name}", "NCCL_IB_DISABLE": "1"}
