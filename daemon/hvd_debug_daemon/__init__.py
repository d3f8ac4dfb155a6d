"""The sidecar and its probes. Private: the public surface is the gRPC service."""
