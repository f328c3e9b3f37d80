"""Traced functions: `eg.function`, its control flow and its graph passes.

The first call of a function takes these steps. Later calls with the same signature and scope take only the last one.

1. `tracing.py` runs the Python on symbolic tensors, and records its ops as a graph (`graph.py`).
2. `passes.py` simplifies the graph and applies users' passes.
3. `placing.py` assigns a device to each op.
4. `splitting.py` divides the graph into one partition for each task.
5. `encoding.py` turns each partition into a message, which `calls.py` registers with the task.
6. `calls.py` enqueues one call instruction on each of those tasks.

`function.py` drives the steps and caches their results.
"""
