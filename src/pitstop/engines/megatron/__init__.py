"""Generation on Megatron-Core's static inference context, with tensor parallelism, behind the front."""
