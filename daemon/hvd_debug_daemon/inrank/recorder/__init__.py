"""Records, inside a rank, what cannot be read from outside. docs/recorder.md describes it.

This package runs in the job's own Python: standard library only, Python 3.7+, relative imports,
no thread. Every Python of the job loads it, so whatever can wait for a library's import does.
"""

from __future__ import annotations

from . import imports, session

# The library's module, and the module here whose `attach(module)` runs once that is imported.
LIBRARIES = {
    "mpi4py.MPI": "mpi4py",
    "torch.distributed.distributed_c10d": "torch_distributed",
    "horovod.torch": "horovod_torch",
    "tensorflow.python.distribute.collective_all_reduce_strategy": "tensorflow_workers",
    "jax._src.distributed": "jax_distributed",
}


def install(claim: session.Claim) -> None:
    """Begin to watch for the libraries.

    `claim()` gives the rank's private folder, or None in a process that belongs to no rank.
    `claim(rank, world_size)` is called when a library's start-up reveals those numbers.
    """
    imports.watch(LIBRARIES)
    session.begin(claim)
