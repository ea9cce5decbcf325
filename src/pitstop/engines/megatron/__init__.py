"""This engine generates on Megatron-Core's static inference context, with tensor parallelism."""
