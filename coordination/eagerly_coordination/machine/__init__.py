"""The coordinator's logic, as a state machine with no sockets, threads or clock of its own.

An *agent* is a client of the coordinator, and a *stream* is one connection of an agent. Two ideas keep the machine
small:

- A waiting request belongs to the stream that carried it. When the stream breaks, the request is withdrawn, and the
  agent sends it again on its next stream. Waits are never stored, so a reconnect and a restart are handled alike.
- A reply that cannot be computed twice, such as that of an increment or a barrier, is *remembered*: it is stored
  together with the change that it reports, until the agent acknowledges it. A repeated request gets the same reply.

No object here is thread-safe. One thread at a time may use a machine, which is normally the coordinator's I/O thread.
"""
