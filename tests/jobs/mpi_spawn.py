"""One parent spawns two children, and then one more. The second of the two comes late."""

import sys
import time
from pathlib import Path

from mpi4py import MPI

world = MPI.COMM_WORLD
if MPI.Comm.Get_parent() == MPI.COMM_NULL:
    children = [MPI.COMM_SELF.Spawn(sys.executable, [__file__], count) for count in (2, 1)]
    Path("spawned").touch()
    children[0].Barrier()
elif world.size == 1:
    MPI.Comm.Get_parent().recv(source=0)
else:
    while not Path("spawned").exists():
        time.sleep(0.05)
    if world.rank == 1:
        Path("armed").touch()
        time.sleep(1000)  # CULPRIT
    MPI.Comm.Get_parent().Barrier()
