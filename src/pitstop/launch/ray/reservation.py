"""Holds a run's claim on one node of a Ray cluster."""

import asyncio
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from pitstop.errors import UnreachableError
from pitstop.launch.ray.agent import NodeAgent
from pitstop.launch.ray.cluster import free_nodes
from pitstop.launch.ray.remote import reason
from pitstop.protocols import Claim

_GRANT_S = 10  # Ray grants what is free in milliseconds, and would queue anything else for ever
_AGENT_S = 600  # a job's runtime environment may have to be installed first


class Reservation:
    """Keeps a placement group and the agent in it. If their node is lost, it moves them to another."""

    def __init__(self, claim: Claim, patience_s: float) -> None:
        self.address, self._claim, self._patience_s = claim.node, claim, patience_s
        self.agent: Any = None
        self._group: Any = None
        self._moving = asyncio.Lock()

    async def open(self) -> None:
        wanted = {"num_cpus": self._claim.cpus, "num_gpus": self._claim.gpus}
        bundle = {"CPU": self._claim.cpus, "GPU": self._claim.gpus, f"node:{self.address}": 0.001}
        self._group = ray.util.placement_group([{kind: count for kind, count in bundle.items() if count}])
        if not await asyncio.to_thread(self._group.wait, _GRANT_S):
            raise UnreachableError(
                f"Ray did not grant {self._claim} on {self.address}; another job may have come first"
            )
        within = PlacementGroupSchedulingStrategy(self._group)
        self.agent = ray.remote(NodeAgent).options(**wanted, scheduling_strategy=within).remote()
        await self.absent([], _AGENT_S)

    def close(self) -> None:
        """Removes the placement group, and Ray ends the agent with it."""
        if self._group:
            ray.util.remove_placement_group(self._group)
        self._group = self.agent = None

    async def absent(self, paths: list[str], timeout_s: float | None = None) -> list[str]:
        """Returns the paths that the node does not have."""
        if not self.agent:
            raise UnreachableError(f"the node {self.address} is lost")
        try:
            return await asyncio.wait_for(self.agent.absent.remote(paths), timeout_s or self._patience_s)
        except TimeoutError:
            raise UnreachableError(f"the node {self.address} does not answer") from None
        except RayError as error:
            raise UnreachableError(f"Ray cannot run Pitstop on {self.address}: {reason(error)}") from None

    async def renew(self) -> None:
        async with self._moving:
            try:
                await self.absent([])
            except UnreachableError:
                await self._move()

    async def _move(self) -> None:
        """Waits a while for room, because a cluster may replace the node that it has lost."""
        lost, claim, clock = self.address, self._claim, asyncio.get_running_loop().time
        deadline = clock() + self._patience_s
        while clock() < deadline:
            self.close()
            nodes = await asyncio.to_thread(free_nodes)
            if fits := [node.address for node in nodes if node.cpus >= claim.cpus and node.gpus >= claim.gpus]:
                self.address = min(fits, key=lambda address: address == lost)  # Ray may not have missed it yet
                with suppress(UnreachableError):
                    return await self.open()
            await asyncio.sleep(1)
        self.close()
        self.address = lost
        raise UnreachableError(f"the node {lost} is lost, and for {self._patience_s:g} s no other had {claim} free")
