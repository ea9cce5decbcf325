"""Gives the model the tools of MCP servers. Only `client.py` needs the SDK, which is an optional extra."""
