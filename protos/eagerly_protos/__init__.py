"""The wire and file formats. `make protos` generates the `_pb2` modules from the `.proto` files."""
