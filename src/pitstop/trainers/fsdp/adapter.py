"""What the controller knows of the FSDP2 trainer."""

from typing import ClassVar


class Fsdp:
    module = "pitstop.trainers.fsdp.learner"
    requires: ClassVar[dict[str, str]] = {}
