"""The wire and bundle schema. `make proto` writes the `*_pb2*` modules."""
