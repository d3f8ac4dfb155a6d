"""For a GPU build on a machine with no GPU: rank 1 is late, and then "the GPU" is.

Usage: horovod_gpu_build.py LIBRARY, which is built from finalizer.cc. The test writes the address
of the pool to the file `pool`.
"""

import ctypes
import os
import sys
import time
from pathlib import Path

import horovod.torch as hvd
import torch

hvd.init()
assert hvd.nccl_built()
hvd.allreduce(torch.ones(3), name="first")
if hvd.rank() == 0:
    Path("pid").write_text(str(os.getpid()))
    Path("armed").touch()
else:
    while not Path("pool").exists():
        time.sleep(0.05)  # CULPRIT
hvd.allreduce(torch.ones(3), name="late")
if hvd.rank() == 0:
    extension = ctypes.CDLL(hvd.mpi_lib_v2.__file__)
    execute = extension._ZN7horovod6common10ThreadPool7executeESt8functionIFvvEE
    for _ in range(20):  # more than one block of the deque
        ctypes.CDLL(sys.argv[1]).launch(execute, ctypes.c_void_p(int(Path("pool").read_text())))
    Path("launched").touch()
time.sleep(1000)
