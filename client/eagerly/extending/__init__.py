"""Runs users' own code on a task: custom ops (`eg.op`) and calls of arbitrary Python functions (`eg.call`)."""
