"""Runs vLLM unmodified, through an adapter, a module that starts it, middleware, and a plugin for its workers."""
