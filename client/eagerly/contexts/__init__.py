"""Contexts: a client's connection to a cluster."""
