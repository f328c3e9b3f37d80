"""A worker as a server: one engine for each client, and links to other workers."""
