"""Make an environment from conda-forge's packages, without conda.

Usage: make_conda_env.py FOLDER SPEC...
"""

import asyncio
import os
import sys
from pathlib import Path

from rattler import VirtualPackage, install, solve


async def main(folder: Path, specs: list[str]) -> None:
    records = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    await install(records, folder, show_progress=sys.stderr.isatty())


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]).resolve(), sys.argv[2:]))
    # Skip Python's shutdown. rattler's threads cannot be joined, and one that is still returning
    # from Python then crashes the process (github.com/PyO3/pyo3-async-runtimes/issues/40).
    os._exit(0)
