from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry, AttnForwardMethod
from sglang.srt.models.deepseek_v2 import DeepseekV3ForCausalLM
from sglang.srt.models.llama import LlamaForCausalLM
from sglang.srt.models.qwen2 import Qwen2ForCausalLM
from sglang.srt.models.qwen3 import Qwen3ForCausalLM
from sglang.srt.models.qwen3_moe import Qwen3MoeForCausalLM

from sglang_cpu_rig import fp8, parallel, sinks

fp8.install()  # here, because every process that builds a model imports this
sinks.install()
parallel.install()
# Torch's attention reads keys from the cache, which for MLA has only latents.
AttentionBackendRegistry.register("torch_native", lambda *_: AttnForwardMethod.MLA)

EntryClass = [DeepseekV3ForCausalLM, LlamaForCausalLM, Qwen2ForCausalLM, Qwen3ForCausalLM, Qwen3MoeForCausalLM]
