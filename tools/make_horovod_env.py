"""Install a real Horovod (MPICH, PyTorch, TensorFlow) from conda-forge, without conda.

Usage: make_horovod_env.py FOLDER
"""

import asyncio
import sys
from pathlib import Path

from rattler import VirtualPackage, install, solve

SPECS = [
    "python=3.9",
    "pip",
    "horovod=0.28.1",
    "pytorch-cpu=2.1",
    "tensorflow-cpu=2.15",
    "numpy<2",
]


async def main(folder: Path) -> None:
    records = await solve(["conda-forge"], SPECS, virtual_packages=VirtualPackage.detect())
    await install(records, folder, show_progress=sys.stderr.isatty())


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]).resolve()))
