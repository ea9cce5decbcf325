import os

from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import SRTPlatform

from sglang_cpu_rig import sinks


class TorchOnly(CpuDeviceMixin, SRTPlatform):
    # SGLang's own CPU platform needs kernels built for AMX. As an out-of-tree one, this gets the plain torch paths.
    _enum = PlatformEnum.OOT

    def get_default_attention_backend(self):
        return "torch_native"

    def init_backend(self):
        from sglang.srt.mem_cache.pool_host import common

        common._cuda_host_register = lambda *_: None  # it would pin the record of routed experts

    def apply_server_args_defaults(self, server_args):
        sinks.allow()
        server_args.attention_backend = "torch_native"
        server_args.grammar_backend = "none"
        server_args.disable_overlap_schedule = "SGLANG_RIG_OVERLAP" not in os.environ
        server_args.max_total_tokens = server_args.max_total_tokens or 16384
