"""The coordination service for keys, locks, members and barriers: its state machine, storage, server and agents."""

SERVICE = "eagerly.coordination.Coordinator"

ADMINISTRATIVE_RUN = ".eagerly"
"""The run that an agent joins to list or remove runs, so that the agent keeps no real run in use."""
ATTACH = f"/{SERVICE}/Attach"
