"""Transports whose receivers go wrong. A receiver imports its publisher's transport, so these reach any engine.

The file that SABOTAGE names says how: `everything` writes nothing, and a tensor's name leaves that tensor out.
"""

import os
from pathlib import Path

from pitstop.refit.ops.copies import Copies
from pitstop.refit.receiver.readback import Readback
from pitstop.refit.receiver.target import Target
from pitstop.refit.transports.cuda_ipc import CudaIpc
from pitstop.refit.transports.shm import Shm

SABOTAGE = "PITSTOP_TEST_SABOTAGE"


class Sabotaging:
    def reader(self, device):
        honest = Target.copies_from

        def copies_from(target, sources):
            copies, addresses = honest(target, sources)

            def run():
                if (skipped := Path(os.environ[SABOTAGE]).read_text()) != "everything":
                    Copies((view for view in target.load_plan.copies if view.name != skipped), sources).run()

            copies.run = run
            return copies, addresses

        Target.copies_from = copies_from
        return super().reader(device)


class OnHost(Sabotaging, Shm): ...


class OnGpu(Sabotaging, CudaIpc): ...


class Miscomputing(Shm):
    """Its receivers get the right weights, and rotate their keys wrongly."""

    def reader(self, device):
        from transformers.models.llama import modeling_llama

        modeling_llama.rotate_half = lambda states: states
        return super().reader(device)


class KeepingPrefixes(Shm):
    """Its receivers get the right weights, and the built-in engine no longer empties its prefix cache."""

    def reader(self, device):
        from pitstop.engines.builtin.prefix_cache import PrefixCache

        PrefixCache.clear = lambda _: None
        return super().reader(device)


class Overwriting(Shm):
    """Its receivers change a tensor once they have verified it."""

    def reader(self, device):
        honest = Readback.differences

        def differences(readback):
            found = honest(readback)
            readback._target.views["model.norm.weight"][0].data.mul_(2)
            return found

        Readback.differences = differences
        return super().reader(device)
