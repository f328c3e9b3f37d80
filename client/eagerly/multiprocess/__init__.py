"""Runs a function in one process for each task, and reports the first cause when that goes wrong."""
