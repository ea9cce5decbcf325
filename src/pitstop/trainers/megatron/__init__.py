"""The Megatron-Core trainer trains with tensor, pipeline, data and expert parallelism."""
