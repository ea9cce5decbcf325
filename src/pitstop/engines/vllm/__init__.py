"""vLLM, unmodified: an adapter, the module that starts it, a middleware for its API, and a plugin for its workers."""
