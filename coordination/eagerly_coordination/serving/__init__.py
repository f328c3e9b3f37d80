"""The server around the state machine: it feeds in agents' requests, commits the changes and sends the replies."""
