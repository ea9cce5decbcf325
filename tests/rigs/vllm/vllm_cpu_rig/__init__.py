"""Once this is installed, its interpreter runs vLLM on the CPU with no further flags or variables.

The variables are in vllm_cpu_rig.pth, because torch and vLLM read them before any plugin is loaded.
"""
