"""The default engine serves any transformers model with continuous batching, and needs nothing more installed."""
