"""Says how the ranks of one replica share its model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReplicaLayout:
    """Describes a replica of `dp` groups of `tp` ranks, which means the same on every engine.

    Each group takes its own requests, and its ranks share one copy of the attention layers. An MoE's experts are held
    once in the whole replica: they fall into `ep` sets, and `ranks / ep` ranks share each expert of a set.
    """

    tp: int = 1
    dp: int = 1
    ep: int = 1

    @property
    def ranks(self) -> int:
        return self.tp * self.dp

    def weight_bytes(self, whole: int, experts: int) -> int:
        """Returns what a rank holds of a model of `whole` bytes, of which `experts` are in routed experts."""
        return (whole - experts) // self.tp + experts // self.ranks

    def __str__(self) -> str:
        others = [f"{key} {ways}" for key, ways in (("dp", self.dp), ("ep", self.ep)) if ways > 1]
        return ", ".join([f"tp {self.tp}", *others])
