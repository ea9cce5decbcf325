"""All of an engine but the model: HTTP, continuous batching, sampling and refits, for engines that have no server."""
