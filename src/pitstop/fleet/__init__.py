"""Keeps engine replicas and trainer ranks in service, and routes requests to the replicas."""
