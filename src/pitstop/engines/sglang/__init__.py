"""SGLang, unmodified: an adapter, the module that starts it, and a plugin for its workers."""
