"""Holds the inference engines. Each folder has an adapter for the controller, and the code that runs in the server."""
