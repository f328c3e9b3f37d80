"""Serves unmodified TensorFlow clients. A worker imports this package only if it has `tensorflow=True`.

The package shares a gRPC port, the kernels of the op table, the memory limit and the data roots with the rest of the
worker. It has no access to eagerly's own contexts, named variables or Python calls. It never imports TensorFlow.

A client creates a *context* on every task, and sends it single ops and functions. It numbers each result itself, and
that number is the result's *handle*. A function that spans tasks is split by its caller into one *component* for each
task, and one call of such a function is a *step*. A value leaves a task through a *rendezvous*: a `_Send` op stores it
under a key, and the receiver fetches it with the RPC `RecvTensor`.

`service.py` has the RPCs, `contexts.py` the handles and single ops, `graphs.py` and `executor.py` the functions, and
`kernels/` the table of ops. The I/O thread owns all state, and `running.py` moves large kernels to another thread.
"""
