"""The gRPC channels and event loop that sidecars and controllers share."""
