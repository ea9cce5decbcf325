"""The default engine: any transformers model, with continuous batching and nothing more to install."""
