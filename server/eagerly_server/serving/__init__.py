"""The worker's network service, which gives each client an engine and links to other workers."""
