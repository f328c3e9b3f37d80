"""Agents: the clients of the coordinator.

A call passes through three layers. `requests` validates the arguments and builds a message. `session` numbers the
message and sends it until it is answered. `connection` keeps the session connected and applies timeouts. `Agent` (in
`blocking`) and `AsyncAgent` (in `asynchronous`) differ only in how they wait for the reply.
"""
