"""The gRPC server of `hvd-debug run`, to which sidecars connect from this and other hosts."""
