"""The coordinator's rules, as a state machine with no sockets, threads or clock.

Two ideas keep it small:

- Waits belong to a stream. When the stream breaks they are withdrawn, and none is ever stored: the agent sends
  them again. So a reconnect and a restart are the same thing.
- A reply that cannot be worked out twice (an increment's, a barrier's) is remembered, and stored together with
  the change that it reports, until the agent says that it has it.
"""
