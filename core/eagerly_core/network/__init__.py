"""How our servers listen and our clients dial: gRPC options, credentials and links."""
