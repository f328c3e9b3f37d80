"""The coordination service for keys, locks, members and barriers: its state machine, storage, server and agents.

The *coordinator* is the server, and an *agent* is one of its clients. A *run* is one namespace of keys, locks, members
and barriers, and a *member* is an agent that has registered as a task.
"""

SERVICE = "eagerly.coordination.Coordinator"

ADMINISTRATIVE_RUN = ".eagerly"
"""The run that an agent joins to list or remove runs, so that the agent keeps no real run in use."""
ATTACH = f"/{SERVICE}/Attach"  # The gRPC method that carries all of an agent's requests and replies.
