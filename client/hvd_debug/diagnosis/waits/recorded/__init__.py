"""The waits that the recorder shows: mpi4py and torch.distributed calls, with their groups."""
