"""The Megatron-Core trainer, with tensor, pipeline, data and expert parallelism."""
