"""Runs SGLang unmodified, through an adapter, a module that starts it, and a plugin for its workers."""
