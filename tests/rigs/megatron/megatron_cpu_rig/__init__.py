"""Once this is installed, its interpreter runs Megatron-Core on the CPU with no further flags or variables.

A path file imports it into every process, so it does nothing until Megatron is imported.
"""

import sys


class _BeforeMegatron:
    def find_spec(self, name, path=None, target=None):
        if name == "megatron.core" and not getattr(self, "done", False):
            self.done = True
            from megatron_cpu_rig import cuda, gloo

            cuda.redirect_to_cpu()
            gloo.allow_uneven_parts()


sys.meta_path.insert(0, _BeforeMegatron())
