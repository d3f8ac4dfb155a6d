"""The process beside each rank: it watches the rank, serves gRPC, and cleans up afterwards."""
