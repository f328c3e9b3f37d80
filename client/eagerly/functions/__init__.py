"""Traced functions: `eg.function`, its control flow and its graph passes.

The first call of a function takes these steps. Later calls take only the last one, if they have the same device scope
and the same *signature*: the arguments' structure, dtypes, shapes and Python values.

1. `tracing.py` runs the Python on symbolic tensors, and records its ops as a graph (`graph.py`).
2. `passes.py` simplifies the graph and applies users' passes.
3. `placing.py` assigns a device to each op.
4. `splitting.py` divides the graph into *partitions*, each of which holds the ops of one task.
5. `encoding.py` turns each partition into a message, which `calls.py` registers with the task.
6. `calls.py` enqueues one call instruction on each of those tasks.

`function.py` drives the steps and caches their results. With an `input_signature`, `signatures.py` first checks the
arguments and makes some of their lengths unknown, and `lengths.py` infers the shapes of each call's results.
"""
