"""Cluster definitions, the names of tasks and devices, and the files and environment variables that describe them."""
