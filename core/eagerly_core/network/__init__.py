"""Network settings that all servers and clients share: gRPC options, credentials, TCP tuning and the HTTP endpoint."""
