"""Is `vllm serve` with vLLM's routes for training, under a name that can start warm."""

import os

from vllm.entrypoints.cli.main import main

if __name__ == "__main__":
    os.environ["VLLM_SERVER_DEV_MODE"] = "1"
    main()
