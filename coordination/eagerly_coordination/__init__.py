"""Keys, members and barriers: the rules, where they are stored, the service and its agents."""

SERVICE = "eagerly.coordination.Coordinator"

ADMINISTRATIVE_RUN = ".eagerly"
"""Where an agent goes to list or remove runs, so that it keeps none of them in use."""
ATTACH = f"/{SERVICE}/Attach"
