"""The server around the state machine: it feeds in clients' requests, commits the changes and sends the replies."""
