"""Starts the built-in engine, which serves a transformers model through `engines.serving`."""

import asyncio
import logging
import sys

from pitstop.announcement import announcing_failure
from pitstop.engines.builtin.lora import adapt
from pitstop.engines.builtin.runner import TransformersRunner
from pitstop.engines.common.served_model import served_config
from pitstop.engines.serving.device import sized_args, use_device
from pitstop.engines.serving.rank_weights import RankWeights
from pitstop.engines.serving.server import EngineServer
from pitstop.messages import EngineInfo, EngineSpec
from pitstop.models.huggingface import load_model
from pitstop.refit.layout.shards import dtype_name


@announcing_failure()
def main() -> None:
    logging.basicConfig(level=logging.INFO)
    spec = EngineSpec.model_validate_json(sys.argv[1])
    device = use_device(spec, rank=0)
    model = load_model(spec.model, spec.dtype, tower=spec.tower).to(device).requires_grad_(False)
    runner = TransformersRunner(model, spec.routing)
    adapter = adapt(model, spec.lora) if spec.lora else None
    weights = RankWeights(model, model.parameters(), before_release=runner.release, adapter=adapter)
    info = EngineInfo(ranks=1, dtype=dtype_name(model.dtype), config=served_config(spec.model))
    pixels = runner.pixels if spec.tower else None
    asyncio.run(EngineServer(runner, weights, info, sized_args(spec, runner), spec.model, pixels).run(spec))


if __name__ == "__main__":
    main()
